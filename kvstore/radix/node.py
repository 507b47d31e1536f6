"""The radix tree's nodes, and the marks that queued requests leave on them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvstore.radix.tenants import CacheTenant
from wire.keys import PageKey

DEVICE = "device"
HOST = "host"
IDLE = -math.inf  # the urgency of pages that are kept for no queued request


@dataclass(eq=False, slots=True)
class QueuedPrefix:
    """A queued request's prefix. It is in the `queued_prefixes` of `last` and its ancestors."""

    keys: Sequence[PageKey]
    last: "TreeNode"
    urgency: float = IDLE  # the higher, the later its pages are evicted. It only rises
    match_pages: int | None = None  # None from each change of its pages until it is next asked
    held_pages: int = 0  # the longest match that an eviction may have cut short


@dataclass(eq=False, slots=True)
class TreeNode:
    """A run of pages. Each tier keeps its own data about it, and holds a prefix of the run."""

    parent: "TreeNode | None"
    keys: list[PageKey]
    start_page: int  # where keys[0] stands in a sequence
    tenant: CacheTenant  # its latest user, who is charged for its pages
    used_s: float = -math.inf
    children: dict[PageKey, "TreeNode"] = field(default_factory=dict)  # by their first key
    # The request that made it may add pages to it, so that an answer is one node and not a chain.
    open: bool = False
    uses: int = 0  # by requests, the one that made it included
    in_store_pages: int = 0  # given to the store, or known to be there
    queued_prefixes: dict[QueuedPrefix, None] = field(default_factory=dict)

    @property
    def end_page(self) -> int:
        return self.start_page + len(self.keys)

    @property
    def urgency(self) -> float:
        queued = self.queued_prefixes
        return max(queued_prefix.urgency for queued_prefix in queued) if queued else IDLE

    def child_along(self, keys: Sequence[PageKey]) -> "TreeNode | None":
        end_page = self.end_page
        return self.children.get(keys[end_page]) if end_page < len(keys) else None

    def key_before(self, index: int) -> PageKey:
        """Empty before a sequence's first page."""
        if index:
            return self.keys[index - 1]
        return self.parent.keys[-1] if self.parent and self.start_page else b""

    def upwards(self, start_page: int = 0) -> Iterator["TreeNode"]:
        """This node and its ancestors, as far as the one that holds `start_page`."""
        node = self
        while node.parent is not None:
            yield node
            if node.start_page <= start_page:
                return
            node = node.parent

    def path_from(self, start_page: int) -> list["TreeNode"]:
        """As `upwards`, from the top down."""
        return list(self.upwards(start_page))[::-1]
