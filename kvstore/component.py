"""The radix tree's nodes, and what the tree asks of each kind of cached data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvstore.pool import PagePool
from wire.keys import PageKey


@dataclass(eq=False, slots=True)
class Node:
    """A run of pages. Each tier keeps its own data about it, and holds a prefix of the run."""

    parent: "Node | None"
    keys: list[PageKey]
    start_page: int  # where keys[0] stands in a sequence
    children: dict[PageKey, "Node"] = field(default_factory=dict)  # by their first key
    # The request that made it may add pages to it, so that an answer is one node and not a chain.
    open: bool = False
    uses: int = 0  # by requests, the one that made it included
    published_pages: int = 0  # given to the store, or known to be there

    @property
    def end_page(self) -> int:
        return self.start_page + len(self.keys)

    def key_before(self, index: int) -> PageKey:
        """Empty before a sequence's first page."""
        if index:
            return self.keys[index - 1]
        return self.parent.keys[-1] if self.parent and self.start_page else b""

    def upwards(self, start_page: int = 0) -> Iterator["Node"]:
        """This node and its ancestors, as far as the one that holds `start_page`."""
        node = self
        while node.parent is not None:
            yield node
            if node.start_page <= start_page:
                return
            node = node.parent

    def path_from(self, start_page: int) -> list["Node"]:
        """As `upwards`, head first."""
        return list(self.upwards(start_page))[::-1]


class Component(Protocol):
    """One kind of cached data on the device, with its own pool, locks and order of eviction.

    A `table` lists one request's pages in that pool. Those that the tree does not hold are private
    to the request. Paths start below the root, which holds nothing.
    """

    name: str
    pool: PagePool

    @property
    def evictable_pages(self) -> int: ...

    def pages(self, node: Node) -> Sequence[int]:
        """Where it keeps the node's first pages."""

    def accepts(self, path: Sequence[Node]) -> Iterable[bool]:
        """For each node, whether a request could resume from its end."""

    def table(self, path: Sequence[Node]) -> list[int]:
        """The table of a request that resumes from the end of `path`."""

    def shortfall(self, table: list[int], total_pages: int) -> int:
        """How many more pages `table` needs for a sequence of `total_pages`."""

    def adopt(self, node: Node, table: list[int]) -> None:
        """Takes the node's pages from `table`, or, if it has them, puts its own in their place."""

    def extend(self, node: Node, table: list[int]) -> None:
        """Takes from `table` the pages that a locked leaf has gained."""

    def free_private(self, table: list[int], node: Node) -> None:
        """Frees the private pages of a request that is anchored at `node`."""

    def lock(self, node: Node) -> None:
        """Keeps from eviction what a request anchored at `node` reads. Locks survive splits."""

    def unlock(self, node: Node) -> None: ...

    def split(self, head: Node, tail: Node) -> None:
        """`head` is new, and took the first pages of `tail`."""

    def victim(self) -> Node:
        """The unlocked node to evict from next. Asked only while pages are evictable."""

    def trim(self, node: Node, keep_pages: int) -> None:
        """Frees all but the first pages of a victim."""

    def check(self, nodes: Sequence[Node], claims: Sequence[tuple[Node, list[int]]]) -> None:
        """Asserts its invariants, given every node and every request's anchor and table."""
