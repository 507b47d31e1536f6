"""The body of /v1/responses, its checks, and its conversion to a `GenerationRequest`."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from router.api.bounds import MAX_CONTENT_PARTS, MAX_MESSAGES, MAX_TOOLS
from router.api.defaults import validated_with_defaults
from router.api.errors import ApiError
from router.api.fields import JsonObject
from router.api.json_body import json_object
from router.api.request import GenerationRequest
from router.api.unsupported import UNSUPPORTED_OPTIONS, NeutralValues, refuse_fields
from router.json_schema.rules import Schema
from router.openai.formats import NamedSchema, ResponseFormat
from router.openai.reasoning import ReasoningFields, ReasoningOptions
from router.openai.requests import Body
from router.openai.responses.history import chat_messages
from router.openai.responses.input_items import AdditionalToolsItem, InputItem
from router.openai.responses.tools import AnyTool, FlatTools, ProviderTool, ResponsesToolChoice
from router.text.chat import Chat, ChatMessage

MAX_METADATA_PAIRS = 16
MAX_METADATA_KEY_CHARS = 64
MAX_METADATA_VALUE_CHARS = 512
# Of a field's JSON. The router keeps it while the reply lasts, and each keep-alive repeats it.
MAX_ECHOED_CHARS = 1 << 18
_UNECHOED = {"instructions": "null", "tools": "[]", "text": "{}"}

_SEND_HISTORY = "here, since nothing is stored: send all earlier input and output items in input"
_NO_LOGPROBS = "here: /v1/chat/completions gives logprobs"
# By what their errors say after "is not supported".
REFUSED_OPTIONS: Mapping[str, NeutralValues] = {
    _SEND_HISTORY: {"previous_response_id": ("",), "conversation": ()},
    "here, since nothing is stored: send its text in instructions or input": {"prompt": ()},
    "here, since nothing is stored: set stream to follow a long reply": {"background": (False,)},
    "here, where an overlong input gets the error context_length_exceeded": {
        "truncation": ("disabled",),
        "context_management": ([],),
    },
    _NO_LOGPROBS: {"top_logprobs": (0,), "logprobs": (False,)},
    "here: send input, tools and tool_choice": {
        "messages": (),
        "previous_input_messages": ([],),
        "functions": ([],),
        "function_call": ("auto",),
    },
    "": {
        **UNSUPPORTED_OPTIONS,
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "enable_response_messages": (False,),
        "separate_reasoning": (True,),
    },
}

_Choice = Literal["none", "auto", "required"] | ResponsesToolChoice


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and "json_schema" not in self.model_fields_set:
            raise ValueError("The type json_schema needs the field schema")
        return self


class TextOptions(JsonObject):
    format: TextFormat = TextFormat(type="text")


class ResponsesReasoning(ReasoningOptions):
    summary: Literal["none", "auto", "concise", "detailed"] = "none"
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # its older name
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"

    @property
    def wants_summary(self) -> bool:
        return self.summary != "none" or self.generate_summary is not None


class ResponsesBody(Body, ReasoningFields):
    input: list[InputItem] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ResponsesToolChoice = ResponsesToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ResponsesReasoning = ResponsesReasoning()
    max_output_tokens: int | None = Field(None, ge=1)
    include: list[str] = Field([], fail_fast=True)
    store: bool = False
    metadata: dict[str, Annotated[str, Field(max_length=MAX_METADATA_VALUE_CHARS)]] = Field({})
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool = False
    # A response has no place for what these would add.
    n: int = Field(1, ge=1, le=1)
    echo: Literal[False] = False
    return_token_ids: Literal[False] = False
    prompt_logprobs: None = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _as_items(cls, given: object) -> object:
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        if not isinstance(given, list):
            raise ValueError("Input should be a string or a list of items")
        values = (value for item in given if isinstance(item, dict) for value in item.values())
        if sum(len(parts) for parts in values if isinstance(parts, list)) > MAX_CONTENT_PARTS:
            raise ValueError(f"There should be at most {MAX_CONTENT_PARTS} content parts")
        return given

    @field_validator("tool_choice", mode="before", json_schema_input_type=_Choice)
    @classmethod
    def _as_object(cls, choice: object) -> object:
        return {"type": choice} if isinstance(choice, str) else choice

    @field_validator("include")
    @classmethod
    def _without_logprobs(cls, names: list[str]) -> list[str]:
        """Reasoning always has its `encrypted_content`, and the rest is of a provider's tools."""
        if (name := "message.output_text.logprobs") in names:
            message = f"include: {name} is not supported {_NO_LOGPROBS}."
            raise ApiError(400, message, "include", "unsupported_parameter")
        return names

    @field_validator("metadata", mode="before")
    @classmethod
    def _bound_keys(cls, pairs: object) -> object:
        keys = pairs if isinstance(pairs, dict) else ()
        if len(keys) > MAX_METADATA_PAIRS or any(len(k) > MAX_METADATA_KEY_CHARS for k in keys):
            limits = f"{MAX_METADATA_PAIRS} keys, of at most {MAX_METADATA_KEY_CHARS} characters"
            raise ValueError(f"There should be at most {limits}")
        return pairs

    @property
    def asked_tokens(self) -> int | None:
        return self.max_output_tokens or super().asked_tokens

    def flat_tools(self) -> FlatTools:
        declared = [(f"tools[{at}]", tool) for at, tool in enumerate(self.tools)]
        for index, item in enumerate(self.input):
            if isinstance(item, AdditionalToolsItem):
                declared += [(f"input[{index}].tools[{at}]", t) for at, t in enumerate(item.tools)]
        return FlatTools(declared)

    def to_request(self, tools: FlatTools) -> GenerationRequest:
        chat = Chat(
            messages=self._messages(tools),
            tools=tools.chat_tools,
            tool_mode=self.tool_choice.tool_mode,
            tool_names=self.tool_choice.tool_names(tools),
            parallel_tool_calls=self.parallel_tool_calls,
            output_constraint=self.output_constraint(),
            reasoning_effort=self.effort,
            template_kwargs=self.chat_template_kwargs,
            thinking_budget_tokens=self.budget_tokens,
            add_generation_prompt=not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )
        param = chat.output_constraint.param if chat.output_constraint else None
        if chat.must_call and param not in (None, "text.format", "response_format"):
            raise ApiError(400, f"{param} conflicts with a tool_choice that forces a call.", param)
        params = self._params("input", None, None)
        params = params._replace(max_tokens_param="max_output_tokens", clamps_max_tokens=True)
        return GenerationRequest(self.model, chat, params, self._hints)

    def echoed_json(self) -> str:
        """The fields that a response repeats. Its `tools` are those that the model was offered."""
        text_format = self.text.format.model_dump(by_alias=True)
        if self.text.format.type != "json_schema":
            text_format = {"type": self.text.format.type}
        summary = "detailed" if self.reasoning.wants_summary else None
        fields = {
            "instructions": self.instructions,
            "tools": [tool.echoed() for tool in self.tools if not isinstance(tool, ProviderTool)],
            "tool_choice": self.tool_choice.echoed(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": text_format},
            "reasoning": {"effort": self.effort, "summary": summary},
            "max_output_tokens": self.asked_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "metadata": self.metadata,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }
        return f"{{{','.join(_member(name, value) for name, value in fields.items())}}}"

    def _messages(self, tools: FlatTools) -> list[ChatMessage]:
        messages = chat_messages(self.input, tools)
        if self.reasoning.context == "current_turn":
            start = max((at for at, m in enumerate(messages) if m.role == "user"), default=0)
            messages[:start] = [message._replace(reasoning="") for message in messages[:start]]
        if self.instructions:
            messages.insert(0, ChatMessage("system", self.instructions, param="instructions"))
        if not messages:
            raise ApiError(400, "input: There should be at least one message.", "input")
        return messages

    def _asked(self) -> Iterator[tuple[str, Any, Callable[[Any], Schema | str]]]:
        own = self.text.format
        constraint = ResponseFormat.model_construct(type=own.type, json_schema=own).constraint
        yield "text.format", constraint, lambda given: given.rule
        yield from super()._asked()


def parse_responses_body(
    raw: bytearray, room_tokens: int, defaults: Mapping[str, Any]
) -> ResponsesBody:
    data = json_object(raw, room_tokens, "input")
    refuse_fields(data, REFUSED_OPTIONS)
    return validated_with_defaults(ResponsesBody, data, defaults)


def _member(name: str, value: object) -> str:
    try:
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise ApiError(400, f"{name}: A schema has a number that is not finite.", name) from None
    if len(text) > MAX_ECHOED_CHARS:
        text = _UNECHOED.get(name, text)
    return f'"{name}":{text}'
