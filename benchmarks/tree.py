"""How the time to match and to insert a prompt grows with the tree, for each mix of components.

python -m benchmarks.tree

Each prompt repeats a cached one and adds to it. The pools are full, so an insert also evicts.
"""

import random
import statistics
import time
from collections import deque

from engine.worker.router_streams import KVEventPublisher
from kvstore.cache_manager import CacheManager
from kvstore.memory.page_ids import STATE, WINDOW
from kvstore.memory.sizes import HybridSizes, TierSizes
from kvstore.radix.reuse import ReuseOutlook
from wire.keys import PageKey

PAGE_SIZE = 16
OPENING_PAGES = 48
ADDED_PAGES = 16
REACH_PAGES = {WINDOW: 8, STATE: 1}
POOL_PAGES = (30_000, 300_000)
RUNS = 2000


class _Cache:
    def __init__(self, pool_pages: int, components: tuple[str, ...]) -> None:
        hybrid = [
            HybridSizes(name, PAGE_SIZE, REACH_PAGES[name], pool_pages // 2, OPENING_PAGES)
            for name in components
        ]
        self._tree = CacheManager(TierSizes(pool_pages, hybrid=hybrid)).tree
        self._publisher = KVEventPublisher(self._tree)
        self._random = random.Random(0)
        self._openings: deque[list[PageKey]] = deque(maxlen=pool_pages // OPENING_PAGES // 4)
        for _ in range(pool_pages // OPENING_PAGES + 1):
            self._open()

    def sample_s(self) -> tuple[float, float]:
        self._open()
        keys = self._random.choice(self._openings) + self._new_keys(ADDED_PAGES)
        started_s = time.perf_counter()
        matched_pages = self._tree.match_pages(keys)
        matched_s = time.perf_counter()
        self._insert(keys)
        inserted_s = time.perf_counter()
        if matched_pages != OPENING_PAGES:
            raise RuntimeError(f"expected a hit of {OPENING_PAGES} pages, and got {matched_pages}")
        return matched_s - started_s, inserted_s - matched_s

    def _open(self) -> None:
        self._openings.append(keys := self._new_keys(OPENING_PAGES))
        self._insert(keys)
        self._publisher.take()

    def _new_keys(self, pages: int) -> list[PageKey]:
        return [self._random.randbytes(16) for _ in range(pages)]

    def _insert(self, keys: list[PageKey]) -> None:
        tree = self._tree
        allocation = tree.allocate(keys)
        allocation.checkpoints.add(len(keys))
        tree.grow(allocation, len(keys))
        tree.begin_step(allocation, allocation.hit_pages * PAGE_SIZE, len(keys) * PAGE_SIZE)
        tree.commit(allocation, keys)
        tree.use(allocation, 0, ReuseOutlook())
        tree.release(allocation)


def main() -> None:
    print(f"µs at {POOL_PAGES[0]:,} and {POOL_PAGES[1]:,} pages: median of {RUNS}, turn about\n")
    print("| Beside full attention | Match | Growth | Insert | Growth |\n|---|---|---|---|---|")
    for components in [(), (WINDOW,), (STATE,), (WINDOW, STATE)]:
        small, large = (_Cache(pages, components) for pages in POOL_PAGES)
        samples_s = [(*small.sample_s(), *large.sample_s()) for _ in range(RUNS)]
        us = [statistics.median(column) * 1e6 for column in zip(*samples_s, strict=True)]
        cells = [f"{a:.0f}, {b:.0f} | {b / a:.2f}" for a, b in zip(us[:2], us[2:], strict=True)]
        print(f"| {' and '.join(components) or 'Nothing'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
