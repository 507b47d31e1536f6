"""Times chats on two servers that take turns, and says how far apart their speeds are."""

import asyncio
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from bench.load.client import Target, connected
from bench.load.reply import Reply
from benchmarks.harness.client import open_client, read_series
from benchmarks.harness.servers import Server
from benchmarks.speculation.texts import Messages
from wire.metrics import SPECULATED_TOKENS

_CONFIDENCE = 0.95


class Turn(NamedTuple):
    """Of chats that were sent at once."""

    texts: list[str]
    output_tokens: int
    decode_tokens_per_s: float  # from the first token of any to the last of all
    whole_tokens_per_s: float  # from their sending


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    def verdict(self, goal: float) -> str:
        if self.low >= goal:
            return "met"
        return "missed" if self.high < goal else "within the noise"


def stream_chats(
    server: Server, chats: Sequence[Messages], max_tokens: int, fields: Mapping[str, Any]
) -> Turn:
    replies = [Reply(0, asked_tokens=max_tokens, prompt_tokens=0) for _ in chats]

    async def ask_all() -> list[str]:
        async with connected(Target(f"{server.client.base_url}/v1", extra=fields)) as client:
            return await asyncio.gather(*map(client.ask, ({"messages": m} for m in chats), replies))

    texts = asyncio.run(ask_all())
    if failure := next((reply.failure for reply in replies if reply.failure), None):
        raise RuntimeError(f"{server.client.base_url} failed: {failure.message}")
    tokens = sum(reply.output_tokens for reply in replies)
    last_s = max(reply.last_s for reply in replies)
    decode_s = last_s - min(reply.first_s for reply in replies)
    whole_s = last_s - min(reply.sent_s for reply in replies)
    return Turn(texts, tokens, (tokens - len(chats)) / decode_s, tokens / whole_s)


def take_turns(
    ours: Callable[[int], Turn], theirs: Callable[[int], Turn], runs: int
) -> list[tuple[Turn, Turn]]:
    """Each takes the run's number. Who goes first alternates, which cancels a steady drift."""
    pairs = []
    for run in range(runs):
        if run % 2:
            their_turn = theirs(run)
            pairs.append((ours(run), their_turn))
        else:
            pairs.append((ours(run), theirs(run)))
    return pairs


def median_ratio(ratios: Sequence[float]) -> Ratio:
    """With the sign test's interval, which one stalled run cannot widen.

    Under six ratios allow no such confidence, and then it is their range.
    """
    ordered, count = sorted(ratios), len(ratios)
    left_out, tail = 0, 1
    while 2 * (tail := tail + math.comb(count, left_out + 1)) / 2**count <= 1 - _CONFIDENCE:
        left_out += 1
    return Ratio(statistics.median(ordered), ordered[left_out], ordered[-1 - left_out])


async def speculated_tokens(server: Server) -> list[int]:
    """Accepted and rejected, so far."""
    async with open_client(server) as client:
        return [
            int(sum((await read_series(client, SPECULATED_TOKENS, outcome=outcome)).values()))
            for outcome in ("accepted", "rejected")
        ]
