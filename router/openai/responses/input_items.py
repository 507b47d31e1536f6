"""The items of the field `input`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from router.api.bounds import MAX_TOOLS
from router.api.encoded_reasoning import decode_reasoning
from router.api.fields import JsonObject
from router.api.unions import by_type
from router.openai.messages import CalledCustomTool, CalledFunction
from router.openai.responses.tools import AnyTool
from router.text.chat import omitted_note

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")
_MEDIA_PARTS = {
    "input_image": "image",
    "input_file": "file",
    "input_audio": "audio",
    "input_video": "video",
}
# What a provider's own tools did and noted, in a conversation that began with that provider.
_HOSTED_ITEMS = (
    "clock_call",
    "clock_call_output",
    "code_interpreter_call",
    "current_time_reminder",
    "file_search_call",
    "image_generation_call",
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_call",
    "mcp_list_tools",
    "program",
    "program_output",
    "reasoning_deadline",
    "shell_call",
    "shell_call_output",
    "tool_search_call",
    "tool_search_output",
    "video_metadata_call",
    "video_metadata_call_output",
    "video_read_call",
    "video_read_call_output",
    "web_search_call",
)
_NOT_STORED = (
    "No items are stored. Send the item itself, which a client does once you set store to false"
)
_REFUSALS = {
    "item_reference": _NOT_STORED,
    "compaction": "Only its provider can read this item; send a summary as a message",
    "compaction_trigger": "This server compacts no conversations; ask the model for a summary",
    "configuration_update": "Set reasoning, text and tools in the request itself",
}


class InputPart(JsonObject):
    type: str = Field(json_schema_extra={"enum": [*_TEXT_PARTS, *_MEDIA_PARTS]})
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if self.type not in _TEXT_PARTS and not self.is_media:
            raise ValueError(f"The type {self.type!r:.40} is not supported")
        field = "refusal" if self.type == "refusal" else "text"
        if not self.is_media and getattr(self, field) is None:
            raise ValueError(f"The type {self.type} needs the field {field}")
        return self

    @property
    def is_media(self) -> bool:
        return self.type in _MEDIA_PARTS

    def as_text(self) -> str:
        if self.is_media:
            return omitted_note(_MEDIA_PARTS[self.type])
        return self.text or self.refusal or ""


def _as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Parts = Annotated[
    list[InputPart],
    Field(fail_fast=True),
    BeforeValidator(_as_parts, json_schema_input_type=str | list[InputPart]),
]


def text_of(parts: list[InputPart]) -> str:
    return "\n".join(part.as_text() for part in parts)


class MessageItem(JsonObject):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts

    @model_validator(mode="before")
    @classmethod
    def _is_no_reference(cls, data: object) -> object:
        """A reference may leave out its type too."""
        if isinstance(data, dict) and data.keys() - {"type"} == {"id"}:
            raise ValueError(_NOT_STORED)
        return data


class ReasoningItem(JsonObject):
    type: Literal["reasoning"]
    content: _Parts = Field([])
    summary: _Parts = Field([])
    decoded: str = Field("", alias="encrypted_content")

    @field_validator("decoded")
    @classmethod
    def _decode(cls, encoded: str) -> str:
        return decode_reasoning(encoded)

    @property
    def text(self) -> str:
        return text_of(self.content) or self.decoded or text_of(self.summary)


class FunctionCallItem(CalledFunction):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None


class CustomCallItem(CalledCustomTool):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: str | None = None


class CallOutputItem(JsonObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: _Parts


class AdditionalToolsItem(JsonObject):
    type: Literal["additional_tools"]
    tools: list[AnyTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class HostedItem(JsonObject):
    """It is left out of the prompt."""

    type: str = Field(json_schema_extra={"enum": [*_HOSTED_ITEMS]})


_MODELS: dict[str, type[JsonObject]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "custom_tool_call": CustomCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call_output": CallOutputItem,
    "additional_tools": AdditionalToolsItem,
    **dict.fromkeys(_HOSTED_ITEMS, HostedItem),
}

InputItem = Annotated[JsonObject, by_type(_MODELS, _REFUSALS, default="message")]
