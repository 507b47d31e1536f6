"""What one tenant, or one long prompt, does to the others."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from statistics import median
from typing import Any

from bench.sim.results.result import SimExchange
from bench.sim.traffic import SimClient, SimTraffic, SimTurn
from benchmarks.overload.goodput import Grid, Row
from benchmarks.overload.rig import FLOODING, HEAVY, LIGHT, QUIET, Rig, Shape, SimulatedRig
from router.tenants.tenant import Tenant
from wire.keys import pages_for

_SMALL_TOKENS = (32, 8)
_PROBES = 10
_FLOOD_REQUESTS = 200
_BATCH_PROMPTS = 512
_LONG_TOKENS = 8000
_SHARES_RUN_S = 120
_POOL_CHUNKS = 8


def flood(rig: Rig, grid: Grid) -> Iterator[Row]:
    chunk_s = median(each.ttft_s or 0 for each in _alone(rig, rig.chunk_tokens, 3))
    floods = {}
    for name in grid.shapes:
        shape, requests = rig.hardware.shapes[name], rig.scaled(_FLOOD_REQUESTS)
        floods[f"{requests} {name} requests"] = [
            _endless(rig, shape, tenant=FLOODING) for _ in range(requests)
        ]
    shape, prompts = rig.hardware.shapes["prefill-heavy"], rig.scaled(_BATCH_PROMPTS)
    floods[f"3 requests of {prompts} prompts"] = [
        _endless(rig, shape, tenant=FLOODING, prompts=prompts) for _ in range(3)
    ]
    starts_s = [(10 + 4 * number) * chunk_s for number in range(rig.scaled(_PROBES))]
    for name, flooding in floods.items():
        probes = _probes(rig, starts_s)
        ended = rig.play(SimTraffic([*flooding, *probes], 0, starts_s[-1] + 10 * chunk_s))
        yield {"Beside": name, **_probe_cells(ended, len(probes), chunk_s)}


def long_prompt(rig: Rig, grid: Grid) -> Iterator[Row]:
    """A chunk's time is the mean of this prompt's, since later chunks attend to more."""
    tokens = rig.scaled(_LONG_TOKENS)
    [alone] = _alone(rig, tokens, 1)
    alone_s = alone.ttft_s or 0
    for whose, tenant in {"another tenant's": FLOODING, "its own tenant's": QUIET}.items():
        probes = _probes(rig, [share * alone_s for share in (0.1, 0.3, 0.5, 0.7)])
        long = rig.turn(tokens, 1, tenant=tenant)
        ended = rig.play(SimTraffic([[long], *probes], 1 + len(probes)))
        beside_s = next(each.ttft_s for each in ended if each.turn == long and each.ttft_s)
        yield {
            "Beside": f"{whose} prompt of {tokens} tokens",
            **_probe_cells(ended, len(probes), alone_s / pages_for(tokens, rig.chunk_tokens)),
            "The long prompt's TTFT alone, s": f"{alone_s:.2f}",
            "Its slowdown": f"{beside_s / alone_s:.2f}x",
        }


def shares(rig: Rig, grid: Grid) -> Iterator[Row]:
    """Either tenant alone would keep the cluster busy."""
    run_s = rig.scale * _SHARES_RUN_S
    # The tenant that uses the first router alone.
    layouts: dict[str, Tenant | None] = {"1": None}
    if isinstance(rig, SimulatedRig):
        layouts |= {"2, weight 1 uses one": LIGHT, "2, weight 3 uses one": HEAVY}
    for name in grid.shapes:
        shape = rig.hardware.shapes[name]
        for layout, confined in layouts.items():
            turns = []
            for tenant in (HEAVY, LIGHT):
                client = SimClient(router=0 if tenant is confined else None)
                clients = range(rig.scaled(shape.saturating_clients))
                turns += [_endless(rig, shape, tenant=tenant, client=client) for _ in clients]
            tokens = Counter[Tenant]()
            routers = {"routers": 2} if confined else {}
            for each in rig.play(SimTraffic(turns, 0, run_s), **routers):
                if each.outcome == "completed" and each.ended_s > run_s / 3:
                    total_tokens = each.turn.prompt_tokens + each.turn.output_tokens
                    tokens[each.turn.tenant] += total_tokens - each.cached_tokens
            yield {
                "Shape": name,
                "Routers": layout,
                "Tokens at weight 3": f"{tokens[HEAVY]}",
                "Tokens at weight 1": f"{tokens[LIGHT]}",
                "Share of weight 3": f"{tokens[HEAVY] / max(tokens.total(), 1):.0%}",
            }


def cache(rig: Rig, grid: Grid) -> Iterator[Row]:
    """The flood's own first prompt shows that the flood was large enough to evict."""
    pool_tokens = rig.scaled(_POOL_CHUNKS) * rig.chunk_tokens
    sizes = {f"{pool}_cache_tokens": pool_tokens for pool in ("prefill", "decode", "host")}
    cache_tokens = 4 * pool_tokens  # both workers' pools and host tiers
    # With one token past its last page, all of its pages can hit.
    tokens = pool_tokens // 8 + 1
    for whose, tenant in {"a quiet tenant's": QUIET, "the flooding tenant's": FLOODING}.items():
        kept, first = rig.turn(tokens, 1, tenant=tenant), rig.turn(tokens, 1, tenant=FLOODING)
        flooding = [
            rig.turn(tokens, 1, tenant=FLOODING, prompts=8)
            for _ in range(pages_for(3 * cache_tokens, 8 * tokens))
        ]
        turns = [kept, first, *flooding, kept, first]
        # With a store, every page would be found there.
        *ended, again, first_again = rig.play(
            SimTraffic([turns], len(turns)), store="none", **sizes
        )
        flooded = sum(e.turn.prompts * tokens for e in ended[2:] if e.outcome == "completed")
        yield {
            "Prompt": whose,
            "Flood, in caches": f"{flooded / cache_tokens:.1f}",
            "Cached tokens after it": f"{again.cached_tokens} of {tokens - 1}",
            "Those of the flood's first prompt": f"{first_again.cached_tokens}",
        }


def _alone(rig: Rig, prompt_tokens: int, times: int) -> list[SimExchange]:
    return rig.play(SimTraffic([[rig.turn(prompt_tokens, 1) for _ in range(times)]], times))


def _endless(rig: Rig, shape: Shape, **fields: Any) -> Iterator[SimTurn]:
    return (rig.turn(shape.prompt_tokens, shape.output_tokens, **fields) for _ in count())


def _probes(rig: Rig, starts_s: list[float]) -> list[list[SimTurn]]:
    client = SimClient("probe", retries=0)
    return [[rig.turn(*_SMALL_TOKENS, tenant=QUIET, client=client, delay_s=s)] for s in starts_s]


def _probe_cells(ended: list[SimExchange], sent: int, chunk_s: float) -> Row:
    probes = [exchange for exchange in ended if exchange.turn.client.name == "probe"]
    chunks = [(p.ended_s - p.sent_s) / chunk_s for p in probes if p.outcome == "completed"]
    return {
        "A chunk, s": f"{chunk_s:.2f}",
        "Small requests completed": f"{len(chunks)} of {sent}",
        "429s": f"{sum(probe.outcome == 'overloaded' for probe in probes)}",
        "Median, chunks": f"{median(chunks):.1f}" if chunks else "-",
        "Slowest, chunks": f"{max(chunks):.1f}" if len(chunks) == sent else "-",
    }
