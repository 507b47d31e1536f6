"""The fields of a chat request that make up its prompt, and their conversion to a `Chat`."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    field_validator,
    model_validator,
)

from router.api.bounds import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    ArgumentsSchema,
    CallableName,
    check_distinct,
)
from router.api.errors import ApiError
from router.api.fields import JsonObject, validated
from router.api.unsupported import unsupported
from router.openai.reasoning import ReasoningFields
from router.openai.structured_outputs import ConstraintFields
from router.openai.tool_media import MEDIA_KINDS, with_notes_for_media
from router.text.chat import Chat, ChatMessage, ChatRole, ChatTool, ChatToolCall

_Mode = Literal["none", "auto", "required"]
# The types of tools that a provider would run itself. Most have a date or a stage as a suffix.
_HOSTED_TOOL = (
    "^(web_search|web_fetch|file_search|tool_search|google_search|browser_search|x_search"
    "|url_context|retrieval|code_interpreter|code_execution|image_generation|mcp"
    "|builtin_function|openrouter:)"
)


class HostedTool(JsonObject):
    """It is left out of the prompt."""

    type: str = Field(pattern=_HOSTED_TOOL)


def _none_if_hosted(tool: object) -> object:
    if not isinstance(tool, dict):
        raise ValueError("Input should be an object")
    kind = tool.get("type")
    return None if isinstance(kind, str) and re.match(_HOSTED_TOOL, kind) else tool


class FunctionName(JsonObject):
    name: CallableName


class Function(FunctionName):
    description: str = ""
    parameters: ArgumentsSchema = Field({})
    strict: bool = False


class Tool(JsonObject):
    type: Literal["function"]
    function: Function
    _as_written: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_written(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        tool._as_written = data
        return tool

    def converted(self, param: str = "") -> ChatTool:
        own, as_written = self.function, self._as_written
        return ChatTool(own.name, own.description, own.parameters, own.strict, as_written, param)


class ToolName(JsonObject):
    type: Literal["function"]
    function: FunctionName


_OfferedTool = Annotated[Tool | None, BeforeValidator(_none_if_hosted, Tool | HostedTool)]
_AllowedTool = Annotated[ToolName | None, BeforeValidator(_none_if_hosted, ToolName | HostedTool)]


class AllowedTools(JsonObject):
    mode: Literal["auto", "required"]
    tools: list[_AllowedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ToolChoice(JsonObject):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        for name in ("function", "allowed_tools"):
            if (self.type == name) != (getattr(self, name) is not None):
                raise ValueError(f"The type {name} and the field {name} go together")
        return self

    @property
    def mode(self) -> Literal["none", "auto", "required", "function"]:
        if self.type != "allowed_tools":
            return self.type
        assert self.allowed_tools is not None
        return self.allowed_tools.mode

    @property
    def names(self) -> list[str] | None:
        """Of the tools that it picks out, if it does."""
        if self.function:
            return [self.function.name]
        if self.allowed_tools:
            return [tool.function.name for tool in self.allowed_tools.tools if tool]
        return None


class TextPart(JsonObject):
    type: str = Field(json_schema_extra={"enum": ["text", "refusal"]})
    text: str | None = None
    refusal: str | None = None

    @field_validator("type")
    @classmethod
    def _text_only(cls, kind: str) -> str:
        if kind not in ("text", "refusal"):
            raise ValueError(f"Only text parts are supported, not {kind!r:.40}")
        return kind

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"The type {self.type} needs the field {self.type}")
        return self


class MediaPart(JsonObject):
    """Only in a tool's result, where a note takes its place."""

    type: str = Field(json_schema_extra={"enum": [*MEDIA_KINDS]})


_GivenContent = str | list[TextPart | MediaPart]


class CalledFunction(JsonObject):
    name: str = ""
    arguments: str = ""

    @field_validator("arguments", mode="before", json_schema_input_type=Any)
    @classmethod
    def _as_text(cls, arguments: object) -> str:
        """Some clients keep them parsed."""
        if isinstance(arguments, str):
            return arguments
        return json.dumps(arguments, ensure_ascii=False)


class CalledCustomTool(JsonObject):
    name: str
    input: str = ""


class ToolCall(JsonObject):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"The type {self.type} needs the field {self.type}")
        return self

    def converted(self) -> ChatToolCall:
        if self.custom:
            arguments = json.dumps({"input": self.custom.input}, ensure_ascii=False)
            return ChatToolCall(self.id, self.custom.name, arguments)
        function = self.function or CalledFunction()
        return ChatToolCall(self.id, function.name, function.arguments)


