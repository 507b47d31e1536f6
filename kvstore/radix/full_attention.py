"""Which full-attention pages the device and host memory hold, and which of them are locked.

A request needs all of these pages, since their layers attend to every earlier token. This is only
the bookkeeping: the bytes are in kvstore/memory/.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

from kvstore.memory.allocator import PageAllocator, PageCounts
from kvstore.memory.page_ids import FULL
from kvstore.radix.allocation import KVAllocation
from kvstore.radix.eviction import Evictor
from kvstore.radix.node import HOST, IDLE, TreeNode
from kvstore.radix.tenants import CacheTenant
from wire.forecast import EvictionRun
from wire.settings import EvictionPolicy

_PREVIEWED_LEAVES = 16
_QUEUED_WORTH = 100.0  # hits a second: far above any forecast, since its hit is certain


class FullAttentionTier(ABC):
    """It holds the first pages of some nodes. What a lock covers is each tier's own rule."""

    name: ClassVar[str]

    def __init__(self, total_pages: int, evictor: Evictor) -> None:
        self.allocator = PageAllocator(total_pages)
        self.evictor = evictor
        self.shares = evictor.shares
        self.evictable_pages = 0
        self.evicted_pages = 0
        self._pages: dict[TreeNode, list[int]] = {}
        self._locks: Counter[TreeNode] = Counter()

    @property
    def obtainable_pages(self) -> int:
        return self.allocator.free_pages + self.evictable_pages

    def page_counts(self) -> PageCounts:
        return self.allocator.counts(self.evictable_pages)

    def pages(self, node: TreeNode) -> Sequence[int]:
        return self._pages.get(node, ())

    def next_evictions(self, page_size: int) -> list[EvictionRun]:
        """What making room would take, in order: the free pages, and then some cached ones."""
        shares = self.shares
        free_pages = shares.total_pages - (self.allocator.total_pages - self.allocator.free_pages)
        runs = [EvictionRun(max(free_pages, 0) * page_size)]
        for nodes, outlook in self.evictor.preview(_PREVIEWED_LEAVES):
            tokens = sum(len(self._pages[node]) for node in nodes) * page_size
            if nodes[0].urgency > IDLE:
                runs.append(EvictionRun(tokens, _QUEUED_WORTH))
            else:
                worth = outlook.worth(nodes[0], shares.now_s).hits_per_s
                runs.append(EvictionRun(tokens, worth, shares.now_s - outlook.since_s))
        return runs

    def free(self, tenant: CacheTenant, pages: Sequence[int]) -> None:
        self.allocator.free(pages)
        self.shares.charge(tenant, -len(pages))

    def move(self, node: TreeNode, tenant: CacheTenant) -> None:
        """Charges the node's pages to the tenant that is about to own it."""
        self.shares.charge(tenant, len(self.pages(node)))
        self.shares.charge(node.tenant, -len(self.pages(node)))
        self.evictor.moved(node)

    def evict(self, node: TreeNode, keep_pages: int) -> None:
        """Frees all but the first `keep_pages` of an unlocked node."""
        pages = self._pages[node]
        self.free(node.tenant, pages[keep_pages:])
        self.evictable_pages -= len(pages) - keep_pages
        self.evicted_pages += len(pages) - keep_pages
        del pages[keep_pages:]
        if not pages:
            del self._pages[node]
            self.evictor.discard(node)

    @abstractmethod
    def split(self, upper: TreeNode, lower: TreeNode) -> None:
        """Divides the pages and locks of `lower`, whose first keys have just become `upper`."""

    def _check_shares(self, unshared_pages: Counter[CacheTenant]) -> None:
        for node, pages in self._pages.items():
            unshared_pages[node.tenant] += len(pages)
        self.shares.check(unshared_pages)


class HostTier(FullAttentionTier):
    """Unlike the device, it may hold a page without those before it.

    Otherwise a decode worker could write out a new page only beside a copy of the whole prompt.
    """

    name = HOST

    def __init__(
        self,
        total_pages: int,
        kept_pages: int,
        policy: EvictionPolicy,
        device_pages: Callable[[TreeNode], int],
    ) -> None:
        super().__init__(total_pages, Evictor(kept_pages, policy, self._urgency))
        self._device_pages = device_pages

    def add(self, node: TreeNode, pages: Sequence[int]) -> None:
        """Takes the pages that follow those that the node has, and are charged to its tenant."""
        self._pages.setdefault(node, []).extend(pages)
        self.evictor.entered(node)
        if node not in self._locks:
            self.evictable_pages += len(pages)
            self.evictor.add(node)

    def is_locked(self, node: TreeNode) -> bool:
        return node in self._locks

    def lock(self, node: TreeNode) -> None:
        self._locks[node] += 1
        if self._locks[node] == 1:
            self.evictable_pages -= len(self.pages(node))
            self.evictor.discard(node)

    def unlock(self, node: TreeNode) -> None:
        self._locks[node] -= 1
        if not self._locks[node]:
            del self._locks[node]
            if pages := self.pages(node):
                self.evictable_pages += len(pages)
                self.evictor.add(node)

    def split(self, upper: TreeNode, lower: TreeNode) -> None:
        if lower in self._locks:
            self._locks[upper] = self._locks[lower]
        if pages := self._pages.get(lower):
            self._pages[upper] = pages[: len(upper.keys)]
            del pages[: len(upper.keys)]
            if not pages:
                del self._pages[lower]
                self.evictor.discard(lower)

    def check(
        self,
        nodes: Sequence[TreeNode],
        locks: Counter[TreeNode],
        unowned: Mapping[int, CacheTenant],
    ) -> None:
        """`unowned` pages are allocated, and not yet any node's."""
        assert self._pages.keys() | self._locks.keys() <= set(nodes)
        assert all(0 < len(pages) <= len(node.keys) for node, pages in self._pages.items())
        assert dict(self._locks) == dict(locks)
        self.allocator.check(
            [*unowned, *(page for pages in self._pages.values() for page in pages)]
        )
        unlocked = self._pages.keys() - locks.keys()
        self.evictor.check(set(nodes), unlocked)
        assert self.evictable_pages == sum(len(self._pages[node]) for node in unlocked)
        self._check_shares(Counter(unowned.values()))

    def _urgency(self, node: TreeNode) -> float:
        # A second copy must not keep out another page's only one. It is made again when needed.
        return IDLE if self._device_pages(node) == len(node.keys) else node.urgency


