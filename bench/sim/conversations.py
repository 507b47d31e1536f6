"""Makes traffic from a few distributions. The load is closed: a turn follows the last's answer."""

import math
import random
import struct
from collections.abc import Iterator
from itertools import accumulate, chain, count, islice, starmap
from typing import NamedTuple

from bench.sim.source import Case
from bench.sim.traffic import SimTraffic, SimTurn
from router.tenants.tenant import DEFAULT_TENANT
from wire.keys import PageKey

_P99_SIGMAS = 2.326
# Whose text it is (0 and a prefix's number, or a client's and its conversation's), and the page.
_KEY = struct.Struct("<IIQ")


class Spread(NamedTuple):
    """A log-normal distribution, capped at its 99th percentile so that no straggler ends a run."""

    median: float
    sigma: float = 0.0

    def draw(self, rng: random.Random) -> float:
        return self.median * math.exp(self.sigma * min(rng.gauss(), _P99_SIGMAS))

    def count(self, rng: random.Random) -> int:
        return max(1, round(self.draw(rng)))

    def weighted_by_size(self) -> "Spread":
        return Spread(self.median * math.exp(self.sigma**2), self.sigma)


class SimShape(NamedTuple):
    """A conversation opens with one of the shared prefixes, and each turn repeats all before it."""

    clients: int  # at a load of 1
    client_requests: int
    prefixes: int
    prefix_tokens: Spread
    opening_tokens: Spread  # of the first prompt, after the prefix
    output_tokens: Spread
    gap_s: Spread  # from an answer's end to the client's next request
    turns: Spread = Spread(1)
    added_tokens: Spread = Spread(1)  # by each later prompt, after the last answer
    zipf_exponent: float = 0.0  # of the prefixes' popularity
    arrivals_s: float = 0.0  # over which clients begin at random, in place of after a gap


def converse(shape: SimShape, case: Case) -> SimTraffic:
    """A client opens a new conversation whenever one ends, until it has sent its requests."""
    script = _Script(shape, case)
    clients = max(1, round(shape.clients * case.load))
    # A client's draws are its own, so that every cluster, at any page size, gets the same requests.
    rngs = {client: random.Random(f"{case.seed}/{client}") for client in range(1, clients + 1)}
    starts = sorted((script.start_s(rng), client, rng) for client, rng in rngs.items())
    return SimTraffic(starmap(script.client, starts), clients * shape.client_requests)


class _Script:
    def __init__(self, shape: SimShape, case: Case) -> None:
        self._shape = shape
        self._page_size = case.settings.page_size
        self._client = case.client
        self._tenants = case.tenants or (DEFAULT_TENANT,)
        rng = random.Random(f"{case.seed}/prefixes")
        self._prefix_tokens = [shape.prefix_tokens.count(rng) for _ in range(shape.prefixes)]
        self._popularity = list(
            accumulate((rank + 1) ** -shape.zipf_exponent for rank in range(shape.prefixes))
        )

    def start_s(self, rng: random.Random) -> float:
        shape = self._shape
        return rng.uniform(0, shape.arrivals_s) if shape.arrivals_s else shape.gap_s.draw(rng)

    def client(self, start_s: float, client: int, rng: random.Random) -> Iterator[SimTurn]:
        gaps_s = chain([start_s], (self._shape.gap_s.draw(rng) for _ in count()))
        conversations = (self._conversation(client, number, rng, gaps_s) for number in count())
        return islice(chain.from_iterable(conversations), self._shape.client_requests)

    def _conversation(
        self, client: int, number: int, rng: random.Random, gaps_s: Iterator[float]
    ) -> Iterator[SimTurn]:
        shape, tenant = self._shape, self._tenants[(client - 1) % len(self._tenants)]
        if number == 0:
            # A run opens on a steady mix of ages, so long conversations are likelier.
            turns = shape.turns.weighted_by_size().count(rng)
            past_turns = rng.randrange(turns)
        else:
            turns, past_turns = shape.turns.count(rng), 0
        [prefix] = rng.choices(range(shape.prefixes), cum_weights=self._popularity)
        keys = self._keys(0, prefix, 0, self._prefix_tokens[prefix])
        prompt_tokens = self._prefix_tokens[prefix] + shape.opening_tokens.count(rng)
        for turn in range(turns):
            output_tokens = shape.output_tokens.count(rng)
            total_tokens = prompt_tokens + output_tokens
            if turn >= past_turns:
                keys = keys + self._keys(client, number, len(keys), total_tokens)
                yield SimTurn(
                    next(gaps_s),
                    prompt_tokens,
                    output_tokens,
                    keys,
                    tenant=tenant,
                    client=self._client,
                )
            prompt_tokens = total_tokens + shape.added_tokens.count(rng)

    def _keys(self, client: int, number: int, first_page: int, end_token: int) -> list[PageKey]:
        pages = range(first_page, end_token // self._page_size)
        return [_KEY.pack(client, number, page) for page in pages]
