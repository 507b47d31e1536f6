"""How much is served under overload, and who is refused."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, product
from statistics import mean
from typing import NamedTuple

from bench.sim.results.result import SimExchange
from bench.sim.traffic import SimClient, SimTraffic, SimTurn, WaitsFor
from benchmarks.overload.rig import Rig, Shape

Row = dict[str, str]  # of a table, by its columns' headings

TIMEOUTS_S = (4, 8, 20, 60)
_LEAST_RUN_S = 120
_RUN_TIMEOUTS = 5
_BATCH_REQUESTS = 1000
_SDK_TIMEOUT_S = 600
_CONVERSATION_TURNS = 6


class Grid(NamedTuple):
    shapes: Sequence[str]
    loads: Sequence[float]
    timeouts: Sequence[str]  # seconds, or "mix"
    statements: Sequence[str]  # "stated" or "unstated"
    waits_for: Sequence[WaitsFor]


def goodput(rig: Rig, grid: Grid) -> Iterator[Row]:
    for name in grid.shapes:
        shape = rig.hardware.shapes[name]
        peak_per_s = capacity_per_s(rig, shape)
        for load, timeout, statement, waits_for in product(*grid[1:]):
            timeouts_s = TIMEOUTS_S if timeout == "mix" else [float(timeout)]
            clients = [SimClient("", s, statement == "stated", waits_for) for s in timeouts_s]
            run_s = rig.scale * max(_LEAST_RUN_S, _RUN_TIMEOUTS * max(timeouts_s))
            rng, starts_s = random.Random(0), _arrivals_s(load * peak_per_s, run_s)
            turns = (
                [_shaped(rig, shape, rng)._replace(delay_s=start_s, client=client)]
                for start_s, client in zip(starts_s, cycle(clients))
            )
            ended = rig.play(SimTraffic(turns, len(starts_s), run_s))
            ends_s = [exchange.ended_s for exchange in ended if exchange.outcome == "completed"]
            steady = sum(end_s > run_s / 2 for end_s in ends_s)
            outcomes = Counter(exchange.outcome for exchange in ended)
            retries = [exchange.outcome != "overloaded" for exchange in ended if exchange.retry]
            yield {
                "Shape": name,
                "Peak, requests/s": f"{peak_per_s:.2f}",
                "Load": f"{load:g}",
                "Timeout, s": f"{timeout}, {statement}, {waits_for}",
                "Sent": f"{len(starts_s)}",
                "Completed": f"{len(ends_s)}",
                "Abandoned": f"{outcomes['abandoned']}",
                "429s": f"{outcomes['overloaded']}",
                "Retries admitted": _share(retries),
                "Whole run, of peak": f"{len(ends_s) / run_s / peak_per_s:.0%}",
                "Second half, of peak": f"{steady / (run_s / 2) / peak_per_s:.0%}",
            }


def batch(rig: Rig, grid: Grid) -> Iterator[Row]:
    """Its second half comes when the router has seen the impatient client leave several times."""
    requests, tokens = rig.scaled(_BATCH_REQUESTS), rig.chunk_tokens // 8
    batch_s = requests * rig.hardware.profile.step_time_s([(0, rig.chunk_tokens)]) / 8
    companies = {"nobody": None, "an impatient client": "other", "one with the same headers": ""}
    for statement, (company, name) in product(grid.statements, companies.items()):
        timeout_s = _SDK_TIMEOUT_S if statement == "stated" else None
        patient = SimClient("", timeout_s, True, "unstreamed", retries=0)
        turns = [
            rig.turn(tokens, 4, client=patient, delay_s=number % 2 * batch_s / 4)
            for number in range(requests)
        ]
        if name is not None:
            impatient = SimClient(name, batch_s / 40, retries=0)
            starts_s = (number * batch_s / 80 for number in range(1, 60))
            turns += [rig.turn(tokens, 4, client=impatient, delay_s=s) for s in starts_s]
        turns.sort(key=lambda turn: turn.delay_s)
        ended = rig.play(SimTraffic([[turn] for turn in turns], len(turns)))
        own = Counter(exchange.outcome for exchange in ended if exchange.turn.client == patient)
        other = Counter(exchange.outcome for exchange in ended) - own
        yield {
            "The batch's timeout": f"{timeout_s} s, stated" if timeout_s else "none",
            "Beside, with its key": company,
            "Completed": f"{own['completed']} of {requests}",
            "429s": f"{own['overloaded']}",
            "The other's abandoned": f"{other['abandoned']}",
            "The other's 429s": f"{other['overloaded']}",
        }


def conversations(rig: Rig, grid: Grid) -> Iterator[Row]:
    """A turn is a running conversation's if the turn before it completed."""
    shape = rig.hardware.shapes["prefill-heavy"]
    peak_per_s, run_s = capacity_per_s(rig, shape), rig.scale * 2 * _LEAST_RUN_S
    for load, statement in product(grid.loads, grid.statements):
        client = SimClient(timeout_s=8, states_timeout=statement == "stated", retries=0)
        # The load is that of first turns alone.
        starts_s = _arrivals_s(load * peak_per_s, run_s)
        talks = [_conversation(rig, shape, start_s, client) for start_s in starts_s]
        latest: dict[int, SimExchange] = {}
        completed: dict[bool, list[bool]] = {True: [], False: []}
        for exchange in rig.play(SimTraffic(talks, len(talks) * _CONVERSATION_TURNS, run_s)):
            before = latest.get(exchange.conversation)
            is_running = before is not None and before.outcome == "completed"
            completed[is_running].append(exchange.outcome == "completed")
            latest[exchange.conversation] = exchange
        yield {
            "Load": f"{load:g}",
            "Timeout, s": f"{client.timeout_s}, {statement}",
            "Running conversations' turns completed": _share(completed[True]),
            "Other turns completed": _share(completed[False]),
        }


