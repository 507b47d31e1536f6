"""Decides when each of a trace's requests is sent."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

from bench.traces.conversations import conversations_of
from bench.traces.trace import Trace, TraceRow

# A trace's gap includes the time that the original service took to answer, which few traces state.
# Hosted models write at about this speed.
ORIGINAL_TOKENS_PER_S = 60


class TracePace(NamedTuple):
    """Each field is a flag."""

    load: float = 1.0
    closed_loop: bool = False  # a conversation's turn waits for its last answer
    think_time: float | None = None  # in place of the trace's own pauses
    clients: int | None = None  # that take the conversations in order, in place of at their times


class DueRow(NamedTuple):
    delay_s: float  # after its client's last answer ended; for the first, after the run's start
    number: int  # among the trace's rows
    row: TraceRow


def schedule(trace: Trace, pace: TracePace) -> Iterator[Iterator[DueRow]]:
    """The requests of each client, with the clients in the order in which they begin."""
    rows = trace.rows

    def turns(numbers: list[int]) -> Iterator[DueRow]:
        first = rows[numbers[0]]
        start_s = (first.timestamp_ms - rows[0].timestamp_ms) / 1000 / pace.load
        yield DueRow(0.0 if pace.clients else start_s, numbers[0], first)
        for last, number in pairwise(numbers):
            own_s = _pause_s(rows[last], rows[number]) / pace.load
            pause_s = own_s if pace.think_time is None else pace.think_time
            yield DueRow(pause_s, number, rows[number])

    if not pace.closed_loop:
        return (turns([number]) for number in range(len(rows)))
    conversations = map(turns, conversations_of(trace))
    if not pace.clients:
        return conversations
    firsts = list(islice(conversations, pace.clients))
    return (chain(first, chain.from_iterable(conversations)) for first in firsts)


def _pause_s(last: TraceRow, row: TraceRow) -> float:
    gap_s = (row.timestamp_ms - last.timestamp_ms) / 1000
    return max(0.0, gap_s - (last.answer_s or last.output_tokens / ORIGINAL_TOKENS_PER_S))
