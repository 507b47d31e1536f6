"""The replies, as /openapi.json describes them. The router itself builds plain dicts.

They allow no other field, so the tests that hold real replies to the document fail on a new one.
"""

from typing import Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

FinishReason = Literal["stop", "length", "tool_calls", "function_call"]


@with_config(ConfigDict(extra="forbid"))
class _Closed(TypedDict):
    pass


class Error(_Closed):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str | None


class ErrorReply(_Closed):
    error: Error


class PromptDetails(_Closed):
    cached_tokens: int


class CompletionDetails(_Closed):
    reasoning_tokens: int


class Usage(_Closed):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: NotRequired[CompletionDetails]  # in a chat


class Served(_Closed):
    """Who served a request, and what the cache held of its prompt."""

    prefill_worker: str | None
    decode_worker: str | None
    cached_tokens: dict[str, int]
    missed_tokens: dict[str, int]
    transferred_tokens: int
    repeated_tokens: NotRequired[int]
    recoveries: int
    timings_ms: dict[str, float]


class _Head(_Closed):
    id: str
    created: int
    model: str
    usage: NotRequired[Usage | None]
    kvrelay: NotRequired[Served]


class _Choice(_Closed):
    index: int
    finish_reason: FinishReason | None
    token_ids: NotRequired[list[int]]


class RankedLogprob(_Closed):
    logprob: float
    rank: int | None
    decoded_token: str


# For each token of the prompt but the first: it and its alternatives, by token id.
_PromptLogprobs = list[dict[str, RankedLogprob] | None]


class CompletionLogprobs(_Closed):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: NotRequired[_PromptLogprobs]


class Completion(_Head):
    """A whole reply, or a stream's chunk."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(_Closed):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(_Closed):
    content: list[TokenLogprob]


class ReplyFunction(_Closed):
    name: str
    arguments: str


class ReplyToolCall(_Closed):
    id: str
    type: Literal["function"]
    function: ReplyFunction


class _Said(_Closed):
    role: NotRequired[Literal["assistant"]]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]


class ReplyMessage(_Said):
    tool_calls: NotRequired[list[ReplyToolCall]]
    function_call: NotRequired[ReplyFunction]  # in their place, where `functions` were given


class FunctionDelta(_Closed):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(_Closed):
    """A call's first has its id, type and name. The others have only more of its arguments."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class MessageDelta(_Said):
    tool_calls: NotRequired[list[ToolCallDelta]]
    function_call: NotRequired[FunctionDelta]


class ChatChoice(_Choice):
    message: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_logprobs: NotRequired[_PromptLogprobs]


class ChatChunkChoice(_Choice):
    delta: MessageDelta
    logprobs: ChatLogprobs | None


class ChatChunk(_Head):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class Model(_Closed):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(_Closed):
    object: Literal["list"]
    data: list[Model]


class Tokenized(_Closed):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(_Closed):
    prompt: str


class Status(_Closed):
    status: Literal["alive", "ready"]


class Worker(_Closed):
    id: str
    role: Literal["prefill", "decode"]
    state: str
    node: str
    pids: list[int]


class WorkerList(_Closed):
    workers: list[Worker]


class FlushReply(_Closed):
    flushed: list[str]
