"""What a run sends: conversations, whose prompts are named but not yet written."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from bench.sim import traffic as simulated
from bench.sim.source import Case, Source
from bench.traces.schedule import DueRow, TracePace, schedule
from bench.traces.trace import Trace
from wire.settings import Settings

# The grain at which the simulator's workloads share prefixes here.
_PAGE_TOKENS = 16


class PromptPart(NamedTuple):
    """Pieces of one name begin with the same tokens, and others share nothing."""

    name: str
    tokens: int


class BenchTurn(NamedTuple):
    pieces: list[PromptPart]
    output_tokens: int
    delay_s: float = 0.0  # after the previous turn's end; for the first, after the run's start
    continues: bool = False  # the earlier turns and their answers come before its pieces
    session: str = ""  # the name that its client gives the conversation, if any


class BenchTraffic(NamedTuple):
    """It can be run once. A turn is made only when it is next, so that long runs fit in memory."""

    conversations: Iterable[Iterator[BenchTurn]]  # in the order of their first turns' delays
    requests: int | None  # None if there is no end


class BenchShape(NamedTuple):
    """Each field is a flag, and each length exact."""

    conversations: int | None = 32  # None for no end
    turns: int = 1
    prefixes: int = 1
    prefix_tokens: int = 0
    input_tokens: int = 256
    output_tokens: int = 64
    think_time: float = 0.0


SHAPES = {
    "random": BenchShape(),
    "shared-prefix": BenchShape(prefixes=4, prefix_tokens=1024, input_tokens=64),
    "multi-turn": BenchShape(conversations=8, turns=4),
}


def shaped(shape: BenchShape) -> BenchTraffic:
    def conversation(number: int) -> Iterator[BenchTurn]:
        prefix = PromptPart(f"prefix {number % shape.prefixes}", shape.prefix_tokens)
        yield BenchTurn(
            [prefix, PromptPart(f"{number}/0", shape.input_tokens)], shape.output_tokens
        )
        for turn in range(1, shape.turns):
            pieces = [PromptPart(f"{number}/{turn}", shape.input_tokens)]
            yield BenchTurn(pieces, shape.output_tokens, shape.think_time, continues=True)

    numbers = itertools.islice(itertools.count(), shape.conversations)
    return BenchTraffic(
        map(conversation, numbers), shape.conversations and shape.conversations * shape.turns
    )


def openings(traffic: Callable[[], BenchTraffic], requests: int) -> BenchTraffic:
    """So many first turns. Where the traffic has too few, they come again in other words."""

    def conversations() -> Iterator[Iterator[BenchTurn]]:
        for lap in itertools.count():
            for turn in map(next, traffic().conversations):
                pieces = [PromptPart(f"{lap}/{name}", tokens) for name, tokens in turn.pieces]
                yield iter([BenchTurn(pieces, turn.output_tokens)])

    return BenchTraffic(itertools.islice(conversations(), requests), requests)


def replayed(trace: Trace, pace: TracePace) -> BenchTraffic:
    def turn(due: DueRow) -> BenchTurn:
        row = due.row
        block_tokens = trace.block_tokens or row.input_tokens
        pieces = [
            PromptPart(
                f"block {hash_id}", min(block_tokens, row.input_tokens - index * block_tokens)
            )
            for index, hash_id in enumerate(row.hash_ids)
        ]
        session = row.session_id and f"{row.tenant}\n{row.session_id}"
        return BenchTurn(pieces, row.output_tokens, due.delay_s, session=session)

    return BenchTraffic((map(turn, dues) for dues in schedule(trace, pace)), len(trace.rows))


def from_simulator(source: Source, load: float, seed: int) -> BenchTraffic:
    """The requests that `kvrelay simulate` makes of the same workload, load and seed."""

    def conversation(client: int, turns: Iterable[simulated.SimTurn]) -> Iterator[BenchTurn]:
        for number, turn in enumerate(turns):
            pages, rest_tokens = divmod(turn.prompt_tokens, _PAGE_TOKENS)
            pieces = [PromptPart(key.hex(), _PAGE_TOKENS) for key in turn.keys[:pages]]
            pieces.append(PromptPart(f"{client}/{number}", rest_tokens))
            yield BenchTurn(pieces, turn.output_tokens, turn.delay_s)

    traffic = source.traffic(Case(Settings("any", page_size=_PAGE_TOKENS), load, seed))
    conversations = itertools.starmap(conversation, enumerate(traffic.conversations))
    return BenchTraffic(conversations, traffic.requests)