class FullAttentionComponent(FullAttentionTier):
    """The device's full-attention pages. One is kept only with all those before it.

    Every model has them, if need be with no bytes, since they decide which nodes the tree has.
    A `table` lists one request's pages. Those that the tree does not hold are private.
    """

    name = FULL

    def __init__(self, total_pages: int, policy: EvictionPolicy = "lru") -> None:
        super().__init__(total_pages, Evictor(total_pages, policy))

    def table(self, path: Sequence[TreeNode]) -> list[int]:
        return [page for node in path for page in self._pages[node]]

    def adopt(self, node: TreeNode, table: list[int]) -> None:
        """Takes the node's pages from `table`, or, if it has them, puts its own in their place."""
        run = slice(node.start_page, node.end_page)
        if node in self._pages:
            self.free(node.tenant, table[run])
            table[run] = self._pages[node]
        else:
            self._pages[node] = table[run]
            self.evictor.entered(node)
            self._make_evictable(node)

    def extend(self, node: TreeNode, table: list[int]) -> None:
        """Takes from `table` the pages that a locked leaf has gained."""
        pages = self._pages[node]
        pages += table[node.start_page + len(pages) : node.end_page]

    def lock(self, node: TreeNode) -> None:
        """Keeps the node and those above it from eviction. Locks survive splits.

        A node counts the allocations that end at it, plus its locked children. So moving a lock
        down a long path costs only the new part.
        """
        while node.parent is not None:
            self._locks[node] += 1
            if self._locks[node] > 1:
                return
            self.evictor.discard(node)
            self.evictable_pages -= len(node.keys)
            node = node.parent

    def unlock(self, node: TreeNode) -> None:
        while node.parent is not None:
            self._locks[node] -= 1
            if self._locks[node]:
                return
            del self._locks[node]
            self._make_evictable(node)
            node = node.parent

    def split(self, upper: TreeNode, lower: TreeNode) -> None:
        pages = self._pages.get(lower)
        if pages is None:
            return
        self._pages[upper], self._pages[lower] = pages[: len(upper.keys)], pages[len(upper.keys) :]
        if lower in self._locks:
            self._locks[upper] = 1
        elif not self._pages[lower]:
            del self._pages[lower]
            self.evictor.discard(lower)

    def check(self, nodes: Sequence[TreeNode], allocations: Iterable[KVAllocation]) -> None:
        assert self._pages.keys() <= set(nodes)
        unlocked = self._pages.keys() - self._locks.keys()
        self.evictor.check(set(nodes), unlocked)
        nodes = list(self._pages)
        for node in nodes:
            assert 0 < len(self._pages[node]) <= len(node.keys)
            assert node.parent is not None
            assert len(self.pages(node.parent)) == len(node.parent.keys)
        owned_pages = self.table(nodes)
        locks: Counter[TreeNode] = Counter()
        private_pages: Counter[CacheTenant] = Counter()
        for allocation in allocations:
            last_node, table = allocation.last_node, allocation.tables[self.name]
            if last_node.parent is not None:
                locks[last_node] += 1
            owned_pages += table[last_node.end_page :]
            private_pages[allocation.tenant] += len(table) - last_node.end_page
            while last_node.parent is not None:
                assert table[last_node.start_page : last_node.end_page] == self._pages[last_node]
                last_node = last_node.parent
        self.allocator.check(owned_pages)
        self._check_shares(private_pages)

        for node in sorted(nodes, key=lambda node: -node.start_page):
            if node in locks and node.parent in self._pages:
                locks[node.parent] += 1
        assert dict(self._locks) == dict(locks)
        assert self.evictable_pages == sum(len(self._pages[node]) for node in unlocked)

    def _make_evictable(self, node: TreeNode) -> None:
        self.evictor.add(node)
        self.evictable_pages += len(node.keys)
