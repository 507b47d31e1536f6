"""Decides when pages are copied to host memory and written to the store."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvstore.radix.allocation import HostLock, KVAllocation
from kvstore.radix.hybrid_pool import HybridPage
from kvstore.radix.node import IDLE, TreeNode
from kvstore.radix.tree import RadixTree
from kvstore.request_state import RequestCacheState
from kvstore.tiering.backups import Backups
from kvstore.tiering.ops import Lookup, OpStatus
from kvstore.tiering.store_verifier import StoreVerifier
from kvstore.tiering.store_writer import StoreWriter
from wire.keys import PageKey
from wire.settings import WritePolicy

# How many requests must use a page before it is written out. Write-back waits for its eviction.
_USES_TO_WRITE = {"write-through": 1, "write-through-selective": 2, "write-back": math.inf}


class WriteController:
    """Of a hybrid component, only the pages of checkpoints count as used, and so are written."""

    def __init__(
        self, tree: RadixTree, kept_host_pages: int, has_store: bool, policy: WritePolicy
    ) -> None:
        self.backups = Backups(tree)
        self.store_writer = StoreWriter(tree, self.backups)
        self.store_verifier = StoreVerifier()
        self._tree = tree
        self._kept_host_pages = kept_host_pages
        self._has_store = has_store
        self._uses_to_write = _USES_TO_WRITE[policy]
        self._suspended = False
        tree.on_evict = self._evicting
        for component in tree.hybrid.values():
            component.on_evict = self._evicting_hybrid

    def committed(
        self,
        cache_state: RequestCacheState,
        allocation: KVAllocation,
        hybrid: Sequence[HybridPage],
        *,
        in_store: bool,
    ) -> None:
        """The request has used its newly shared full-attention pages, and `hybrid`."""
        nodes = []
        if allocation.shared_pages > cache_state.used_pages:
            nodes = allocation.last_node.path_from(cache_state.used_pages)
        for node in nodes:
            node.uses += node.start_page >= cache_state.used_pages
        if self._has_store and not (in_store or cache_state.used_pages):
            self._verify(nodes, hybrid)
        for node in nodes:
            if in_store:
                node.in_store_pages = len(node.keys)
            if node.uses >= self._uses_to_write:
                if self._kept_host_pages:
                    self.backups.back_up(node, most_urgency=IDLE)
                if self._store_lacks(node):
                    cache_state.write_ticket = self.store_writer.queue(node)
        for page in hybrid:
            page.in_store |= in_store
            if page.uses >= self._uses_to_write:
                if self._kept_host_pages:
                    self.backups.back_up_hybrid(page, most_urgency=IDLE)
                if self._has_store and not page.in_store:
                    cache_state.write_ticket = self.store_writer.queue_hybrid(page)
        cache_state.used_pages = max(cache_state.used_pages, allocation.shared_pages)

    def offload(self, allocation: KVAllocation, keys: Sequence[PageKey]) -> HostLock | None:
        """Keeps in host memory, as far as it fits, what it takes to resume after `keys`."""
        usable_pages = self._kept_host_pages - self._tree.host_page_counts().held
        nodes = [node for node in allocation.last_node.upwards() if node.start_page < usable_pages]
        if not nodes:
            return None
        host_lock = self._tree.lock_host(nodes[0], 0)
        for node in reversed(nodes):
            self.backups.back_up(node, most_urgency=math.inf)
        for component in self._tree.hybrid.values():
            pages = component.pages_to_resume(keys)
            if component.host.page_counts().held + len(pages) <= component.sizes.kept_host_pages:
                for page in pages:
                    self.backups.back_up_hybrid(page, most_urgency=math.inf)
                    host_lock.add(page.host)
        return host_lock

    def verified(self, lookup: Lookup, status: OpStatus, now_s: float) -> None:
        nodes, hybrid = self.store_verifier.report(lookup, status, now_s)
        # What the policy does not write yet is written at a later use, or at its eviction.
        for node in nodes:
            node.in_store_pages = 0
            if node.uses >= self._uses_to_write or not self._tree.full_attn.pages(node):
                self.store_writer.queue(node)
        for page in hybrid:
            page.in_store = False
            if page.uses >= self._uses_to_write or not page.device:
                self.store_writer.queue_hybrid(page)

    def write_all(self) -> None:
        for (
            node
        ) in self._tree.structure.nodes():  # parents first, as a child is useless without them
            if node.in_store_pages < self._tree.structure.cached_pages(node):
                self.store_writer.queue(node)
        for component in self._tree.hybrid.values():
            for page in component.pages.values():
                if page.uses and not page.in_store:
                    self.store_writer.queue_hybrid(page)

    def store_cleared(self) -> None:
        for node in self._tree.structure.nodes():
            node.in_store_pages = 0
        for component in self._tree.hybrid.values():
            for page in component.pages.values():
                page.in_store = False

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """What is evicted meanwhile is not written out."""
        self._suspended = True
        yield
        self._suspended = False

    def _verify(self, nodes: Sequence[TreeNode], hybrid: Sequence[HybridPage]) -> None:
        # What is locked in host memory may be on its way to the store.
        nodes = [n for n in nodes if n.in_store_pages and not self._tree.host.is_locked(n)]
        hybrid = [p for p in hybrid if p.in_store and not (p.host and p.host.locks)]
        self.store_verifier.verify(nodes, hybrid)

    def _store_lacks(self, node: TreeNode) -> bool:
        return self._has_store and node.in_store_pages < len(self._tree.full_attn.pages(node))

    def _evicting(self, node: TreeNode, keep_pages: int) -> None:
        """Backs up under any policy: a host tier smaller than the device drops copies first."""
        written = self._uses_to_write == math.inf or node.uses >= self._uses_to_write
        if not self._suspended and (written or node.urgency > IDLE):
            due = self._store_lacks(node) and not self.store_writer.inflight.stalled_ops
            if due or self._kept_host_pages:
                # What is due has no other copy, while what it evicts is in the store.
                self.backups.back_up(node, math.inf if due else node.urgency, takes_shares=due)
            if due:
                self.store_writer.queue(node)
        self.backups.evicting(node, keep_pages)

    def _evicting_hybrid(self, page: HybridPage) -> None:
        least_uses = 1 if self._uses_to_write == math.inf else self._uses_to_write
        if not self._suspended and (page.uses >= least_uses or page.urgency > IDLE):
            due = self._has_store and not (page.in_store or self.store_writer.inflight.stalled_ops)
            if due or self._kept_host_pages:
                self.backups.back_up_hybrid(
                    page, math.inf if due else page.urgency, takes_shares=due
                )
            if due:
                self.store_writer.queue_hybrid(page)
