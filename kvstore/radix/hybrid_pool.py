"""A hybrid component's pages in one tier, and the order in which they are evicted."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from kvstore.memory.allocator import PageAllocator, PageCounts
from kvstore.memory.page_ids import page_ids
from kvstore.radix.node import IDLE, QueuedPrefix
from kvstore.radix.shares import HostClaim, PoolShares
from kvstore.radix.tenants import CacheTenant
from kvstore.tiering.ops import StoredPage


@dataclass(eq=False, slots=True)
class HybridPage:
    """What a hybrid component has under one of the tree's keys, in at least one tier."""

    name: StoredPage
    device: "HybridSlot | None" = None
    host: "HybridSlot | None" = None
    uses: int = 0  # as part of a request's checkpoint. A page without any is spare
    used_s: float = -math.inf  # so no share keeps a spare page
    superseded: bool = False  # its sequence has a later checkpoint, and no fork here
    in_store: bool = False  # given to the store, or known to be there
    queued_prefixes: dict[QueuedPrefix, None] = field(default_factory=dict)  # that resume from it

    @property
    def urgency(self) -> float:
        queued = self.queued_prefixes
        return max(queued_prefix.urgency for queued_prefix in queued) if queued else IDLE

    def rerank(self) -> None:
        for slot in filter(None, (self.device, self.host)):
            slot.pool.rerank(slot)


@dataclass(eq=False, slots=True)
class HybridSlot:
    """A page of a pool. It is freed once it is neither locked nor a HybridPage's."""

    pool: "HybridPool"
    index: int
    tenant: CacheTenant  # who is charged for it
    page: HybridPage | None = None
    locks: int = 1
    used_tick: int = 0
    entry: int = 0  # its valid one in the heap, or 0 unless it is evictable

    @property
    def id(self) -> int:
        return self.pool.first_id + self.index

    @property
    def used_s(self) -> float:
        assert self.page is not None
        return self.page.used_s


_Rank = tuple[float, bool, int]
_Heap = list[tuple[_Rank, int, HybridSlot]]

# A superseded page ages this much faster. Evicting all such first would leave none for a first
# fork, since the last checkpoints of sequences that never return would fill the pool.
SUPERSEDED_AGEING = 4


