"""The replies to Anthropic's clients, as /openapi.json describes them.

The router itself builds plain dicts. These allow no other field, so that tests notice a new one.
"""

from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12


@with_config(ConfigDict(extra="forbid"))
class _NoOtherFields(TypedDict):
    pass


class AnthropicError(_NoOtherFields):
    type: Literal[
        "invalid_request_error",
        "authentication_error",
        "permission_error",
        "not_found_error",
        "request_too_large",
        "rate_limit_error",
        "timeout_error",
        "api_error",
    ]
    message: str


class AnthropicErrorReply(_NoOtherFields):
    """A whole reply, or a stream's last event."""

    type: Literal["error"]
    error: AnthropicError


class ReplyTextBlock(_NoOtherFields):
    type: Literal["text"]
    text: str


class ReplyThinkingBlock(_NoOtherFields):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ReplyToolUseBlock(_NoOtherFields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


_ReplyBlock = ReplyTextBlock | ReplyThinkingBlock | ReplyToolUseBlock


class ThinkingTokens(_NoOtherFields):
    thinking_tokens: int


class MessagesUsage(_NoOtherFields):
    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class MessagesStop(_NoOtherFields):
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None
    stop_sequence: str | None


class MessagesReply(MessagesStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[_ReplyBlock]
    usage: MessagesUsage
    kvrelay: NotRequired[dict[str, Any]]


class MessageStartEvent(_NoOtherFields):
    type: Literal["message_start"]
    message: MessagesReply


class BlockStartEvent(_NoOtherFields):
    type: Literal["content_block_start"]
    index: int
    content_block: _ReplyBlock


class TextBlockDelta(_NoOtherFields):
    type: Literal["text_delta"]
    text: str


class ThinkingDelta(_NoOtherFields):
    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(_NoOtherFields):
    type: Literal["signature_delta"]
    signature: str


class InputJsonDelta(_NoOtherFields):
    type: Literal["input_json_delta"]
    partial_json: str


class BlockDeltaEvent(_NoOtherFields):
    type: Literal["content_block_delta"]
    index: int
    delta: TextBlockDelta | ThinkingDelta | SignatureDelta | InputJsonDelta


class BlockStopEvent(_NoOtherFields):
    type: Literal["content_block_stop"]
    index: int


class MessageDeltaEvent(_NoOtherFields):
    type: Literal["message_delta"]
    delta: MessagesStop
    usage: MessagesUsage
    kvrelay: dict[str, Any]


class BareEvent(_NoOtherFields):
    type: Literal["ping", "message_stop"]


MessagesEvent = (
    MessageStartEvent
    | BlockStartEvent
    | BlockDeltaEvent
    | BlockStopEvent
    | MessageDeltaEvent
    | BareEvent
    | AnthropicErrorReply
)


class CountedTokens(_NoOtherFields):
    input_tokens: int


class AnthropicModel(_NoOtherFields):
    """OpenAI's fields and Anthropic's, for a request with an `anthropic-version` header."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]


class AnthropicModelList(_NoOtherFields):
    object: Literal["list"]
    data: list[AnthropicModel]
    has_more: bool
    first_id: str
    last_id: str
