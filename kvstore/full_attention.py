"""The tree component of layers that attend to every earlier token."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from kvstore.component import Node
from kvstore.pool import PagePool

FULL = "full"


class FullAttention:
    """A request needs its whole path, so a page is kept only with all those before it."""

    name = FULL

    def __init__(self, total_pages: int) -> None:
        self.pool = PagePool(total_pages)
        self.evictable_pages = 0
        self._pages: dict[Node, list[int]] = {}
        # Requests anchored at the node, plus its locked children. So moving a lock down a long
        # path costs only the new part.
        self._locks: Counter[Node] = Counter()
        # Least recently used first. A node is unlocked after its children, so the first is a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()

    def pages(self, node: Node) -> Sequence[int]:
        return self._pages.get(node, ())

    def accepts(self, path: Sequence[Node]) -> Iterable[bool]:
        return (node in self._pages for node in path)

    def table(self, path: Sequence[Node]) -> list[int]:
        return [page for node in path for page in self._pages[node]]

    def shortfall(self, table: list[int], total_pages: int) -> int:
        return max(0, total_pages - len(table))

    def adopt(self, node: Node, table: list[int]) -> None:
        run = slice(node.start_page, node.end_page)
        if node in self._pages:
            self.pool.free(table[run])
            table[run] = self._pages[node]
        else:
            self._pages[node] = table[run]
            self._make_evictable(node)

    def extend(self, node: Node, table: list[int]) -> None:
        pages = self._pages[node]
        pages += table[node.start_page + len(pages) : node.end_page]

    def free_private(self, table: list[int], node: Node) -> None:
        self.pool.free(table[node.end_page :])

    def lock(self, node: Node) -> None:
        while node.parent is not None:
            self._locks[node] += 1
            if self._locks[node] > 1:
                return
            del self._unlocked[node]
            self.evictable_pages -= len(node.keys)
            node = node.parent

    def unlock(self, node: Node) -> None:
        while node.parent is not None:
            self._locks[node] -= 1
            if self._locks[node]:
                return
            del self._locks[node]
            self._make_evictable(node)
            node = node.parent

    def split(self, head: Node, tail: Node) -> None:
        pages = self._pages.get(tail)
        if pages is None:
            return
        self._pages[head], self._pages[tail] = pages[: len(head.keys)], pages[len(head.keys) :]
        if tail in self._locks:
            self._locks[head] = 1
            return
        if not self._pages[tail]:
            del self._pages[tail], self._unlocked[tail]
        # The head was just matched. Its ancestors must stay behind it in the order.
        node: Node | None = head
        self._unlocked[head] = None
        while node is not None and node in self._unlocked:
            self._unlocked.move_to_end(node)
            node = node.parent

    def victim(self) -> Node:
        return next(iter(self._unlocked))

    def trim(self, node: Node, keep_pages: int) -> None:
        pages = self._pages[node]
        self.pool.free(pages[keep_pages:])
        self.evictable_pages -= len(pages) - keep_pages
        del pages[keep_pages:]
        if not pages:
            del self._pages[node], self._unlocked[node]

    def check(self, nodes: Sequence[Node], claims: Sequence[tuple[Node, list[int]]]) -> None:
        assert self._pages.keys() <= set(nodes)
        nodes = list(self._pages)
        for node in nodes:
            assert 0 < len(self._pages[node]) <= len(node.keys)
            assert node.parent is not None
            assert len(self.pages(node.parent)) == len(node.parent.keys)
        owned_pages = self.table(nodes)
        locks = Counter(anchor for anchor, _ in claims if anchor.parent is not None)
        for anchor, table in claims:
            owned_pages += table[anchor.end_page :]
            while anchor.parent is not None:
                assert table[anchor.start_page : anchor.end_page] == self._pages[anchor]
                anchor = anchor.parent
        self.pool.check(owned_pages)

        for node in sorted(nodes, key=lambda node: -node.start_page):
            if node in locks and node.parent in self._pages:
                locks[node.parent] += 1
        assert dict(self._locks) == dict(locks)
        assert self._unlocked.keys() == set(nodes) - locks.keys()
        assert self.evictable_pages == sum(len(self._pages[node]) for node in self._unlocked)
        rank = {node: index for index, node in enumerate(self._unlocked)}
        assert all(rank[node] < rank[node.parent] for node in rank if node.parent in rank)

    def _make_evictable(self, node: Node) -> None:
        self._unlocked[node] = None
        self.evictable_pages += len(node.keys)
