"""Orders copies from the device to host memory."""

from collections.abc import Sequence

from kvstore.radix.hybrid_pool import HybridPage, HybridSlot
from kvstore.radix.node import TreeNode
from kvstore.radix.shares import HostClaim
from kvstore.radix.tree import RadixTree
from kvstore.tiering.ops import Backup


class Backups:
    """A copy is in the tree from the moment that it is ordered, since later ops wait for it.

    It locks nothing on the device. If its source is evicted first, the next step waits instead.
    """

    def __init__(self, tree: RadixTree) -> None:
        self._tree = tree
        self._next = Backup([], [])
        self._sources: dict[int, Backup] = {}  # by a device page's id, its last unfinished copy
        self._fenced = False
        for component in tree.hybrid.values():
            component.device.on_free = self._freeing

    def lacking_pages(self, node: TreeNode) -> int:
        return max(0, len(self._tree.full_attn.pages(node)) - len(self._tree.host.pages(node)))

    def back_up(self, node: TreeNode, most_urgency: float, *, takes_shares: bool = False) -> None:
        """Copies as much of what the host lacks of a node as there is room for.

        The other arguments say what it may evict, as in `HostClaim`.
        """
        tree, host = self._tree, self._tree.host
        sources = self._tree.full_attn.pages(node)[len(host.pages(node)) :]
        if not sources:
            return
        host_lock = tree.lock_host(node, node.start_page)  # or its first pages could be evicted
        claim = HostClaim(node.tenant, most_urgency, takes_shares)
        if targets := tree.allocate_host(len(sources), claim):
            host.add(node, targets)
            self._order(sources[: len(targets)], targets)
        tree.unlock_host(host_lock)

    def back_up_hybrid(
        self, page: HybridPage, most_urgency: float, *, takes_shares: bool = False
    ) -> None:
        if page.host or page.device is None:
            return
        component = self._tree.hybrid[page.name.component]
        if slot := component.allocate_host(
            HostClaim(page.device.tenant, most_urgency, takes_shares)
        ):
            component.insert_host(page.name, slot)
            component.host.unlock(slot)
            self._order([page.device.id], [slot.id])

    def evicting(self, node: TreeNode, keep_pages: int) -> None:
        if not self._sources.keys().isdisjoint(self._tree.full_attn.pages(node)[keep_pages:]):
            self._fenced = True

    def take_fence(self) -> bool:
        """Whether the next step may overwrite pages that are still to be copied."""
        fenced, self._fenced = self._fenced, False
        return fenced and bool(self._sources)

    def take(self) -> list[Backup]:
        if not self._next.device_pages:
            return []
        backup, self._next = self._next, Backup([], [])
        return [backup]

    def ended(self, backup: Backup) -> None:
        for page in backup.device_pages:
            if self._sources.get(page) is backup:
                del self._sources[page]

    def _order(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._next.device_pages += sources
        self._next.host_pages += targets
        self._sources.update(dict.fromkeys(sources, self._next))

    def _freeing(self, slot: HybridSlot) -> None:
        self._fenced |= slot.id in self._sources
