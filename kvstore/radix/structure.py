"""The radix tree's nodes as a whole: which there are, and where one ends and the next begins."""

from collections.abc import Iterator, Sequence

from kvstore.radix.full_attention import FullAttentionComponent, HostTier
from kvstore.radix.node import TreeNode
from kvstore.radix.tenants import CacheTenant
from wire.keys import PageKey, equal_pages


class TreeStructure:
    """It splits and drops nodes, and has the tiers follow. No page is taken or freed here."""

    def __init__(
        self, full_attn: FullAttentionComponent, host: HostTier, tenant: CacheTenant
    ) -> None:
        self.root = TreeNode(None, [], 0, tenant)
        self._host = host
        self._tiers = (full_attn, host)

    def nodes(self) -> Iterator[TreeNode]:
        stack = list(self.root.children.values())
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()

    def cached_pages(self, node: TreeNode) -> int:
        """How many of the node's first pages either tier has."""
        return max(self._tier_pages(node))

    def full_attn_pages(self, keys: Sequence[PageKey]) -> int:
        """How many of `keys` have a full-attention page in either tier, without a gap."""
        node = self.root
        while child := node.child_along(keys):
            pages = min(equal_pages(child.keys, keys, child.start_page), self.cached_pages(child))
            if pages < len(child.keys):
                return child.start_page + pages
            node = child
        return node.end_page

    def walk(self, node: TreeNode, keys: Sequence[PageKey]) -> list[TreeNode]:
        """The nodes below `node` along `keys`, split so that a tier has all of each or none."""
        path = []
        while child := node.child_along(keys):
            equal = equal_pages(child.keys, keys, child.start_page)
            pages = min([equal, *filter(None, self._tier_pages(child))])
            node = child if pages == len(child.keys) else self._split(child, pages)
            path.append(node)
        return path

    def insert(self, node: TreeNode, keys: Sequence[PageKey]) -> list[TreeNode]:
        """As `walk`, with a new leaf for the keys that are left."""
        path = self.walk(node, keys)
        last = path[-1] if path else node
        if last.end_page < len(keys):
            leaf = TreeNode(last, list(keys[last.end_page :]), last.end_page, last.tenant)
            last.children[leaf.keys[0]] = leaf
            path.append(leaf)
        return path

    def dequeued(self, last: TreeNode) -> None:
        """A queued prefix has been taken from the node and those above it."""
        for node in last.upwards():
            for tier in self._tiers:
                tier.evictor.rerank(node)
        self.prune(last)

    def prune(self, node: TreeNode) -> None:
        """Drops keys that no tier has. Those above pages in host memory stay, to be refilled."""
        while node.parent and node.keys and not self._keeps_its_keys(node):
            keep_pages = self.cached_pages(node)
            if not keep_pages:
                del node.parent.children[node.keys[0]]
                for tier in self._tiers:
                    tier.evictor.forget(node)
            del node.keys[keep_pages:]
            node.in_store_pages = min(node.in_store_pages, keep_pages)
            node = node.parent

    def check(self) -> None:
        for parent in (self.root, *self.nodes()):
            for key, child in parent.children.items():
                assert child.parent is parent
                assert child.keys[0] == key
                assert child.start_page == parent.end_page
                assert child.in_store_pages <= len(child.keys)
                if not self._keeps_its_keys(child):
                    assert self.cached_pages(child) == len(child.keys)

    def _split(self, lower: TreeNode, upper_pages: int) -> TreeNode:
        # The old object stays the lower node, because allocations and host locks end at it.
        assert lower.parent is not None
        upper = TreeNode(lower.parent, lower.keys[:upper_pages], lower.start_page, lower.tenant)
        upper.uses, upper.used_s = lower.uses, lower.used_s
        lower.parent.children[upper.keys[0]] = upper
        lower.parent, lower.keys, lower.start_page = upper, lower.keys[upper_pages:], upper.end_page
        upper.children[lower.keys[0]] = lower
        upper.queued_prefixes = lower.queued_prefixes.copy()
        upper.in_store_pages = min(lower.in_store_pages, upper_pages)
        lower.in_store_pages -= upper.in_store_pages
        for tier in self._tiers:
            tier.evictor.split(upper, lower)
            tier.split(upper, lower)
        return upper

    def _keeps_its_keys(self, node: TreeNode) -> bool:
        return bool(node.children or node.queued_prefixes) or self._host.is_locked(node)

    def _tier_pages(self, node: TreeNode) -> tuple[int, int]:
        device, host = self._tiers
        return len(device.pages(node)), len(host.pages(node))
