import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvstore.memory.page_ids import FULL
from kvstore.radix.full_attention import FullAttentionComponent
from kvstore.radix.reuse import ReuseOutlook
from kvstore.radix.tree import RadixTree

POOL_PAGES = 16


def keys_of(text):
    """A letter stands for a page, and its key is all the letters up to it."""
    return [text[: end + 1].encode() for end in range(len(text))]


def cache(tree, text):
    allocation = tree.allocate(keys_of(text))
    assert tree.grow(allocation, len(text))
    tree.commit(allocation, keys_of(text))
    tree.use(allocation, 0, ReuseOutlook())
    tree.release(allocation)


def cached(tree):
    return {key.decode() for key in tree.cached_keys()}


class TreeAgainstNaiveModel(RuleBasedStateMachine):
    """The model is a set of keys with times of use, and a record of what each page holds."""

    def __init__(self):
        super().__init__()
        self.tree = RadixTree(FullAttentionComponent(POOL_PAGES))
        self.last_used = {}
        self.clock = 0
        self.content = {}
        self.open = []

    def locked(self):
        return {key for allocation, keys in self.open for key in keys[: allocation.shared_pages]}

    @rule(text=st.text("ab", min_size=1, max_size=9), spare_pages=st.integers(0, 2))
    def start(self, text, spare_pages):
        keys = keys_of(text)
        allocation = self.tree.allocate(keys)
        assert allocation.shared_pages == sum(key in self.last_used for key in keys)
        self.open.append((allocation, keys))
        private = sum(len(c.tables[FULL]) - c.shared_pages for c, _ in self.open)
        obtainable = POOL_PAGES - private - len(self.locked())
        needed = len(keys) - allocation.shared_pages
        free = self.tree.page_counts().free

        grown = self.tree.grow(allocation, len(keys), spare_pages)

        assert grown == (needed + spare_pages <= obtainable)
        evicted = self.tree.take_changes()
        assert len(evicted) == (max(0, needed - free) if grown else 0)
        assert not any(evicted.values())
        # Least recently used first; among pages used together, the deepest.
        unlocked = self.last_used.keys() - self.locked()
        order = sorted(unlocked, key=lambda key: (self.last_used[key], -len(key)))
        assert evicted.keys() == set(order[: len(evicted)])
        for key in evicted:
            del self.last_used[key]
        if not grown:
            self.finish_one(len(self.open) - 1)
            return
        for index in range(allocation.shared_pages, len(keys)):
            self.content[allocation.tables[FULL][index]] = keys[index]

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def commit(self, data):
        allocation, keys = data.draw(st.sampled_from(self.open))
        keys = keys[: data.draw(st.integers(0, len(keys)))]
        self.tree.commit(allocation, keys)
        new = [key for key in keys if key not in self.last_used]
        assert self.tree.take_changes() == dict.fromkeys(new, "device")
        self.last_used |= dict.fromkeys(new, self.clock)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def finish(self, data):
        self.finish_one(data.draw(st.integers(0, len(self.open) - 1)))

    def finish_one(self, index):
        allocation, keys = self.open.pop(index)
        self.tree.use(allocation, self.clock, ReuseOutlook())
        self.tree.release(allocation)
        self.clock += 1
        self.last_used |= dict.fromkeys(keys[: allocation.shared_pages], self.clock)

    @invariant()
    def books_balance(self):
        self.tree.check()
        assert sorted(self.tree.cached_keys()) == sorted(self.last_used)
        assert self.tree.page_counts().cached == len(self.last_used.keys() - self.locked())
        for allocation, keys in self.open:
            assert [self.content[page] for page in allocation.tables[FULL]] == keys


TestTreeAgainstNaiveModel = TreeAgainstNaiveModel.TestCase
TestTreeAgainstNaiveModel.settings = settings(max_examples=60, stateful_step_count=60)


def test_eviction_takes_the_end_of_the_oldest_prefix():
    tree = RadixTree(FullAttentionComponent(6))
    for text in ("abc", "xyz", "abc", "pq"):
        cache(tree, text)
    assert cached(tree) == {"a", "ab", "abc", "x", "p", "pq"}


def test_two_requests_that_computed_one_prefix_end_up_sharing_it():
    tree = RadixTree(FullAttentionComponent(6))
    allocations = [tree.allocate(keys_of("abc")) for _ in range(2)]
    assert all(tree.grow(allocation, 3) for allocation in allocations)
    for allocation in allocations:
        tree.commit(allocation, keys_of("ab"))
    assert [allocation.tables[FULL] for allocation in allocations] == [[0, 1, 2], [0, 1, 5]]
    assert tree.page_counts() == (2, 0, 4)


@pytest.mark.parametrize(
    "damage",
    [
        lambda full, allocation: full.allocator.allocate(1),
        lambda full, allocation: full.allocator.free(allocation.tables[FULL][:1]),
        lambda full, allocation: full.unlock(allocation.last_node),
        lambda full, allocation: full.lock(allocation.last_node),
        lambda full, allocation: allocation.tables[FULL].reverse(),
        lambda full, allocation: allocation.last_node.keys.reverse(),
    ],
    ids=["leak", "freed in use", "lost lock", "extra lock", "wrong table", "wrong link"],
)
def test_the_check_finds_damage(damage):
    full = FullAttentionComponent(8)
    tree = RadixTree(full)
    cache(tree, "abc")
    allocation = tree.allocate(keys_of("ab"))
    tree.check()
    damage(full, allocation)
    with pytest.raises(AssertionError):
        tree.check()
