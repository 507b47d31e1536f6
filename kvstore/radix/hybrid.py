"""The tree's hybrid components: sliding-window KV and recurrent state.

Unlike full attention, they need only a sequence's last pages to resume it. A page's *position* is
its number in the sequence, from 0.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import ClassVar

from kvstore.memory.sizes import HybridSizes
from kvstore.radix.hybrid_pool import HybridPage, HybridPool, HybridSlot
from kvstore.radix.node import DEVICE, HOST, IDLE
from kvstore.radix.shares import HostClaim
from kvstore.radix.tenants import CacheTenant
from kvstore.tiering.ops import StoredPage
from wire.keys import PageKey, pages_for
from wire.resuming import ResumeRequirement


@dataclass(eq=False, slots=True)
class HybridAllocation:
    """One request's pages of a hybrid component, on the device. It holds one lock on each."""

    tenant: CacheTenant
    slots: dict[int, HybridSlot] = field(default_factory=dict)  # by position
    table: list[int] = field(default_factory=list)  # the page table for its next step
    draft_source: HybridSlot | None = None  # during a step with a draft, the state before it
    reserved_pages: int = 0  # the most that it may hold between steps
    receiving: bool = False  # a hand-off is filling them, so the tree must not have them
    first_page: int = 0  # it has unlocked those before this position
    shared_page: int = 0  # it has offered those before this one to the tree
    used_page: int = 0  # it has counted a use of those before this one


