"""The radix tree of cached prefixes. It works on page keys and names no kind of attention."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvstore.component import Component, Node
from wire.keys import PageKey


@dataclass(eq=False, slots=True)
class Claim:
    """One request's pages: a locked path of the tree, then private ones."""

    anchor: Node
    tables: dict[str, list[int]]  # by component

    @property
    def shared_pages(self) -> int:
        return self.anchor.end_page


class PageCounts(NamedTuple):
    free: int
    cached: int
    held: int


class RadixTree:
    def __init__(self, components: Sequence[Component]) -> None:
        self._components = components
        self._root = Node(None, [], 0)
        self._claims: set[Claim] = set()
        self._changes: dict[PageKey, bool] = {}

    def claim(self, keys: Sequence[PageKey]) -> Claim:
        """Locks the longest cached prefix of `keys` that every component can resume from."""
        path = self._walk(self._root, keys)
        votes = zip(*(component.accepts(path) for component in self._components), strict=True)
        path = path[: max((depth for depth, vote in enumerate(votes, 1) if all(vote)), default=0)]
        claim = Claim(path[-1] if path else self._root, {})
        for component in self._components:
            component.lock(claim.anchor)
            claim.tables[component.name] = component.table(path)
        self._claims.add(claim)
        return claim

    def grow(self, claim: Claim, total_pages: int, spare_pages: int = 0) -> bool:
        """Adds private pages up to `total_pages`, evicting as needed.

        Returns False, and changes nothing, unless `spare_pages` more would still be obtainable.
        """
        needs = [(c, c.shortfall(claim.tables[c.name], total_pages)) for c in self._components]
        if any(pages + spare_pages > c.pool.free_pages + c.evictable_pages for c, pages in needs):
            return False
        for component, pages in needs:
            while pages > component.pool.free_pages:
                self._evict(component.victim(), pages - component.pool.free_pages)
            claim.tables[component.name] += component.pool.allocate(pages)
        return True

    def commit(self, claim: Claim, keys: Sequence[PageKey]) -> None:
        """Shares the claim's first `len(keys)` pages, which must be computed.

        Where another request got there first, the claim's tables switch to that request's pages.
        Shared pages never move again, so only these may be shown to another process early.
        """
        if len(keys) <= claim.shared_pages:
            return
        path = self._walk(claim.anchor, keys)
        last = path[-1] if path else claim.anchor
        if last.end_page < len(keys):
            leaf = Node(last, list(keys[last.end_page :]), last.end_page)
            last.children[leaf.keys[0]] = leaf
            self._changes.update(dict.fromkeys(leaf.keys, True))
            path.append(leaf)
        for component in self._components:
            for node in path:
                component.adopt(node, claim.tables[component.name])
            component.lock(path[-1])
            component.unlock(claim.anchor)
        claim.anchor = path[-1]

    def release(self, claim: Claim) -> None:
        """Frees the private pages. The shared ones stay cached."""
        self._claims.remove(claim)
        for component in self._components:
            component.free_private(claim.tables[component.name], claim.anchor)
            component.unlock(claim.anchor)

    def page_counts(self) -> PageCounts:
        free = sum(component.pool.free_pages for component in self._components)
        cached = sum(component.evictable_pages for component in self._components)
        total = sum(component.pool.total_pages for component in self._components)
        return PageCounts(free, cached, total - free - cached)

    def cached_keys(self) -> list[PageKey]:
        return [key for node in self._nodes() for key in node.keys]

    def take_changes(self) -> dict[PageKey, bool]:
        """For each key stored or evicted since the last call, whether it is cached now."""
        changes, self._changes = self._changes, {}
        return changes

    def check(self) -> None:
        """Asserts every invariant. It reads the whole tree, so it is for tests and simulations."""
        nodes = list(self._nodes())
        for parent in (self._root, *nodes):
            for key, child in parent.children.items():
                assert child.parent is parent
                assert child.keys[0] == key
                assert child.start_page == parent.end_page
        assert {claim.anchor for claim in self._claims} <= {self._root, *nodes}
        for component in self._components:
            component.check(nodes, [(c.anchor, c.tables[component.name]) for c in self._claims])

    def _nodes(self) -> Iterator[Node]:
        stack = list(self._root.children.values())
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()

    def _walk(self, node: Node, keys: Sequence[PageKey]) -> list[Node]:
        """The nodes below `node` along `keys`, the last one split where they part."""
        path = []
        while node.end_page < len(keys) and (child := node.children.get(keys[node.end_page])):
            equal_pages = _equal_pages(child, keys)
            node = child if equal_pages == len(child.keys) else self._split(child, equal_pages)
            path.append(node)
        return path

    def _split(self, tail: Node, head_pages: int) -> Node:
        # The old object stays the tail, because claims are anchored at its end.
        assert tail.parent is not None
        head = Node(tail.parent, tail.keys[:head_pages], tail.start_page)
        tail.parent.children[head.keys[0]] = head
        tail.parent, tail.keys, tail.start_page = head, tail.keys[head_pages:], head.end_page
        head.children[tail.keys[0]] = tail
        for component in self._components:
            component.split(head, tail)
        return head

    def _evict(self, leaf: Node, most_pages: int) -> None:
        keep_pages = max(0, len(leaf.keys) - most_pages)
        for component in self._components:
            component.trim(leaf, keep_pages)
        self._changes.update(dict.fromkeys(leaf.keys[keep_pages:], False))
        if not keep_pages:
            assert leaf.parent is not None
            del leaf.parent.children[leaf.keys[0]]
        del leaf.keys[keep_pages:]


def _equal_pages(node: Node, keys: Sequence[PageKey]) -> int:
    """Keys are chained, so once two differ, all later ones do, and a bisection finds the first."""
    start = node.start_page
    overlap = min(len(node.keys), len(keys) - start)
    if node.keys[overlap - 1] == keys[start + overlap - 1]:
        return overlap
    return bisect_left(range(overlap), True, key=lambda i: node.keys[i] != keys[start + i])