class Message(JsonObject):
    role: ChatRole
    content: list[TextPart] = Field([], fail_fast=True)
    refusal: str = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    reasoning: str = ""
    reasoning_content: str = ""
    function_call: CalledFunction | None = None

    @field_validator("content", mode="before", json_schema_input_type=_GivenContent)
    @classmethod
    def _as_parts(cls, content: object) -> object:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of text parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if not self.content and self.role not in ("assistant", "tool", "function"):
            raise ValueError(f"A {self.role} message needs content")
        if self.function_call and not self.tool_calls:
            self.tool_calls = [ToolCall.model_construct(function=self.function_call)]
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"A {self.role} message cannot have tool_calls")
        return self

    def converted(self) -> ChatMessage:
        text = "\n".join(getattr(part, part.type) for part in self.content) or self.refusal
        reasoning = self.reasoning or self.reasoning_content
        calls = [call.converted() for call in self.tool_calls]
        return ChatMessage(self.role, text, reasoning, self.name, self.tool_call_id, calls)


class Conversation(ConstraintFields, ReasoningFields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[_OfferedTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    # The older forms of `tools` and `tool_choice`.
    functions: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    function_call: Literal["none", "auto"] | FunctionName | None = None
    _wants_function_call: bool = False

    @model_validator(mode="after")
    def _ends_one_way(self) -> Self:
        is_stated = "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and self.add_generation_prompt and is_stated:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise ApiError(400, message, "continue_final_message")
        return self

    @model_validator(mode="after")
    def _functions_as_tools(self) -> Self:
        if not self.functions:
            return self
        if self.tools:
            raise ApiError(400, "Give either functions or tools.", "functions")
        choice: Any = self.function_call
        if isinstance(choice, FunctionName):
            choice = {"type": "function", "function": {"name": choice.name}}
        tools = [{"type": "function", "function": function} for function in self.functions]
        user = {"role": "user", "content": ""}
        newer = validated(Conversation, {"messages": [user], "tools": tools, "tool_choice": choice})
        self.tools, self.tool_choice = newer.tools, newer.tool_choice
        self.parallel_tool_calls, self._wants_function_call = False, True
        return self

    @property
    def wants_function_call(self) -> bool:
        """Whether a reply's call must have the older form, as `functions` asks."""
        return self._wants_function_call

    @field_validator("messages", mode="before")
    @classmethod
    def _as_text_messages(cls, messages: object) -> object:
        if not isinstance(messages, list) or len(messages) > MAX_MESSAGES:
            return messages
        objects = {at: message for at, message in enumerate(messages) if isinstance(message, dict)}
        contents = (message.get("content") for message in objects.values())
        if sum(len(parts) for parts in contents if isinstance(parts, list)) > MAX_CONTENT_PARTS:
            raise ValueError(f"There should be at most {MAX_CONTENT_PARTS} content parts")
        for at, message in objects.items():
            if message.get("tools"):  # SGLang offers these to the model too
                raise unsupported(f"messages[{at}].tools")
        return with_notes_for_media(messages)

    @field_validator("tools")
    @classmethod
    def _distinct(cls, tools: list[Tool | None]) -> list[Tool | None]:
        check_distinct(tool.function.name for tool in tools if tool)
        return tools

    @field_validator("tool_choice", mode="before", json_schema_input_type=_Mode | ToolChoice)
    @classmethod
    def _as_object(cls, choice: object) -> object:
        return {"type": choice} if isinstance(choice, str) else choice

    def to_chat(self) -> Chat:
        chat = Chat(
            messages=[message.converted() for message in self.messages],
            tools=[tool.converted(f"tools[{at}]") for at, tool in enumerate(self.tools) if tool],
            tool_mode=self.tool_choice.mode,
            tool_names=self.tool_choice.names,
            parallel_tool_calls=self.parallel_tool_calls,
            output_constraint=self.output_constraint(),
            reasoning_effort=self.effort,
            template_kwargs=self.chat_template_kwargs,
            thinking_budget_tokens=self.budget_tokens,
            add_generation_prompt=self.add_generation_prompt and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )
        # OpenAI lets a forced call override response_format, but vLLM and SGLang refuse theirs.
        param = chat.output_constraint.param if chat.output_constraint else None
        if chat.must_call and param not in (None, "response_format"):
            raise ApiError(400, f"{param} conflicts with a tool_choice that forces a call.", param)
        return chat