class HybridComponent(ABC):
    """Pages are found by the tree's keys, so a split costs nothing and a key may have none.

    A key without a page is a tombstone, which the next request to compute that position revives.
    Admission reserves the most pages that a request can hold between steps, so a running request
    always gets its next page.
    """

    # Whether a page exists only if a step ends with it. Then steps are cut at checkpoints.
    needs_step_ends: ClassVar[bool]

    def __init__(self, sizes: HybridSizes) -> None:
        self.name = sizes.name
        self.sizes = sizes
        self.pages: dict[PageKey, HybridPage] = {}
        self.device = HybridPool(
            self.name, sizes.device_pages, sizes.device_pages, attrgetter("urgency")
        )
        # A second copy must not keep out another page's only one.
        self.host = HybridPool(
            self.name,
            sizes.host_pages,
            sizes.kept_host_pages,
            lambda p: IDLE if p.device else p.urgency,
        )
        # Loses a key's page from a tier when this component does, since it is useless alone.
        self.dependant: HybridComponent | None = None
        # Called before the device evicts a page, and after one has left both tiers.
        self.on_evict: Callable[[HybridPage], None] = lambda page: None
        self.on_loss: Callable[[HybridPage], None] = lambda page: None
        self._allocs: set[HybridAllocation] = set()
        self._reserved_pages = 0
        self._changes: dict[PageKey, str | None] = {}

    @abstractmethod
    def most_pages(self, total_pages: float) -> int:
        """The most that a sequence of that length holds, `step_pages` aside."""

    @abstractmethod
    def prepare(self, alloc: HybridAllocation, start_token: int, end_token: int) -> None:
        """Takes the pages that computing those tokens will write, and sets `alloc.table`."""

    @abstractmethod
    def transfer_positions(self, tokens: int) -> range:
        """The positions that another worker needs to go on after that many tokens."""

    # ---- Drafts, as in CacheManager

    @abstractmethod
    def draft_limit(self, start_token: int) -> int: ...

    @abstractmethod
    def can_draft(self) -> bool: ...

    @abstractmethod
    def begin_draft(self, alloc: HybridAllocation, start_token: int, end_token: int) -> None: ...

    @abstractmethod
    def end_draft(self, alloc: HybridAllocation, start_token: int, *, is_whole: bool) -> None: ...

    # ---- Matching

    def resume_positions(self, end_page: int) -> range:
        """The positions whose pages it takes to resume at `end_page`."""
        return range(max(0, end_page - self.sizes.reach_pages), end_page)

    def pages_to_resume(self, keys: Sequence[PageKey]) -> list[HybridPage]:
        """What either tier has of the pages that it takes to resume after `keys`."""
        positions = self.resume_positions(len(keys))
        return [page for at in positions if (page := self.pages.get(keys[at]))]

    def requirement(self, keys: Sequence[PageKey], *, on_device: bool) -> ResumeRequirement:
        def has_page(position: int) -> bool:
            page = self.pages.get(keys[position])
            return page is not None and not (on_device and page.device is None)

        return ResumeRequirement(self.sizes.reach_pages, has_page)

    def stored_page(self, keys: Sequence[PageKey], position: int) -> StoredPage:
        return StoredPage(keys[position], keys[position - 1] if position else b"", self.name)

    # ---- One request's pages

    def allocate(self, keys: Sequence[PageKey], tenant: CacheTenant) -> HybridAllocation:
        """Locks what the device has of the pages that it takes to resume after `keys`."""
        positions = self.resume_positions(len(keys))
        alloc = HybridAllocation(tenant, first_page=positions.start, shared_page=positions.start)
        for position in positions:
            self._lock_cached(alloc, position, keys[position])
        self._allocs.add(alloc)
        return alloc

    def can_reserve(self, alloc: HybridAllocation, total_pages: int, spare_pages: int) -> bool:
        reserved_pages = self._reserved_pages - alloc.reserved_pages + self.most_pages(total_pages)
        # A request with the largest reservation needs no more, however it grows.
        unfilled_pages = len(self._allocs) * self.most_pages(math.inf) - reserved_pages
        usable_pages = self.sizes.device_pages - self.sizes.step_pages
        return reserved_pages + min(spare_pages, unfilled_pages) <= usable_pages

    def reserve(self, alloc: HybridAllocation, total_pages: int) -> None:
        pages = max(alloc.reserved_pages, self.most_pages(total_pages))
        self._reserved_pages += pages - alloc.reserved_pages
        alloc.reserved_pages = pages

    def allocate_slot(self, alloc: HybridAllocation, position: int) -> HybridSlot:
        """A private page, within the reservation. It evicts a cached one if none is free."""
        self.device.shares.charge(alloc.tenant, 1)
        if not self.device.allocator.free_pages and (page := self.device.next_to_evict()):
            self.evict_device(page)
        slot = alloc.slots[position] = self.device.allocate(alloc.tenant)
        return slot

    def begin_receive(self, alloc: HybridAllocation, keys: Sequence[PageKey], tokens: int) -> range:
        """Fills an empty `alloc` for a hand-off, and returns the positions to be received.

        Leading pages that the device already has under `keys` are used in place.
        """
        positions = self.transfer_positions(tokens)
        alloc.receiving = True
        position = alloc.first_page = alloc.shared_page = positions.start
        while position < len(keys) and self._lock_cached(alloc, position, keys[position]):
            position += 1
        for lacking in range(position, positions.stop):
            self.allocate_slot(alloc, lacking)
        return range(position, positions.stop)

    def commit(
        self, alloc: HybridAllocation, keys: Sequence[PageKey], checkpoints: Sequence[int]
    ) -> list[HybridPage]:
        """Shares the request's whole pages, and unlocks those that it no longer needs.

        Returns the pages that resume the checkpoints, each with one more use. The rest are spare.
        """
        if alloc.receiving:
            return []
        for position in range(alloc.shared_page, len(keys)):
            if position in alloc.slots:
                self._share(alloc, keys, position)
        alloc.shared_page = len(keys)
        used = []
        for positions in map(self.resume_positions, checkpoints):
            if all(position in alloc.slots for position in positions):
                unused = range(max(positions.start, alloc.used_page), positions.stop)
                used += [self._use(self._share(alloc, keys, at), alloc.tenant) for at in unused]
                alloc.used_page = positions.stop
        first_page = self.resume_positions(len(keys)).start
        for position in range(alloc.first_page, first_page):
            if slot := alloc.slots.pop(position, None):
                self.device.unlock(slot)
        alloc.first_page = first_page
        return used

    def supersede(self, keys: Sequence[PageKey], forks: Iterable[int]) -> None:
        """Has checkpoints before the end of `keys` evicted sooner, but for those at `forks`."""
        spared = {position for fork in forks for position in self.resume_positions(fork)}
        for position in range(self.resume_positions(len(keys)).start):
            page = self.pages.get(keys[position])
            if page and page.uses and page.superseded == (position in spared):
                page.superseded = position not in spared
                page.rerank()

    def release(self, alloc: HybridAllocation) -> None:
        self._allocs.remove(alloc)
        self._reserved_pages -= alloc.reserved_pages
        for slot in filter(None, (*alloc.slots.values(), alloc.draft_source)):
            self.device.unlock(slot)

    # ---- Eviction

    def evict_device(self, page: HybridPage) -> None:
        if (slot := page.device) is not None:
            self.on_evict(page)
            page.device = None
            self.device.evict(slot)
            self._moved(page)
            if self.dependant and (other := self.dependant.pages.get(page.name.key)):
                self.dependant.evict_device(other)

    def evict_host(self, page: HybridPage) -> None:
        if (slot := page.host) is not None:
            page.host = None
            self.host.evict(slot)
            self._moved(page)
            other = self.dependant.pages.get(page.name.key) if self.dependant else None
            if self.dependant and other and page.device is None:
                self.dependant.evict_host(other)

    def evict_down_to(self, most_idle_pages: int, *, on_device: bool) -> None:
        pool = self.device if on_device else self.host
        evict = self.evict_device if on_device else self.evict_host
        while pool.evictable_pages > most_idle_pages and (page := pool.next_to_evict()):
            evict(page)

    # ---- Host memory

    def allocate_host(self, claim: HostClaim) -> HybridSlot | None:
        """Evicts a page if none is free, and the claim may."""
        host = self.host
        host.shares.charge(claim.tenant, 1)
        if not host.allocator.free_pages:
            if (page := host.next_to_evict(claim)) is None:
                host.shares.charge(claim.tenant, -1)
                return None
            self.evict_host(page)
        return host.allocate(claim.tenant)

    def insert_host(self, name: StoredPage, slot: HybridSlot) -> HybridPage:
        """Shares a locked slot that holds the page, unless there is one already."""
        page = self.pages.setdefault(name.key, HybridPage(name))
        if page.host is None:
            page.host, slot.page = slot, page
            self._moved(page)
        return page

    # ---- Reading

    def cached_keys(self) -> dict[PageKey, str]:
        return {key: DEVICE if page.device else HOST for key, page in self.pages.items()}

    def take_changes(self) -> dict[PageKey, str | None]:
        """As `RadixTree.take_changes`."""
        changes, self._changes = self._changes, {}
        return changes

    def check(
        self,
        full_attn: dict[PageKey, str],
        hybrid_allocs: Iterable[HybridAllocation],
        held: Sequence[HybridSlot],
    ) -> None:
        """`full_attn` is the tree's `cached_keys`, and `held` lists every lock in host memory."""
        assert self._allocs == set(hybrid_allocs)
        assert self._reserved_pages == sum(alloc.reserved_pages for alloc in self._allocs)
        assert self._reserved_pages <= self.sizes.device_pages - self.sizes.step_pages
        locked = [slot for alloc in self._allocs for slot in alloc.slots.values()]
        assert len(locked) <= self._reserved_pages + self.sizes.step_pages
        pages = self.pages.values()
        for key, page in self.pages.items():
            assert page.name.key == key
            assert page.device or page.host
            assert all(slot.page is page for slot in (page.device, page.host) if slot)
            assert full_attn[key] == DEVICE or page.device is None
        self.device.check({page.device for page in pages if page.device}, locked)
        self.host.check({page.host for page in pages if page.host}, held)

    def _lock_cached(self, alloc: HybridAllocation, position: int, key: PageKey) -> bool:
        if (page := self.pages.get(key)) and page.device:
            alloc.slots[position] = self.device.lock(page.device)
        return position in alloc.slots

    def _share(self, alloc: HybridAllocation, keys: Sequence[PageKey], position: int) -> HybridPage:
        """Where another request got there first, this one's copy stays private."""
        page = self.pages.get(keys[position])
        if page is None:
            page = self.pages[keys[position]] = HybridPage(self.stored_page(keys, position))
        if page.device is None:
            page.device = alloc.slots[position]
            page.device.page = page
            page.rerank()
            self._moved(page)
        return page

    def _use(self, page: HybridPage, tenant: CacheTenant) -> HybridPage:
        page.uses += 1
        page.used_s = self.device.shares.now_s
        if page.superseded:
            page.superseded = False
            page.rerank()
        for slot in filter(None, (page.device, page.host)):
            slot.pool.touch(slot)
            if slot.tenant is not tenant:
                slot.pool.move(slot, tenant)
        return page

    def _moved(self, page: HybridPage) -> None:
        key = page.name.key
        tier = self._changes[key] = DEVICE if page.device else HOST if page.host else None
        if tier is None:
            del self.pages[key]
            self.on_loss(page)


