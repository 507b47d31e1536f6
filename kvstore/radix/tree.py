"""The radix tree of cached prefixes: matching, insertion, locks and eviction.

It works on page keys. A request needs every full-attention page of its prefix, and the last few
pages of each hybrid component (sliding-window or recurrent state).
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from kvstore.memory.allocator import PageCounts
from kvstore.radix.allocation import HostLock, KVAllocation
from kvstore.radix.checkpoints import Checkpoints
from kvstore.radix.full_attention import FullAttentionComponent, HostTier
from kvstore.radix.hybrid import HybridComponent
from kvstore.radix.hybrid_pool import HybridPage, HybridSlot
from kvstore.radix.node import DEVICE, HOST, TreeNode
from kvstore.radix.reuse import ReuseOutlook
from kvstore.radix.shares import HostClaim, PoolShares
from kvstore.radix.structure import TreeStructure
from kvstore.radix.tenants import CacheTenant, CacheTenants
from wire.forecast import ReuseForecast
from wire.keys import PageKey
from wire.resuming import resumable_pages
from wire.settings import EvictionPolicy
from wire.tenants import DEFAULT_SHARE


class RadixTree:
    def __init__(
        self,
        full_attn: FullAttentionComponent,
        host_pages: int = 0,
        host_policy: EvictionPolicy = "lru",
        hybrid: Sequence[HybridComponent] = (),
        checkpoint_pages: int = 0,
        kept_host_pages: int = 0,
    ) -> None:
        """Eviction cascades from `full_attn` to `hybrid`, and from each of those to the next."""
        self.full_attn = full_attn
        self.hybrid = {component.name: component for component in hybrid}
        self.host = HostTier(host_pages, kept_host_pages, host_policy, self._device_pages)
        self.tenants = CacheTenants()
        self.structure = TreeStructure(full_attn, self.host, self.tenants.update(DEFAULT_SHARE))
        self.root = self.structure.root
        # Called with a node and how many of its pages will stay, before the device evicts the rest.
        self.on_evict: Callable[[TreeNode, int], None] = lambda node, keep_pages: None
        # Called with a node that may be new or have new pages, and with pages that no tier has now.
        self.on_gain: Callable[[TreeNode], None] = lambda node: None
        self.on_loss: Callable[[TreeNode, int, int], None] = lambda node, start_page, end_page: None
        self._checkpoint_pages = checkpoint_pages
        self._allocations: set[KVAllocation] = set()
        self._host_locks: set[HostLock] = set()
        self._changes: dict[PageKey, str | None] = {}
        self._now_s = 0.0
        self._shares: list[PoolShares[Any]] = [full_attn.shares, self.host.shares]
        self._shares += [pool.shares for each in hybrid for pool in (each.device, each.host)]
        for component, dependant in pairwise(hybrid):
            component.dependant = dependant

    def set_time(self, now_s: float) -> None:
        """Pages expire by this time."""
        if now_s > self._now_s:
            self._now_s = now_s
            for shares in self._shares:
                shares.now_s = now_s

    # ---- The device

    def allocate(
        self, keys: Sequence[PageKey], tenant: CacheTenant | None = None, *, resumes: bool = True
    ) -> KVAllocation:
        """Locks what the device has of the longest prefix of `keys` that every component accepts.

        A request that does not resume here will receive its hybrid pages in a hand-off, so it
        matches on full-attention pages alone.
        """
        tenant = tenant or self.root.tenant
        keys = keys[: self.match_pages(keys) if resumes else self.structure.full_attn_pages(keys)]
        path = [node for node in self.structure.walk(self.root, keys) if self.full_attn.pages(node)]
        last_node = path[-1] if path else self.root
        last_node.open = False
        self.full_attn.lock(last_node)
        hybrid_allocs = {
            name: each.allocate(keys if resumes else (), tenant)
            for name, each in self.hybrid.items()
        }
        tables = {self.full_attn.name: self.full_attn.table(path)}
        tables |= {name: alloc.table for name, alloc in hybrid_allocs.items()}
        checkpoints = Checkpoints(len(keys), self._checkpoint_pages)
        allocation = KVAllocation(tenant, last_node, len(keys), checkpoints, hybrid_allocs, tables)
        self._allocations.add(allocation)
        return allocation

    def grow(self, allocation: KVAllocation, total_pages: int, spare_pages: int = 0) -> bool:
        """Makes room for a sequence of `total_pages`, evicting as needed.

        Returns False, and changes nothing, unless `spare_pages` more would still be obtainable.
        """
        full_attn, table = self.full_attn, allocation.tables[self.full_attn.name]
        pages = max(0, total_pages - len(table))
        hybrid_allocs = [
            (self.hybrid[name], alloc) for name, alloc in allocation.hybrid_allocs.items()
        ]
        if pages + spare_pages > full_attn.obtainable_pages or not all(
            component.can_reserve(alloc, total_pages, spare_pages)
            for component, alloc in hybrid_allocs
        ):
            return False
        if pages:
            full_attn.shares.charge(allocation.tenant, pages)
            self.evict_device(pages - full_attn.allocator.free_pages)
            table += full_attn.allocator.allocate(pages)
        for component, alloc in hybrid_allocs:
            component.reserve(alloc, total_pages)
        return True

    def begin_step(self, allocation: KVAllocation, start_token: int, end_token: int) -> int:
        """Readies the page tables for computing those tokens. Returns where the step ends."""
        for component in self.hybrid.values():
            if component.needs_step_ends:
                page_size = component.sizes.page_size
                checkpoint = allocation.checkpoints.next_after(start_token // page_size)
                end_token = int(min(end_token, checkpoint * page_size))
        for name, alloc in allocation.hybrid_allocs.items():
            self.hybrid[name].prepare(alloc, start_token, end_token)
        return end_token

    def share(self, allocation: KVAllocation, keys: Sequence[PageKey]) -> None:
        """Shares the allocation's first `len(keys)` pages, which must be computed.

        Where another request got there first, the page table switches to that request's pages.
        Shared pages never move again, so only these may be shown to another process early.
        """
        self._commit(allocation, keys, ())

    def commit(self, allocation: KVAllocation, keys: Sequence[PageKey]) -> list[HybridPage]:
        """As `share`. Returns the hybrid pages of the checkpoints that it has just passed."""
        return self._commit(allocation, keys, allocation.checkpoints.pass_to(len(keys)))

    def _commit(
        self, allocation: KVAllocation, keys: Sequence[PageKey], checkpoints: Sequence[int]
    ) -> list[HybridPage]:
        self._commit_full_attn(allocation, keys)
        if not allocation.hybrid_allocs:
            return []
        used, new_positions = [], []
        for name, alloc in allocation.hybrid_allocs.items():
            component = self.hybrid[name]
            whole = (position for position in alloc.slots if position < len(keys))
            new_positions += [at for at in whole if keys[at] not in component.pages]
            used += component.commit(alloc, keys, checkpoints)
        for node in allocation.last_node.path_from(min(new_positions)) if new_positions else ():
            self.on_gain(node)
        return used

    def _commit_full_attn(self, allocation: KVAllocation, keys: Sequence[PageKey]) -> None:
        last_node, full_attn = allocation.last_node, self.full_attn
        table = allocation.tables[full_attn.name]
        if len(keys) <= last_node.end_page:
            return
        if last_node.open and not last_node.children:
            self._changes.update(dict.fromkeys(keys[last_node.end_page :], DEVICE))
            if last_node.tenant is not allocation.tenant:
                self._own([last_node], allocation.tenant)
            last_node.keys += keys[last_node.end_page :]
            full_attn.extend(last_node, table)
            return
        path = self.structure.insert(last_node, keys)
        self._own(path, allocation.tenant)
        last = path[-1]
        last.open = not (self.structure.cached_pages(last) or last.uses or last.queued_prefixes)
        for node in path:
            self._changes.update(dict.fromkeys(node.keys[self._device_pages(node) :], DEVICE))
            full_attn.adopt(node, table)
        full_attn.lock(last)
        full_attn.unlock(last_node)
        allocation.last_node = last
        for node in path:
            self.host.evictor.rerank(node)
            self.on_gain(node)

    def supersede(self, allocation: KVAllocation, keys: Sequence[PageKey]) -> None:
        """The sequence will next be resumed after `keys` or later, unless it is forked."""
        for component in self.hybrid.values():
            forks = (
                node.end_page for node in allocation.last_node.upwards() if len(node.children) > 1
            )
            component.supersede(keys, forks)

    def use(self, allocation: KVAllocation, now_s: float, outlook: ReuseOutlook) -> None:
        """Counts a use of its shared pages, which are worth what `outlook` says from now on."""
        self.set_time(now_s)
        self._own(allocation.last_node.upwards(), allocation.tenant)
        outlook.since_s, outlook.last_node = now_s, allocation.last_node
        for tier in (self.full_attn, self.host):
            tier.evictor.used(allocation.last_node, outlook)

    def revise(self, outlook: ReuseOutlook, forecast: ReuseForecast, now_s: float) -> None:
        """Pages that a later request has used keep that one's forecast."""
        self.set_time(now_s)
        outlook.forecast, outlook.since_s = forecast, now_s
        for node in outlook.last_node.upwards() if outlook.last_node else ():
            for tier in (self.full_attn, self.host):
                tier.evictor.rerank(node)

    def release(self, allocation: KVAllocation) -> None:
        """Frees the private pages. The shared ones stay cached."""
        self._allocations.remove(allocation)
        for name, alloc in allocation.hybrid_allocs.items():
            self.hybrid[name].release(alloc)
        if private := allocation.tables[self.full_attn.name][allocation.last_node.end_page :]:
            self.full_attn.free(allocation.tenant, private)
        self.full_attn.unlock(allocation.last_node)

    def evict_device(self, pages: int) -> None:
        """Evicts that many full-attention pages, and the hybrid pages under the same keys.

        `on_evict` may first copy them to host memory.
        """
        full_attn = self.full_attn
        target_pages = full_attn.allocator.free_pages + pages
        while (missing_pages := target_pages - full_attn.allocator.free_pages) > 0:
            node, most_pages = full_attn.evictor.next_to_evict(missing_pages)
            keep_pages = max(0, len(full_attn.pages(node)) - most_pages)
            self.on_evict(node, keep_pages)
            cached_pages = self.structure.cached_pages(node)
            keys = node.keys[keep_pages : len(full_attn.pages(node))]
            for component, page in self._hybrid_pages(keys):
                component.evict_device(page)
            full_attn.evict(node, keep_pages)
            self._changes.update(dict.fromkeys(keys, HOST))
            self._shrunk(node, cached_pages)

    # ---- Host memory

    def lock_host(self, last: TreeNode, start_page: int) -> HostLock:
        """`start_page` must be where `last` or one of its ancestors starts."""
        host_lock = HostLock(last, start_page)
        self._host_locks.add(host_lock)
        for node in host_lock.nodes():
            self.host.lock(node)
        return host_lock

    def lock_host_prefix(self, keys: Sequence[PageKey]) -> HostLock:
        return self.lock_host([self.root, *self.structure.walk(self.root, keys)][-1], 0)

    def lock_host_hybrid(self, host_lock: HostLock, keys: Sequence[PageKey]) -> None:
        """Adds what host memory has of the hybrid pages that it takes to resume after `keys`."""
        for component in self.hybrid.values():
            for page in component.pages_to_resume(keys):
                host_lock.add(page.host)

    def unlock_host(self, host_lock: HostLock) -> None:
        self._host_locks.remove(host_lock)
        for slot in host_lock.slots:
            slot.pool.unlock(slot)
        for node in reversed(host_lock.nodes()):
            self.host.unlock(node)
            self.structure.prune(node)

    def allocate_host(self, pages: int, claim: HostClaim) -> list[int]:
        """As many as the claim can get, charged to its tenant."""
        host = self.host
        pages = min(pages, host.obtainable_pages)
        host.shares.charge(claim.tenant, pages)
        self.evict_host(pages - host.allocator.free_pages, claim)
        if (refused_pages := pages - host.allocator.free_pages) > 0:
            host.shares.charge(claim.tenant, -refused_pages)
            pages -= refused_pages
        return host.allocator.allocate(pages)

    def insert_host(
        self, keys: Sequence[PageKey], pages: Sequence[int], tenant: CacheTenant
    ) -> None:
        """Takes a tenant's host pages that hold the last of `keys`. The rest need not be cached."""
        start_page = len(keys) - len(pages)
        before = [self.root, *self.structure.insert(self.root, keys[:start_page])][-1]
        path = self.structure.insert(before, keys)
        self._own(path, tenant)
        for node in path:
            own = pages[node.start_page - start_page : node.end_page - start_page]
            if self.host.pages(node):
                self.host.free(tenant, own)
            else:
                self._changes.update(dict.fromkeys(node.keys[self._device_pages(node) :], HOST))
                self.host.add(node, own)
            node.in_store_pages = len(node.keys)
        for node in (before, *path):
            self.on_gain(node)

    def insert_hybrid(
        self, name: str, keys: Sequence[PageKey], slots: Mapping[int, HybridSlot]
    ) -> None:
        """Shares host slots, by position, as far as the tree has full-attention pages."""
        component, full_attn_pages = self.hybrid[name], self.structure.full_attn_pages(keys)
        for position, slot in slots.items():
            if position < full_attn_pages:
                page = component.insert_host(component.stored_page(keys, position), slot)
                page.uses, page.in_store = max(page.uses, 1), True
                page.used_s = self._now_s
        for node in self.structure.walk(self.root, keys[:full_attn_pages]):
            if node.end_page > min(slots):
                self.on_gain(node)

    def evict_host(self, pages: int, claim: HostClaim | None = None) -> None:
        """Evicts that many full-attention pages, or as many of them as the claim may."""
        while pages > 0:
            node, most_pages = self.host.evictor.next_to_evict(pages, claim)
            if not most_pages:
                return
            cached_pages, host_pages = self.structure.cached_pages(node), len(self.host.pages(node))
            self.host.evict(node, max(0, host_pages - most_pages))
            pages -= min(host_pages, most_pages)
            node.open = False  # or each new page would have all the others copied again
            self._shrunk(node, cached_pages)

    # ---- Reading

    def match_pages(self, keys: Sequence[PageKey]) -> int:
        """The longest prefix that every component accepts, in either tier. It counts as no use."""
        return self.resumable_pages(keys, self.structure.full_attn_pages(keys), on_device=False)

    def resumable_pages(self, keys: Sequence[PageKey], most_pages: int, *, on_device: bool) -> int:
        """As `match_pages`, asking only the hybrid components."""
        requirements = [c.requirement(keys, on_device=on_device) for c in self.hybrid.values()]
        return resumable_pages(most_pages, requirements)

    def page_counts(self) -> PageCounts:
        return self.full_attn.page_counts()

    def host_page_counts(self) -> PageCounts:
        return self.host.page_counts()

    def evicted_pages(self) -> dict[str, int]:
        """So far, from each tier, over all components."""
        pages = {DEVICE: self.full_attn.evicted_pages, HOST: self.host.evicted_pages}
        for component in self.hybrid.values():
            pages[DEVICE] += component.device.evicted_pages
            pages[HOST] += component.host.evicted_pages
        return pages

    def cached_keys(self) -> dict[PageKey, str]:
        """The keys of full-attention pages, each with the nearest tier that has it."""
        tiers: dict[PageKey, str] = {}
        for node in self.structure.nodes():
            tiers |= dict.fromkeys(node.keys[: len(self.host.pages(node))], HOST)
            tiers |= dict.fromkeys(node.keys[: self._device_pages(node)], DEVICE)
        return tiers

    def take_changes(self) -> dict[PageKey, str | None]:
        """As `cached_keys`, of those that have moved since the last call. None means evicted."""
        changes, self._changes = self._changes, {}
        return changes

    def check(
        self,
        filling_pages: Mapping[int, CacheTenant] | None = None,
        filling_slots: Sequence[HybridSlot] = (),
    ) -> None:
        """Asserts every invariant. It reads the whole tree, so it is for tests and simulations."""
        self.structure.check()
        nodes = list(self.structure.nodes())
        assert {allocation.last_node for allocation in self._allocations} <= {self.root, *nodes}
        self.full_attn.check(nodes, self._allocations)
        locks = Counter(node for host_lock in self._host_locks for node in host_lock.nodes())
        self.host.check(nodes, locks, filling_pages or {})
        held = [*filling_slots, *(slot for lock in self._host_locks for slot in lock.slots)]
        for name, component in self.hybrid.items():
            allocs = (each.hybrid_allocs[name] for each in self._allocations)
            component.check(self.cached_keys(), allocs, held)

    def _own(self, nodes: Iterable[TreeNode], tenant: CacheTenant) -> None:
        """The tenant is using the nodes. Keys are salted, so few will have been another's."""
        for node in nodes:
            node.used_s = self._now_s
            if node.tenant is not tenant:
                self.full_attn.move(node, tenant)
                self.host.move(node, tenant)
                node.tenant = tenant

    def _device_pages(self, node: TreeNode) -> int:
        return len(self.full_attn.pages(node))

    def _hybrid_pages(
        self, keys: Sequence[PageKey]
    ) -> Iterator[tuple[HybridComponent, HybridPage]]:
        for component in self.hybrid.values():
            for key in keys:
                if page := component.pages.get(key):
                    yield component, page

    def _shrunk(self, node: TreeNode, cached_pages_before: int) -> None:
        cached_pages = self.structure.cached_pages(node)
        if lost := node.keys[cached_pages:cached_pages_before]:
            self._changes.update(dict.fromkeys(lost))
            for component, page in self._hybrid_pages(lost):
                component.evict_host(page)
            start_page = node.start_page + cached_pages
            self.on_loss(node, start_page, start_page + len(lost))
        self.structure.prune(node)