def capacity_per_s(rig: Rig, shape: Shape) -> float:
    """By Little's law, since answers end in waves, which a count in a window would cut."""
    rng, clients = random.Random(0), rig.scaled(shape.saturating_clients)
    turns = [[_shaped(rig, shape, rng) for _ in range(4)] for _ in range(clients)]
    ended = rig.play(SimTraffic(turns, 4 * clients))
    # The others ran while the cluster filled up or emptied.
    middle = [each for each in ended if any(each.turn is t for t in turns[each.conversation][1:3])]
    if any(exchange.outcome != "completed" for exchange in ended):
        raise RuntimeError("A patient client was refused while the capacity was measured.")
    return clients / mean(exchange.ended_s - exchange.sent_s for exchange in middle)


def _shaped(rig: Rig, shape: Shape, rng: random.Random) -> SimTurn:
    return rig.turn(shape.prompt_tokens, round(shape.output_tokens * rng.uniform(0.75, 1.25)))


def _conversation(rig: Rig, shape: Shape, start_s: float, client: SimClient) -> Iterator[SimTurn]:
    growth_tokens = shape.output_tokens + shape.prompt_tokens // 16
    last_tokens = shape.prompt_tokens + (_CONVERSATION_TURNS - 1) * growth_tokens
    last = rig.turn(last_tokens, shape.output_tokens, client=client)
    for number in range(_CONVERSATION_TURNS):
        tokens = shape.prompt_tokens + number * growth_tokens
        keys = last.keys[: (tokens + shape.output_tokens) // rig.hardware.page_size]
        yield last._replace(delay_s=2 if number else start_s, prompt_tokens=tokens, keys=keys)


def _arrivals_s(rate_per_s: float, run_s: float) -> list[float]:
    """Poisson, with their number fixed."""
    rng = random.Random(0)
    return sorted(rng.uniform(0, run_s) for _ in range(round(rate_per_s * run_s)))


def _share(trials: Sequence[bool]) -> str:
    return f"{mean(trials):.0%} of {len(trials)}" if trials else "none"
