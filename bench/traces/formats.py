"""What the fields of each public format mean. An object reads one file."""

from abc import ABC, abstractmethod
from typing import ClassVar

from bench.traces.fields import (
    TraceFields,
    read_count,
    read_date_ms,
    read_hash_ids,
    read_milliseconds,
    read_name,
    read_seconds,
)
from bench.traces.trace import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS, TraceRow
from router.tenants.tenant import DEFAULT_TENANT

# OpenAI's names and Anthropic's. Any other is taken for the end of a turn.
_FINISH_REASONS = {
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("length", "max_tokens"), "length"),
}


class TraceFormat(ABC):
    NAME: ClassVar[str]
    NEEDED: ClassVar[tuple[str, ...]]
    OPTIONAL: ClassVar[tuple[str, ...]] = ()  # of a table's columns
    TIMES: ClassVar[str]  # how its timestamps are written
    BLOCK_TOKENS: ClassVar[int | None] = None  # as published, if it has ids of blocks

    @abstractmethod
    def timestamp_ms(self, fields: TraceFields) -> float: ...

    @abstractmethod
    def row(self, fields: TraceFields, timestamp_ms: float) -> TraceRow | None:
        """None for a request that the original service did not serve."""

    def linked(self, rows: list[TraceRow]) -> list[TraceRow]:
        """Fills in what depends on other rows. They are sorted."""
        return rows


class MooncakeFormat(TraceFormat):
    NAME = "Mooncake"
    NEEDED = ("timestamp", "input_length", "output_length", "hash_ids")
    TIMES = "milliseconds"
    BLOCK_TOKENS: ClassVar[int] = 512

    def timestamp_ms(self, fields: TraceFields) -> float:
        return read_milliseconds(fields, "timestamp")

    def row(self, fields: TraceFields, timestamp_ms: float) -> TraceRow:
        return _row_of_blocks(fields, timestamp_ms, read_name(fields, "session_id"))


class BailianFormat(TraceFormat):
    """A request names the one that it follows, and the first's id stands for the conversation."""

    NAME = "Qwen-Bailian"
    NEEDED = ("chat_id", "parent_chat_id", *MooncakeFormat.NEEDED)
    TIMES = "seconds"
    BLOCK_TOKENS: ClassVar[int] = 16

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def timestamp_ms(self, fields: TraceFields) -> float:
        return read_seconds(fields, "timestamp") * 1000

    def row(self, fields: TraceFields, timestamp_ms: float) -> TraceRow:
        chat_id = read_name(fields, "chat_id")
        if (parent := read_name(fields, "parent_chat_id")) not in ("", "-1", "-1.0"):
            self._parents[chat_id] = parent
        return _row_of_blocks(fields, timestamp_ms, chat_id)

    def linked(self, rows: list[TraceRow]) -> list[TraceRow]:
        return [row._replace(session_id=self._root(row.session_id)) for row in rows]

    def _root(self, chat_id: str) -> str:
        path = []
        while chat_id in self._parents:  # a link is taken out as it is followed, so a cycle ends
            path.append(chat_id)
            chat_id = self._parents.pop(chat_id)
        self._parents.update((later, chat_id) for later in path if later != chat_id)
        return chat_id


class AzureFormat(TraceFormat):
    NAME = "Azure"
    NEEDED = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
    TIMES = "dates with times"

    def timestamp_ms(self, fields: TraceFields) -> float:
        return read_date_ms(fields, "TIMESTAMP")

    def row(self, fields: TraceFields, timestamp_ms: float) -> TraceRow | None:
        input_tokens = read_count(fields, "ContextTokens", 0, MAX_INPUT_TOKENS)
        output_tokens = _output_tokens(fields, "GeneratedTokens")
        return TraceRow(timestamp_ms, [], input_tokens, output_tokens) if input_tokens else None

    def linked(self, rows: list[TraceRow]) -> list[TraceRow]:
        return _with_prompt_ids(rows)


class BurstGptFormat(TraceFormat):
    """Only its later files have sessions, and then not for calls through the API."""

    NAME = "BurstGPT"
    NEEDED = ("Timestamp", "Request tokens", "Response tokens")
    OPTIONAL = ("Session ID", "Elapsed time")
    TIMES = "seconds"

    def timestamp_ms(self, fields: TraceFields) -> float:
        return read_seconds(fields, "Timestamp") * 1000

    def row(self, fields: TraceFields, timestamp_ms: float) -> TraceRow | None:
        input_tokens = read_count(fields, "Request tokens", 0, MAX_INPUT_TOKENS)
        output_tokens = read_count(fields, "Response tokens", 0, MAX_OUTPUT_TOKENS)
        if not input_tokens or not output_tokens:  # which is how it marks a failure
            return None
        is_timed = fields.get("Elapsed time", "").strip()
        return TraceRow(
            timestamp_ms,
            [],
            input_tokens,
            output_tokens,
            session_id=read_name(fields, "Session ID"),
            answer_s=read_seconds(fields, "Elapsed time") if is_timed else 0.0,
        )

    def linked(self, rows: list[TraceRow]) -> list[TraceRow]:
        return _with_prompt_ids(rows)


def _row_of_blocks(fields: TraceFields, timestamp_ms: float, session_id: str) -> TraceRow:
    return TraceRow(
        timestamp_ms,
        read_hash_ids(fields),
        read_count(fields, "input_length", 1, MAX_INPUT_TOKENS),
        _output_tokens(fields, "output_length"),
        read_name(fields, "tenant") or DEFAULT_TENANT.name,
        session_id,
        _finish_reason(fields.get("finish_reason")),
    )


def _finish_reason(written: object) -> str:
    name = written.get("type") if isinstance(written, dict) else written  # as SGLang logs it
    return _FINISH_REASONS.get(name.strip().lower(), "stop") if isinstance(name, str) else "stop"


def _output_tokens(fields: TraceFields, field: str) -> int:
    # A prefill always draws a token, even for a client that left before reading it.
    return max(1, read_count(fields, field, 0, MAX_OUTPUT_TOKENS))


def _with_prompt_ids(rows: list[TraceRow]) -> list[TraceRow]:
    """With lengths alone, a prompt is assumed to extend its session's last if it has room to."""
    lasts: dict[str, TraceRow] = {}
    named = []
    for number, row in enumerate(rows):
        last = lasts.get(row.session_id)
        ids = last.hash_ids if last and row.has_room_for(last) else [number]
        named.append(row._replace(hash_ids=ids))
        if row.session_id:
            lasts[row.session_id] = named[-1]
    return named
