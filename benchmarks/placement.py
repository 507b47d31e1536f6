"""The time to place a 32k-token prompt among 64 workers, hashing aside.

Every worker has a full cache and a queue. Each prompt's keys are new objects, as a request's are.

python -m benchmarks.placement
"""

import random
import statistics
import time
from collections.abc import Callable

from router.routing.policy import RoutingPolicy
from wire.keys import KEY_BYTES, PageKey, split_keys
from wire.reports import KVEvents
from wire.settings import Role, Settings

WORKERS = 64
PAGE_SIZE = 16
PROMPT_PAGES = 2048
POOL_PAGES = 25_000
QUEUED_REQUESTS = 4 * WORKERS
PLACEMENTS = 1000

# The pages of a prompt that each worker holds, given the worker's number.
CASES: dict[str, Callable[[int], int]] = {
    "None": lambda worker: 0,
    "One, all but the end": lambda worker: PROMPT_PAGES - 8 if worker == 0 else 0,
    "All, all but the end": lambda worker: PROMPT_PAGES - 8,
    "All, each to another length": lambda worker: PROMPT_PAGES - 8 - 16 * worker,
}


def _keys(rng: random.Random, pages: int) -> list[PageKey]:
    return split_keys(rng.randbytes(pages * KEY_BYTES))


def _times_s(held_pages: Callable[[int], int]) -> list[float]:
    rng = random.Random(0)
    prefix = _keys(rng, PROMPT_PAGES - 8)
    placement = RoutingPolicy(Settings("model"))
    for worker in range(WORKERS):
        role: Role = "decode" if worker % 2 else "prefill"
        placement.add_worker(str(worker), role, PAGE_SIZE, POOL_PAGES * PAGE_SIZE)
        held = prefix[: held_pages(worker)]
        half = len(held) // 2
        device = held[:half] + _keys(rng, POOL_PAGES - half)
        placement.apply(str(worker), KVEvents(0, True, device, held[half:]))

    shared = b"".join(prefix[: max(map(held_pages, range(WORKERS)))])
    routes, times_s = [], []
    for number in range(QUEUED_REQUESTS + PLACEMENTS):
        keys = split_keys(shared + rng.randbytes(PROMPT_PAGES * KEY_BYTES - len(shared)))
        now_s = number / 100
        started_s = time.perf_counter()
        routes.append(placement.choose(keys, PROMPT_PAGES * PAGE_SIZE, 256, now_s, ()))
        placement.open(str(number), routes[-1], keys, PROMPT_PAGES * PAGE_SIZE, 256, now_s)
        times_s.append(time.perf_counter() - started_s)
        if (oldest := number - QUEUED_REQUESTS) >= 0:
            for worker_id in filter(None, (routes[oldest].prefill, routes[oldest].decode)):
                placement.release(worker_id, str(oldest))
    return times_s[QUEUED_REQUESTS:]


def main() -> None:
    print(f"{PLACEMENTS} placements\n\n| Workers that hold the prompt | Median µs | p90 µs |")
    print("|---|---|---|")
    for name, held_pages in CASES.items():
        deciles_s = statistics.quantiles(_times_s(held_pages), n=10)
        print(f"| {name} | {deciles_s[4] * 1e6:.0f} | {deciles_s[8] * 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
