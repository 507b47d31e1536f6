"""The order in which a tier evicts its full-attention pages.

`RadixTree.evict_device` and `RadixTree.evict_host` do the evicting. Pages of sliding-window and
recurrent state have their own order, in hybrid_pool.py. shares.py chooses between tenants.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from operator import attrgetter
from typing import TypeVar

from kvstore.radix.node import TreeNode
from kvstore.radix.reuse import PageWorth, ReuseOutlook
from kvstore.radix.shares import HostClaim, PoolShares
from kvstore.radix.tenants import CacheTenant
from wire.settings import EvictionPolicy

_NO_OUTLOOK = ReuseOutlook()
_NO_WORTH = PageWorth()


@dataclass(slots=True)
class _NodeUsage:
    """How a node has been used, in one tier. It lasts as long as the tree has the node."""

    entered_tick: int = 0
    used_tick: int = 0
    uses: int = 0
    outlook: ReuseOutlook = _NO_OUTLOOK  # of its last user
    worth: PageWorth = _NO_WORTH  # as of its heap entry


_PolicyKey = tuple[float, int]
_Rank = tuple[float, _PolicyKey]
_KeyT = TypeVar("_KeyT", float, _Rank)

# The node with the least key is evicted first.
_POLICY_KEYS: dict[EvictionPolicy, Callable[[_NodeUsage], _PolicyKey]] = {
    "lru": lambda usage: (0, usage.used_tick),
    "lfu": lambda usage: (usage.uses, usage.used_tick),
    "fifo": lambda usage: (0, usage.entered_tick),
    "reuse": lambda usage: (usage.worth.weighted, usage.used_tick),
}


class Evictor:
    """Orders each tenant's nodes: idle ones by the policy, then queued prefixes by urgency.

    A node goes only after its evictable children. Ranks are read only in `next_to_evict`, so
    raising one costs nothing; whoever lowers one calls `rerank`.
    """

    def __init__(
        self,
        total_pages: int,
        policy: EvictionPolicy,
        urgency: Callable[[TreeNode], float] = attrgetter("urgency"),
    ) -> None:
        self._urgency = urgency
        self._policy_key = _POLICY_KEYS[policy]
        self._usages: defaultdict[TreeNode, _NodeUsage] = defaultdict(_NodeUsage)
        self._ticks = count(1)
        self._by_worth = policy == "reuse"
        self._expiries: list[tuple[float, int, TreeNode]] = []  # a heap, of entries' worths
        self._entries: dict[TreeNode, int] = {}  # each evictable node's valid heap entry, or 0
        self._evictable_children: Counter[TreeNode | None] = Counter()
        self._heaps: defaultdict[CacheTenant, list[tuple[_Rank, int, TreeNode]]] = defaultdict(list)
        # Heaps of the entries that a hint has raised, by their worth without it.
        self._hinted: dict[CacheTenant, list[tuple[float, int, TreeNode]]] = {}
        self._changed: dict[TreeNode, None] = {}
        self.shares = PoolShares(total_pages, self._first, self._unweighted_rank, self._drop_heaps)

    # ---- How nodes are used

    def entered(self, node: TreeNode) -> None:
        """The tier has got pages of the node."""
        usage = self._usages[node]
        if not usage.uses:
            usage.outlook = ReuseOutlook(since_s=self.shares.now_s)
        usage.entered_tick = usage.used_tick = next(self._ticks)

    def used(self, node: TreeNode, outlook: ReuseOutlook) -> None:
        """A request has used the node and its ancestors, whether or not this tier has them."""
        for each in node.upwards():
            usage = self._usages[each]
            usage.uses += 1
            usage.used_tick, usage.outlook = next(self._ticks), outlook
            self.rerank(each)

    def rerank(self, node: TreeNode) -> None:
        if node in self._entries:
            self._changed[node] = None

    # ---- Which nodes are evictable

    def add(self, node: TreeNode) -> None:
        if node not in self._entries:
            self._entries[node] = 0
            self._evictable_children[node.parent] += 1
            self._changed[node] = None

    def discard(self, node: TreeNode) -> None:
        if self._entries.pop(node, None) is None:
            return
        self._changed.pop(node, None)
        self._evictable_children[node.parent] -= 1
        if not self._evictable_children[node.parent]:
            del self._evictable_children[node.parent]
            if node.parent is not None:
                self.rerank(node.parent)

    def moved(self, node: TreeNode) -> None:
        """The node has another tenant."""
        if node in self._entries:
            self._entries[node] = 0
            self._changed[node] = None

    def split(self, upper: TreeNode, lower: TreeNode) -> None:
        self._usages[upper] = replace(self._usages[lower])
        if lower in self._entries:
            self._entries[upper] = 0
            self._evictable_children[upper] = 1

    def forget(self, node: TreeNode) -> None:
        """The tree has dropped the node."""
        self._usages.pop(node, None)

    def next_to_evict(self, pages: int, claim: HostClaim | None = None) -> tuple[TreeNode, int]:
        """As `PoolShares.next_to_evict`."""
        self._push_changed()
        return self.shares.next_to_evict(pages, claim)

    def preview(self, most_leaves: int) -> Iterator[tuple[list[TreeNode], ReuseOutlook]]:
        """The next leaves to go, of the tenant that is next to lose one. Nothing is evicted.

        Each comes first in a list of the nodes that would follow it, with their forecast.
        """
        if not self._entries:
            return
        tenant = self.next_to_evict(1)[0].tenant
        entries: list[tuple[_Rank, int, TreeNode]] = []
        while len(entries) < most_leaves and self._first(tenant):
            entries.append(heapq.heappop(self._heaps[tenant]))
        for entry in entries:
            heapq.heappush(self._heaps[tenant], entry)
        for _, _, leaf in entries:
            nodes, node = [leaf], leaf.parent
            while node in self._entries and self._evictable_children[node] == 1:
                nodes.append(node)
                node = node.parent
            yield nodes, self._usages[leaf].outlook

    def check(self, nodes: set[TreeNode], evictable: set[TreeNode]) -> None:
        assert self._usages.keys() <= nodes
        assert self._entries.keys() == evictable
        assert dict(self._evictable_children) == dict(Counter(node.parent for node in evictable))
        assert self._hinted.keys() <= self._heaps.keys() <= self.shares.pages.keys()
        ranks = {
            (tenant, node): rank
            for tenant, heap in self._heaps.items()
            for rank, entry, node in heap
            if self._entries.get(node) == entry
        }
        for node in evictable - self._evictable_children.keys() - self._changed.keys():
            assert ranks[node.tenant, node] <= self._rank(node)

    def _push_changed(self) -> None:
        while self._expiries and self._expiries[0][0] <= self.shares.now_s:
            _, entry, node = heapq.heappop(self._expiries)
            if self._entries.get(node) == entry:
                self._changed[node] = None
        for node in self._changed:
            if node not in self._evictable_children:
                self._push(node)
                self.shares.rerank(node.tenant)
        self._changed.clear()

    def _rank(self, node: TreeNode) -> _Rank:
        return self._urgency(node), self._policy_key(self._usages[node])

    def _unweighted_rank(self, node: TreeNode) -> _Rank:
        """Of a tenant's first node, between tenants, where a client's hint must win no room.

        So it counts for no more than any node that would have gone before it, but for a hint.
        """
        if not self._by_worth:
            return self._rank(node)
        usage, urgency = self._usages[node], self._urgency(node)
        worth, hinted = usage.worth.hits_per_s, self._hinted.get(node.tenant)
        while hinted:
            least_worth, entry, other = hinted[0]
            if self._is_valid(entry, other) and self._urgency(other) <= urgency:
                return urgency, (min(worth, least_worth), usage.used_tick)
            heapq.heappop(hinted)
        return urgency, (worth, usage.used_tick)

    def _is_valid(self, entry: int, node: TreeNode) -> bool:
        return self._entries.get(node) == entry and node not in self._evictable_children

    def _drop_heaps(self, tenant: CacheTenant) -> None:
        self._heaps.pop(tenant, None)
        self._hinted.pop(tenant, None)

    def _compact(self, heap: list[tuple[_KeyT, int, TreeNode]], most_valid: int) -> None:
        if len(heap) > 2 * most_valid:
            heap[:] = [item for item in heap if self._entries.get(item[2]) == item[1]]
            heapq.heapify(heap)

    def _first(self, tenant: CacheTenant) -> TreeNode | None:
        heap = self._heaps[tenant]
        while heap:
            rank, entry, node = heap[0]
            valid = self._is_valid(entry, node)
            if valid and rank == self._rank(node):
                return node
            heapq.heappop(heap)
            if valid:
                self._push(node)
        return None

    def _push(self, node: TreeNode) -> None:
        heap = self._heaps[node.tenant]
        most_valid = min(len(self._entries), self.shares.pages[node.tenant])
        self._compact(heap, most_valid)
        self._entries[node] = entry = next(self._ticks)
        if self._by_worth:
            usage, expiries = self._usages[node], self._expiries
            usage.worth = usage.outlook.worth(node, self.shares.now_s)
            self._compact(expiries, len(self._entries))
            heapq.heappush(expiries, (usage.worth.until_s, entry, node))
            if usage.worth.weighted > usage.worth.hits_per_s:
                self._compact(hinted := self._hinted.setdefault(node.tenant, []), most_valid)
                heapq.heappush(hinted, (usage.worth.hits_per_s, entry, node))
        heapq.heappush(heap, (self._rank(node), entry, node))