class SlidingWindowComponent(HybridComponent):
    """A table has each position's page, or -1 where the window has moved on."""

    needs_step_ends = False

    def most_pages(self, total_pages: float) -> int:
        # The window behind its last whole page, the page being filled, and one for a longer step.
        return int(min(self.sizes.reach_pages + 2, total_pages))

    def prepare(self, alloc: HybridAllocation, start_token: int, end_token: int) -> None:
        end_page = pages_for(end_token, self.sizes.page_size)
        if len(alloc.table) == end_page:
            return
        live = range(alloc.first_page, end_page)
        slots = [alloc.slots.get(at) or self.allocate_slot(alloc, at) for at in live]
        alloc.table[:] = [-1] * live.start + [slot.index for slot in slots]

    def transfer_positions(self, tokens: int) -> range:
        page_size = self.sizes.page_size
        return range(self.resume_positions(tokens // page_size).start, pages_for(tokens, page_size))

    def draft_limit(self, start_token: int) -> int:
        page_size = self.sizes.page_size
        return (start_token // page_size + 2) * page_size  # within its reservation

    def can_draft(self) -> bool:
        return True

    def begin_draft(self, alloc: HybridAllocation, start_token: int, end_token: int) -> None:
        self.prepare(alloc, start_token, end_token)

    def end_draft(self, alloc: HybridAllocation, start_token: int, *, is_whole: bool) -> None:
        """As with full attention, the tokens that replace rejected ones overwrite their KV."""


class RecurrentStateComponent(HybridComponent):
    """A position's page is the state after the last token computed there.

    At a page's end it may be shared, so a step that starts there writes to a new one: the copy
    that a hit needs. A table is the step's source, or -1 for none, and its target.
    """

    needs_step_ends = True

    def most_pages(self, total_pages: float) -> int:
        return 2  # the state at the last page's end, and the one that moves on

    def prepare(self, alloc: HybridAllocation, start_token: int, end_token: int) -> None:
        page_size = self.sizes.page_size
        start_page, last_page = start_token // page_size, (end_token - 1) // page_size
        if start_token % page_size:
            source = target = alloc.slots[last_page] = alloc.slots.pop(start_page)
            alloc.table[:] = source.index, target.index
        else:
            source_index = alloc.slots[start_page - 1].index if start_token else -1
            alloc.table[:] = source_index, self.allocate_slot(alloc, last_page).index

    def transfer_positions(self, tokens: int) -> range:
        return self.resume_positions(pages_for(tokens, self.sizes.page_size))

    def draft_limit(self, start_token: int) -> int:
        """A step ends with each page, as without drafts, since any may be the answer's last."""
        page_size = self.sizes.page_size
        return (start_token // page_size + 1) * page_size

    def can_draft(self) -> bool:
        return self.device.obtainable_pages > 0

    def begin_draft(self, alloc: HybridAllocation, start_token: int, end_token: int) -> None:
        """A state cannot forget a token, so the step writes a new page and keeps its source."""
        if start_token % self.sizes.page_size:  # otherwise it does so anyway
            position = start_token // self.sizes.page_size
            alloc.draft_source = alloc.slots[position]
            alloc.table[1] = self.allocate_slot(alloc, position).index

    def end_draft(self, alloc: HybridAllocation, start_token: int, *, is_whole: bool) -> None:
        position = start_token // self.sizes.page_size
        source, alloc.draft_source = alloc.draft_source, None
        if not is_whole:
            self.device.unlock(alloc.slots.pop(position))
            if source:
                alloc.slots[position] = source
        elif source:
            self.device.unlock(source)
