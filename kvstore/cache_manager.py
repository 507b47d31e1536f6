"""A worker's whole cache as its scheduler sees it: the device, host memory and the store.

Like the scheduler, it only decides. Ops go out through `take_orders`, and come back to `report`.
It hides the model's family: callers count pages of tokens, and never name a component.

Where a page is evicted:

    tier     full-attention pages       sliding-window and recurrent state
    device   RadixTree.evict_device     HybridComponent.evict_device
    host     RadixTree.evict_host       HybridComponent.evict_host
    store    storage/file/eviction.py, for both. Mooncake's master evicts for itself.

`Evictor` (radix/eviction.py) chooses the pages in the first column, and `HybridPool`
(radix/hybrid_pool.py) those in the second. Both ask `PoolShares` (radix/shares.py) which tenant
is to lose one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from kvstore.memory.page_ids import FULL, STATE, WINDOW
from kvstore.memory.sizes import HybridSizes, TierSizes
from kvstore.radix.allocation import HostLock, KVAllocation
from kvstore.radix.full_attention import FullAttentionComponent
from kvstore.radix.hybrid import HybridComponent, RecurrentStateComponent, SlidingWindowComponent
from kvstore.radix.node import DEVICE, HOST
from kvstore.radix.queued_prefixes import QueuedPrefixes
from kvstore.radix.reuse import ReuseOutlook
from kvstore.radix.tenants import CacheTenant
from kvstore.radix.tree import RadixTree
from kvstore.request_state import AllocationResult, Hits, RequestCacheState
from kvstore.tiering.inflight import InflightOps
from kvstore.tiering.ops import (
    Backup,
    Clear,
    FindCheckpoint,
    LoadBack,
    Lookup,
    Op,
    OpStatus,
    Order,
    Read,
    Write,
)
from kvstore.tiering.prefetcher import Prefetcher
from kvstore.tiering.rates import Rates
from kvstore.tiering.write_policy import WriteController
from wire.forecast import EvictionRun, ReuseForecast
from wire.keys import PageKey
from wire.settings import EvictionPolicy, PrefetchPolicy, WritePolicy

HYBRID: dict[str, Callable[[HybridSizes], HybridComponent]] = {
    WINDOW: SlidingWindowComponent,
    STATE: RecurrentStateComponent,
}


class _PendingLoad(NamedTuple):
    host_lock: HostLock
    full_attn_pages: int


class CacheManager:
    def __init__(
        self,
        sizes: TierSizes,
        has_store: bool = False,
        write_policy: WritePolicy = "write-through",
        prefetch_policy: PrefetchPolicy = "timeout",
        eviction_policy: EvictionPolicy = "lru",
    ) -> None:
        self.tree = RadixTree(
            FullAttentionComponent(sizes.device_pages, eviction_policy),
            sizes.host_pages,
            eviction_policy,
            [HYBRID[each.name](each) for each in sizes.hybrid],
            sizes.checkpoint_pages,
            sizes.kept_host_pages,
        )
        self.device_pages = sizes.device_pages
        # If not, `begin_step` and `add_checkpoints` have no effect, and callers may skip them.
        self.uses_checkpoints = bool(sizes.hybrid)
        # Whether `end_draft` takes a sequence back to its step's start unless the draft was whole.
        self.replays_after_rejection = any(c.needs_step_ends for c in self.tree.hybrid.values())
        self.queued_prefixes = QueuedPrefixes(self.tree)
        self.rates = Rates()
        self.revisions = 0  # of forecasts, so far
        # By request id, for as long as the request lasts or some node has its forecast.
        self._outlooks: WeakValueDictionary[str, ReuseOutlook] = WeakValueDictionary()
        self._kept_host_pages = sizes.kept_host_pages
        self._has_store = has_store
        self._write_controller = WriteController(
            self.tree, sizes.kept_host_pages, has_store, write_policy
        )
        self._backups = self._write_controller.backups
        self._store_writer = self._write_controller.store_writer
        self._store_verifier = self._write_controller.store_verifier
        self._prefetcher = Prefetcher(self.tree, prefetch_policy, self.rates)
        self._inflight: list[InflightOps[Any]] = [
            self._store_writer.inflight,
            self._store_verifier.inflight,
            self._prefetcher.lookups,
            self._prefetcher.reads,
        ]
        self._loads: dict[LoadBack, _PendingLoad] = {}
        self._orders: list[Order] = []
        self._failed_clears = 0

    @property
    def store_errors(self) -> int:
        return sum(inflight.errors for inflight in self._inflight) + self._failed_clears

    @property
    def needs_time(self) -> bool:
        """Whether `expire` and `take_orders` must be called even if nothing is reported."""
        waiting = self._prefetcher.has_waiters or self._store_writer.has_backlog
        return waiting or any(len(each.ops) > each.stalled_ops for each in self._inflight)

    # ---- Forecasts

    def follow(self, request_id: str, cache_state: RequestCacheState) -> None:
        """Lets `revise` find the request's pages, even after its release."""
        self._outlooks[request_id] = cache_state.outlook

    def revise(self, request_id: str, forecast: ReuseForecast, now_s: float) -> None:
        if outlook := self._outlooks.get(request_id):
            self.tree.revise(outlook, forecast, now_s)
            self.revisions += 1

    def next_evictions(self, page_size: int) -> list[EvictionRun]:
        """Of the larger tier, since what the smaller one evicts is mostly still there."""
        is_host = self._kept_host_pages > self.device_pages
        return (self.tree.host if is_host else self.tree.full_attn).next_evictions(page_size)

    # ---- A queued request

    def enqueue(self, cache_state: RequestCacheState, keys: Sequence[PageKey]) -> None:
        """Marks the prefix that the request will reuse, unless it is queued already."""
        self._tenant(cache_state)
        if cache_state.queued_prefix is None:
            cache_state.queued_prefix = self.queued_prefixes.add(keys)

    def prefetch(self, cache_state: RequestCacheState, keys: Sequence[PageKey]) -> None:
        if self._has_store and cache_state.prefetch is None:
            cache_state.prefetch = self._prefetcher.begin(keys, self._tenant(cache_state))

    def skip_store(self, cache_state: RequestCacheState) -> None:
        if cache_state.prefetch is not None:
            self._prefetcher.end(cache_state.prefetch)
            cache_state.prefetch = None

    def is_ready(self, cache_state: RequestCacheState, now_s: float) -> bool:
        """Whether the request is done waiting for the store. Ask when its turn has come."""
        if cache_state.prefetch is None or self._prefetcher.is_ready(cache_state.prefetch, now_s):
            return True
        self._unlock_offloaded(cache_state)  # or two could each wait for the other's host pages
        return False

    def dequeue(self, cache_state: RequestCacheState) -> None:
        """The request no longer waits for admission."""
        self.skip_store(cache_state)
        self._unlock_offloaded(cache_state)
        if cache_state.queued_prefix is not None:
            self.queued_prefixes.remove(cache_state.queued_prefix)
            cache_state.queued_prefix = None

    # ---- An admitted request

    def allocate(
        self,
        cache_state: RequestCacheState,
        keys: Sequence[PageKey],
        total_pages: int,
        spare_pages: int,
        *,
        resumes: bool = True,
    ) -> AllocationResult | None:
        """Room on the device for a whole request, with as much of `keys` as either tier has."""
        tree = self.tree
        allocation = tree.allocate(keys, self._tenant(cache_state), resumes=resumes)
        hit_keys = keys[: allocation.hit_pages]
        resumed_keys = hit_keys if resumes else ()
        path = tree.structure.walk(allocation.last_node, hit_keys)
        last, start_page = (path[-1], allocation.shared_pages) if path else (tree.root, 0)
        host_lock = tree.lock_host(last, start_page)
        tree.lock_host_hybrid(host_lock, resumed_keys)
        device_pages = allocation.shared_pages
        if resumes:
            device_pages = tree.resumable_pages(keys, device_pages, on_device=True)
        if self._is_loading(host_lock) or not tree.grow(allocation, total_pages, spare_pages):
            tree.release(allocation)
            tree.unlock_host(host_lock)
            return None
        load = self._load(allocation, host_lock, resumed_keys)
        read = cache_state.prefetch.read_pages if cache_state.prefetch else range(0)
        store_pages = max(0, min(read.stop, allocation.hit_pages) - max(read.start, device_pages))
        hits = Hits(device_pages, allocation.hit_pages - device_pages - store_pages, store_pages)
        potential_hits = cache_state.potential_hits(
            sum(hits), tree.structure.full_attn_pages(keys) if tree.hybrid else 0
        )
        # Others have shared the prefix this far, so more are likely to resume there.
        allocation.checkpoints.add(potential_hits.unresumable_pages)
        self.dequeue(cache_state)
        return AllocationResult(allocation, hits, potential_hits, load)

    def grow(self, allocation: KVAllocation, total_pages: int, spare_pages: int = 0) -> bool:
        """Makes room for a sequence that long, evicting as needed, or else changes nothing."""
        return self.tree.grow(allocation, total_pages, spare_pages)

    def add_checkpoints(self, allocation: KVAllocation, *pages: int) -> None:
        """Other requests are likely to resume after so many pages of this one."""
        allocation.checkpoints.add(*pages)

    def begin_step(self, allocation: KVAllocation, start_token: int, end_token: int) -> int:
        """Readies the page tables. Returns where the step ends: a checkpoint may cut it short."""
        return self.tree.begin_step(allocation, start_token, end_token)

    def draft_limit(self, start_token: int) -> int:
        """The latest end of a step with a draft that starts there, if it `uses_checkpoints`."""
        return min(component.draft_limit(start_token) for component in self.tree.hybrid.values())

    def begin_draft(self, allocation: KVAllocation, start_token: int, end_token: int) -> bool:
        """Lengthens a one-token step that has begun, so that it can be undone. Or returns False.

        Call it once every request has begun the step, since it may borrow what they have reserved.
        """
        allocs = [(self.tree.hybrid[name], own) for name, own in allocation.hybrid_allocs.items()]
        if not all(component.can_draft() for component, _ in allocs):
            return False
        for component, alloc in allocs:
            component.begin_draft(alloc, start_token, end_token)
        return True

    def end_draft(self, allocation: KVAllocation, start_token: int, *, is_whole: bool) -> None:
        """Its step is over. `is_whole` says that every token of the draft was accepted."""
        for name, alloc in allocation.hybrid_allocs.items():
            self.tree.hybrid[name].end_draft(alloc, start_token, is_whole=is_whole)

    def finish_load(self, allocation: KVAllocation, keys: Sequence[PageKey]) -> None:
        """Its LoadBack has brought `keys` to the device, where others may now share them."""
        self.tree.share(allocation, keys)

    def commit(
        self, cache_state: RequestCacheState, allocation: KVAllocation, keys: Sequence[PageKey]
    ) -> None:
        """Shares the pages that have been computed for `keys`, and applies the write policy."""
        hybrid = self.tree.commit(allocation, keys)
        self._write_controller.committed(cache_state, allocation, hybrid, in_store=False)

    def supersede(self, allocation: KVAllocation, keys: Sequence[PageKey]) -> None:
        """The sequence will next resume after `keys` or later, so earlier checkpoints may go."""
        self.tree.supersede(allocation, keys)

    def release(
        self, cache_state: RequestCacheState, allocation: KVAllocation, now_s: float
    ) -> None:
        self.tree.use(allocation, now_s, cache_state.outlook)
        self.tree.release(allocation)

    def offload(
        self, cache_state: RequestCacheState, allocation: KVAllocation, keys: Sequence[PageKey]
    ) -> None:
        """Keeps its shared pages in host memory, as far as they fit, until its next admission."""
        cache_state.offloaded = self._write_controller.offload(allocation, keys)

    # ---- The hand-off

    def begin_receive(
        self, allocation: KVAllocation, cached_keys: Sequence[PageKey], prompt_tokens: int
    ) -> tuple[list[int], dict[str, int]]:
        """On decode: the ids of the pages to fill with the prompt after `cached_keys`.

        Also returns `hybrid_first_pages`, for the prefill worker's `pages_to_send`.
        """
        pages, hybrid_first_pages = allocation.tables[FULL][len(cached_keys) :], {}
        for name, alloc in allocation.hybrid_allocs.items():
            positions = self.tree.hybrid[name].begin_receive(alloc, cached_keys, prompt_tokens)
            hybrid_first_pages[name] = positions.start
            pages += [alloc.slots[position].id for position in positions]
        return pages, hybrid_first_pages

    def finish_receive(
        self, cache_state: RequestCacheState, allocation: KVAllocation, keys: Sequence[PageKey]
    ) -> None:
        """As `commit`, once the pages are confirmed. The prefill worker stores them."""
        for alloc in allocation.hybrid_allocs.values():
            alloc.receiving = False
        hybrid = self.tree.commit(allocation, keys)
        self._write_controller.committed(cache_state, allocation, hybrid, in_store=True)

    def pages_to_send(
        self,
        allocation: KVAllocation,
        start_page: int,
        end_page: int,
        hybrid_first_pages: Mapping[str, int] | None = None,
    ) -> list[int]:
        """On prefill: the ids of the prompt's pages in that range, as `begin_receive` orders them.

        Pass `hybrid_first_pages` with the last range, which ends with the last window and state.
        """
        pages = allocation.tables[FULL][start_page:end_page]
        if hybrid_first_pages is not None:
            for name, alloc in allocation.hybrid_allocs.items():
                pages += [alloc.slots[at].id for at in range(hybrid_first_pages[name], end_page)]
        return pages

    # ---- Ops

    def expire(self, checked_s: float) -> None:
        """Applies time limits. All progress made before `checked_s` has been reported."""
        self._store_writer.inflight.newly_stalled(checked_s)
        self._store_verifier.inflight.newly_stalled(checked_s)
        self._prefetcher.expire(checked_s)

    def take_orders(self, now_s: float) -> list[Order]:
        """Start them in order, once no step that the scheduler has recorded is running."""
        self.tree.set_time(now_s)
        prefetcher, store_writer = self._prefetcher, self._store_writer
        self._orders += prefetcher.take(
            now_s, stalled_writes=bool(store_writer.inflight.stalled_ops)
        )
        self._orders += self._store_verifier.take(now_s)
        if not prefetcher.starved:
            self._orders += store_writer.take(now_s)
        if not (prefetcher.readers or store_writer.has_backlog):
            self.tree.evict_host(self.tree.host.evictable_pages - self._kept_host_pages)
            for component in self.tree.hybrid.values():
                component.evict_down_to(component.sizes.kept_host_pages, on_device=False)
        orders, self._orders = [*self._backups.take(), *self._orders], []
        return orders

    def take_fence(self) -> bool:
        """Whether the next step must wait for every Backup, those not yet taken included."""
        return self._backups.take_fence()

    def report(self, op: Op, status: OpStatus, now_s: float) -> None:
        match op:
            case Backup() | LoadBack() if status.error:
                raise RuntimeError(f"a copy between device and host failed: {status.error}")
            case Backup() if status.ended:
                self._backups.ended(op)
            case LoadBack() if status.ended:
                host_lock, full_attn_pages = self._loads.pop(op)
                self.tree.unlock_host(host_lock)
                self.rates.load.add(full_attn_pages, status.elapsed_s)
            case Lookup() if op in self._store_verifier.inflight.ops:
                self._write_controller.verified(op, status, now_s)
            case Lookup() | FindCheckpoint():
                self._prefetcher.looked_up(op, status, now_s)
            case Read():
                self._prefetcher.read(op, status, now_s)
            case Write():
                self._store_writer.report(op, status, now_s)
            case Clear():
                self._failed_clears += status.ended and bool(status.error)

    # ---- Flushing

    @property
    def write_ticket(self) -> int:
        return self._store_writer.last_ticket

    def write_all(self) -> int:
        """Queues all that the store lacks, whatever the write policy, and returns the ticket."""
        if self._has_store:
            self._write_controller.write_all()
        return self.write_ticket

    def has_written(self, ticket: int) -> bool:
        return self._store_writer.has_finished(ticket)

    def drop(self, tiers: Collection[str]) -> Clear | None:
        """Evicts the tiers' unlocked pages, and writes none out. Clearing the store takes an op."""
        if DEVICE in tiers:
            with self._write_controller.suspended():
                self.tree.evict_device(self.tree.full_attn.evictable_pages)
                for component in self.tree.hybrid.values():
                    component.evict_down_to(0, on_device=True)
        if HOST in tiers:
            self.tree.evict_host(self.tree.host.evictable_pages)
            for component in self.tree.hybrid.values():
                component.evict_down_to(0, on_device=False)
        if "store" not in tiers or not self._has_store:
            return None
        self._write_controller.store_cleared()
        self._orders.append(clear := Clear())
        return clear

    def check(self) -> None:
        self.tree.check(*self._prefetcher.filling_pages())
        self.queued_prefixes.check()

    def _tenant(self, cache_state: RequestCacheState) -> CacheTenant:
        """Only a request's arrival sets the weight, since a later one may have changed it."""
        if cache_state.cache_tenant is None:
            cache_state.cache_tenant = self.tree.tenants.update(cache_state.tenant)
        return cache_state.cache_tenant

    def _load(
        self, allocation: KVAllocation, host_lock: HostLock, keys: Sequence[PageKey]
    ) -> LoadBack | None:
        """Orders a load of the locked pages that the allocation lacks, and takes over the lock."""
        tree = self.tree
        host_pages = [page for node in host_lock.nodes() for page in tree.host.pages(node)]
        device_pages = allocation.tables[FULL][allocation.shared_pages : allocation.hit_pages]
        load, full_attn_pages = LoadBack(host_pages, device_pages), len(host_pages)
        for name, alloc in allocation.hybrid_allocs.items():
            component = tree.hybrid[name]
            for position in component.resume_positions(len(keys)):
                if position not in alloc.slots:
                    source = component.pages[keys[position]].host
                    assert source is not None
                    load.host_pages.append(source.id)
                    load.device_pages.append(component.allocate_slot(alloc, position).id)
        if not load.host_pages:
            tree.unlock_host(host_lock)
            return None
        self._loads[load] = _PendingLoad(host_lock, full_attn_pages)
        self._orders.append(load)
        return load

    def _is_loading(self, host_lock: HostLock) -> bool:
        """A request waits for another's load of its prefix, instead of making a second copy."""
        return host_lock.last is not self.tree.root and any(
            other.start_page == host_lock.start_page and other.nodes()[:1] == host_lock.nodes()[:1]
            for other, _ in self._loads.values()
        )

    def _unlock_offloaded(self, cache_state: RequestCacheState) -> None:
        if cache_state.offloaded is not None:
            self.tree.unlock_host(cache_state.offloaded)
            cache_state.offloaded = None
