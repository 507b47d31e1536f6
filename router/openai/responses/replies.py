"""The replies of /v1/responses, as /openapi.json describes them."""

from typing import Any, Literal, NotRequired

from router.api.replies import Closed, Served
from router.openai.replies import Error
from router.openai.responses.output_items import ItemStatus


class OutputTextPart(Closed):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[Any]


class ReasoningTextPart(Closed):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class _Item(Closed):
    id: str
    status: ItemStatus


class ResponseMessage(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputTextPart]


class ResponseReasoning(_Item):
    type: Literal["reasoning"]
    summary: list[ReasoningTextPart]
    content: NotRequired[list[ReasoningTextPart]]
    encrypted_content: NotRequired[str]


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: NotRequired[str]


class ResponseFunctionCall(_CallItem):
    type: Literal["function_call"]
    arguments: str


class ResponseCustomCall(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


_AnyItem = ResponseMessage | ResponseReasoning | ResponseFunctionCall | ResponseCustomCall


class InputTokensDetails(Closed):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(Closed):
    reasoning_tokens: int


class ResponseUsage(Closed):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseError(Closed):
    code: Literal["invalid_prompt", "rate_limit_exceeded", "server_error"]
    message: str


class IncompleteDetails(Closed):
    reason: Literal["max_output_tokens"]


class ResponseReply(Closed):
    """A whole reply, or the state of a streamed one."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: NotRequired[int]
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[_AnyItem]
    usage: ResponseUsage | None
    kvrelay: NotRequired[Served]
    instructions: str | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, str | None]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    metadata: dict[str, str]
    store: Literal[False]
    background: Literal[False]
    previous_response_id: None
    truncation: Literal["disabled"]


class _Numbered(Closed):
    sequence_number: int


class ResponseStateEvent(_Numbered):
    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: ResponseReply


class ResponseItemEvent(_Numbered):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: _AnyItem


class _InItem(_Numbered):
    item_id: str
    output_index: int
    content_index: NotRequired[int]
    summary_index: NotRequired[int]


class ResponsePartEvent(_InItem):
    type: Literal[
        "response.content_part.added",
        "response.content_part.done",
        "response.reasoning_summary_part.added",
        "response.reasoning_summary_part.done",
    ]
    part: OutputTextPart | ReasoningTextPart


class ResponseDeltaEvent(_InItem):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.reasoning_summary_text.delta",
        "response.function_call_arguments.delta",
        "response.custom_tool_call_input.delta",
    ]
    delta: str
    logprobs: NotRequired[list[Any]]


class ResponseTextDoneEvent(_InItem):
    type: Literal[
        "response.output_text.done",
        "response.reasoning_text.done",
        "response.reasoning_summary_text.done",
    ]
    text: str
    logprobs: NotRequired[list[Any]]


class ResponseArgumentsDoneEvent(_InItem):
    type: Literal["response.function_call_arguments.done"]
    arguments: str


class ResponseInputDoneEvent(_InItem):
    type: Literal["response.custom_tool_call_input.done"]
    input: str


class ResponseErrorEvent(_Numbered):
    type: Literal["error"]
    code: str | None
    message: str
    param: str | None
    error: Error


ResponseEvent = (
    ResponseStateEvent
    | ResponseItemEvent
    | ResponsePartEvent
    | ResponseDeltaEvent
    | ResponseTextDoneEvent
    | ResponseArgumentsDoneEvent
    | ResponseInputDoneEvent
    | ResponseErrorEvent
)