class HybridPool:
    """Spare pages are evicted first, then the least recently used, then queued prefixes by urgency.

    That is each tenant's order, and shares.py chooses between tenants.
    As in eviction.py, raising a rank costs nothing; whoever lowers one calls `rerank`.
    """

    def __init__(
        self,
        component: str,
        total_pages: int,
        kept_pages: int,
        urgency: Callable[[HybridPage], float],
    ) -> None:
        self.allocator = PageAllocator(total_pages)
        self._urgency = urgency
        [self.first_id] = page_ids(component, [0])
        self.evictable_pages = 0
        self.evicted_pages = 0
        self.on_free: Callable[[HybridSlot], None] = lambda slot: None
        self._ticks = count(1)
        self._now_tick = 0  # of the last eviction
        # The second has the superseded pages. Whoever changes that calls `rerank` too.
        self._heaps: defaultdict[CacheTenant, tuple[_Heap, _Heap]] = defaultdict(lambda: ([], []))
        self.shares = PoolShares(
            kept_pages, self._first, self._aged_rank, lambda tenant: self._heaps.pop(tenant, None)
        )

    @property
    def obtainable_pages(self) -> int:
        return self.allocator.free_pages + self.evictable_pages

    def page_counts(self) -> PageCounts:
        return self.allocator.counts(self.evictable_pages)

    def allocate(self, tenant: CacheTenant) -> HybridSlot:
        """It comes locked once. A page must be free, and the tenant charged for it."""
        return HybridSlot(self, self.allocator.allocate(1)[0], tenant)

    def move(self, slot: HybridSlot, tenant: CacheTenant) -> None:
        self.shares.charge(tenant, 1)
        self.shares.charge(slot.tenant, -1)
        slot.tenant = tenant
        self.rerank(slot)

    def lock(self, slot: HybridSlot) -> HybridSlot:
        self._withdraw(slot)
        slot.locks += 1
        return slot

    def unlock(self, slot: HybridSlot) -> None:
        slot.locks -= 1
        if slot.locks:
            return
        if slot.page is None:
            self._free(slot)
        else:
            self.evictable_pages += 1
            self.touch(slot)
            self._push(slot)

    def touch(self, slot: HybridSlot) -> None:
        slot.used_tick = next(self._ticks)

    def rerank(self, slot: HybridSlot) -> None:
        if slot.entry:
            self._push(slot)

    def evict(self, slot: HybridSlot) -> None:
        """Takes the slot from its page. Whoever has it locked may go on reading it."""
        self._withdraw(slot)
        self.evicted_pages += 1
        slot.page = None
        if not slot.locks:
            self._free(slot)

    def next_to_evict(self, claim: HostClaim | None = None) -> HybridPage | None:
        """None if no page is evictable, or the claim may evict none."""
        if not self.evictable_pages:
            return None
        self._now_tick = next(self._ticks)
        slot, pages = self.shares.next_to_evict(1, claim)
        return slot.page if pages else None

    def check(self, shared: set[HybridSlot], locked: Iterable[HybridSlot]) -> None:
        """`locked` lists a slot once for each of its locks, and may list those of other pools."""
        locks = Counter(slot for slot in locked if slot.pool is self)
        slots = shared | locks.keys()
        self.allocator.check(slot.index for slot in slots)
        assert all(slot.locks == locks[slot] for slot in slots)
        assert all((slot.page is not None) == (slot in shared) for slot in slots)
        self.shares.check(Counter(slot.tenant for slot in slots))
        assert self._heaps.keys() <= self.shares.pages.keys()
        ranks = {
            slot: rank
            for tenant, (current, superseded) in self._heaps.items()
            for rank, entry, slot in current + superseded
            if slot.entry == entry and slot.tenant is tenant
        }
        assert ranks.keys() == shared - locks.keys()
        assert len(ranks) == self.evictable_pages
        assert all(rank <= self._rank(slot) for slot, rank in ranks.items())

    def _rank(self, slot: HybridSlot) -> _Rank:
        assert slot.page is not None
        return self._urgency(slot.page), slot.page.uses > 0, slot.used_tick

    def _aged_rank(self, slot: HybridSlot) -> _Rank:
        assert slot.page is not None
        ageing = SUPERSEDED_AGEING if slot.page.superseded else 1
        return *self._rank(slot)[:2], self._now_tick - (self._now_tick - slot.used_tick) * ageing

    def _first(self, tenant: CacheTenant) -> HybridSlot | None:
        current, superseded = map(self._top, self._heaps[tenant])
        if current and superseded:
            return min(current, superseded, key=self._aged_rank)
        return current or superseded

    def _top(self, heap: _Heap) -> HybridSlot | None:
        while heap:
            rank, entry, slot = heap[0]
            if slot.entry == entry and rank == self._rank(slot):
                return slot
            heapq.heappop(heap)
            if slot.entry == entry:
                self._push(slot)
        return None

    def _push(self, slot: HybridSlot) -> None:
        assert slot.page is not None
        heap = self._heaps[slot.tenant][slot.page.superseded]
        if len(heap) > 2 * self.shares.pages[slot.tenant]:
            heap[:] = [item for item in heap if item[1] == item[2].entry]
            heapq.heapify(heap)
        slot.entry = next(self._ticks)
        heapq.heappush(heap, (self._rank(slot), slot.entry, slot))
        self.shares.rerank(slot.tenant)

    def _withdraw(self, slot: HybridSlot) -> None:
        self.evictable_pages -= bool(slot.entry)
        slot.entry = 0

    def _free(self, slot: HybridSlot) -> None:
        self.on_free(slot)
        self.allocator.free([slot.index])
        self.shares.charge(slot.tenant, -1)
