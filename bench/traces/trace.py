"""What every format of trace is read into."""

from typing import NamedTuple

from router.tenants.tenant import DEFAULT_TENANT

MAX_INPUT_TOKENS = 10_000_000
MAX_OUTPUT_TOKENS = 1_000_000


class TraceRow(NamedTuple):
    """Rows sort by time and then by content, so the file's order never matters."""

    timestamp_ms: float
    hash_ids: list[int]  # prompts are equal as far as their ids are
    input_tokens: int
    output_tokens: int
    tenant: str = DEFAULT_TENANT.name
    session_id: str = ""
    finish_reason: str = "stop"
    answer_s: float = 0.0  # that the original service took, or 0 if the trace does not say

    def has_room_for(self, last: "TraceRow") -> bool:
        """Whether its prompt is long enough to repeat that request's prompt and answer."""
        return self.input_tokens >= last.input_tokens + last.output_tokens


class Trace(NamedTuple):
    rows: list[TraceRow]  # sorted
    block_tokens: int | None  # that each id stands for, or None if one stands for a whole prompt
    notes: tuple[str, ...] = ()  # what a result's reader should know of how the file was read
