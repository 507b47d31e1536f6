"""What every format of trace is read into."""

from typing import NamedTuple

from router.tenants.tenant import DEFAULT_TENANT

MAX_INPUT_TOKENS = 10_000_000
MAX_OUTPUT_TOKENS = 1_000_000


class TraceRow(NamedTuple):
    """Rows sort by time and then by content, so the file's order never matters."""

    timestamp_ms: float
    hash_ids: list[int]
    input_tokens: int
    output_tokens: int
    tenant: str = DEFAULT_TENANT.name
    session_id: str = ""
    finish_reason: str = "stop"


class Trace(NamedTuple):
    rows: list[TraceRow]  # sorted
    block_tokens: int  # that each of a row's `hash_ids` stands for
