"""What a request or an op has locked in the tree."""

from dataclasses import dataclass, field

from kvstore.radix.checkpoints import Checkpoints
from kvstore.radix.hybrid import HybridAllocation
from kvstore.radix.hybrid_pool import HybridSlot
from kvstore.radix.node import TreeNode
from kvstore.radix.tenants import CacheTenant


@dataclass(eq=False, slots=True)
class KVAllocation:
    """One request's pages on the device.

    Its full-attention pages are a locked path of the tree down to `last_node`, then private ones.
    """

    tenant: CacheTenant
    last_node: TreeNode
    hit_pages: int  # where it resumes, once what only host memory had has been loaded
    checkpoints: Checkpoints
    hybrid_allocs: dict[str, HybridAllocation]  # by component
    tables: dict[str, list[int]]  # by component

    @property
    def shared_pages(self) -> int:
        return self.last_node.end_page


@dataclass(eq=False, frozen=True, slots=True)
class HostLock:
    """Keeps from eviction the host pages of a run of nodes, and some of hybrid components."""

    last: TreeNode
    start_page: int
    slots: list[HybridSlot] = field(default_factory=list)

    def nodes(self) -> list[TreeNode]:
        return self.last.path_from(self.start_page)

    def add(self, slot: HybridSlot | None) -> None:
        if slot is not None:
            self.slots.append(slot.pool.lock(slot))
