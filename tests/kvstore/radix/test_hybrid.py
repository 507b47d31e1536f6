"""Windows and states in the tree: against a naive model, and decision by decision."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from engine.scheduler.policy import Policies
from kvstore.cache_manager import HYBRID
from kvstore.memory.page_ids import FULL, STATE, WINDOW, component_of
from kvstore.memory.sizes import HybridSizes
from kvstore.radix.full_attention import FullAttentionComponent
from kvstore.radix.tree import RadixTree
from kvstore.tiering.ops import LoadBack, Read
from tests.kvstore.radix.test_tree import keys_of
from tests.scheduling import PAGE, add, decode_scheduler, prefill_scheduler, step
from tests.scripted_executor import ScriptedExecutor
from wire.keys import page_keys

MIXES = [(), (WINDOW,), (STATE,), (WINDOW, STATE)]
REACH = {WINDOW: 2, STATE: 1}
FULL_ATTN_PAGES = 24
STEP_PAGES = 3


def sizes(name, device_pages=32, host_pages=0, step_pages=16):
    step_pages *= name == WINDOW
    pools = (device_pages + step_pages, step_pages, host_pages, host_pages)
    return HybridSizes(name, PAGE, REACH[name], *pools)


@dataclass
class Progress:
    keys: list[bytes]
    pages: int
    checkpoints: set[int]
    # The (component, key) that it computed although the tree had it, and so has a copy of its own.
    copies: set = field(default_factory=set)

    def shares(self, name, keys):
        return [key for key in keys if (name, key) not in self.copies]

    def last_keys(self, name):
        return self.shares(name, self.keys[: self.pages][-REACH[name] :])


class NaiveModel:
    """Each component is a dict of keys, and a key's time is when a request last used or left it.

    It copies full attention's evictions from the tree, since test_tree.py checks those.
    Only one request at a time computes a key, or which of the copies is shared would matter.
    """

    def __init__(self, seed, components):
        self.random = rng = random.Random(seed)
        self.interval_pages = rng.choice([0, 2, 3])
        pools = [sizes(name, rng.choice([4, 6, 9, 16]), 0, STEP_PAGES) for name in components]
        hybrid = [HYBRID[each.name](each) for each in pools]
        self.tree = RadixTree(
            FullAttentionComponent(FULL_ATTN_PAGES), 0, "lru", hybrid, self.interval_pages
        )
        self.full_attn = set()
        self.cached = {name: {} for name in components}  # key: (whether it was ever used, time)
        self.open = {}  # allocation: Progress
        self.content = {}
        self.clock = 0
        self.seen = Counter()

    def held(self, name):
        return {key for own in self.open.values() for key in own.last_keys(name)}

    def match(self, keys):
        def resumes(end):
            lasts = (set(keys[:end][-REACH[c] :]) <= on.keys() for c, on in self.cached.items())
            return all(lasts) and set(keys[:end]) <= self.full_attn

        return max(end for end in range(len(keys) + 1) if resumes(end))

    def start(self):
        keys = keys_of("".join(self.random.choices("ab", [4, 1], k=self.random.randint(1, 10))))
        hit_pages = self.match(keys)
        if any(set(keys[hit_pages:]) & set(own.keys) for own in self.open.values()):
            return
        allocation = self.tree.allocate(keys)
        assert allocation.shared_pages == hit_pages
        self.seen["hits"] += hit_pages > 0
        self.seen["tombstones"] += hit_pages < sum(key in self.full_attn for key in keys)
        allocation.checkpoints.add(len(keys))
        aligned = range(0, len(keys), self.interval_pages or 100)
        checkpoints = {
            hit_pages,
            len(keys),
            *(position for position in aligned if position > hit_pages),
        }
        self.open[allocation] = Progress(keys, hit_pages, checkpoints)
        grown = self.tree.grow(allocation, len(keys))
        for key in [key for key, tier in self.tree.take_changes().items() if not tier]:
            self.full_attn.remove(key)
            for cached in self.cached.values():
                self.seen["cascades"] += bool(cached.pop(key, None))
        if not grown:
            self.seen["refusals"] += 1
            self.finish(allocation)

    def compute(self):
        active = [each for each, own in self.open.items() if own.pages < len(own.keys)]
        if not active:
            return
        allocation = self.random.choice(active)
        own = self.open[allocation]
        keys, start = own.keys, own.pages
        end = min(len(keys), start + self.random.randint(1, STEP_PAGES))
        end_token = self.tree.begin_step(allocation, start * PAGE, end * PAGE)
        if STATE in self.cached:
            end = min([end, *(position for position in own.checkpoints if position > start)])
        assert end_token == end * PAGE
        self.follow_evictions()
        self.run_step(allocation.tables, keys, start, end)

        self.tree.commit(allocation, keys[:end])
        self.full_attn |= set(keys[:end])
        passed = {position for position in own.checkpoints if position <= end}
        own.pages, own.checkpoints = end, own.checkpoints - passed
        for name, cached in self.cached.items():
            assert len(allocation.hybrid_allocs[name].slots) == min(end, REACH[name])
            for key in keys[start:end] if name == WINDOW else [keys[end - 1]]:
                if key in cached:
                    own.copies.add((name, key))
                cached.setdefault(key, (False, self.clock))
            for key in (key for position in passed for key in keys[:position][-REACH[name] :]):
                if key not in cached:
                    own.copies.discard((name, key))
                cached[key] = (True, self.clock)
            left = keys[: max(0, end - REACH[name])][max(0, start - REACH[name]) :]
            self.touch(name, own.shares(name, left if name == WINDOW else keys[:start][-1:]))

    def follow_evictions(self):
        """What has gone was the first in its component's order, or went with a window's page."""
        taken_along = set()
        for name, cached in self.cached.items():
            gone = cached.keys() - self.tree.hybrid[name].pages.keys()
            assert taken_along & cached.keys() <= gone
            ranks = {key: cached.pop(key) for key in gone}
            staying = [rank for key, rank in cached.items() if key not in self.held(name)]
            for key in gone - taken_along:
                assert all(ranks[key] <= rank for rank in staying)
                self.seen["used evicted" if ranks[key][0] else "spare evicted"] += 1
            taken_along = gone

    def run_step(self, tables, keys, start, end):
        if table := tables.get(WINDOW):
            self.content |= {(WINDOW, table[at]): keys[at] for at in range(start, end)}
            window = range(max(0, start - REACH[WINDOW]), end)
            assert [self.content[WINDOW, table[at]] for at in window] == keys[window.start : end]
        if table := tables.get(STATE):
            assert self.content.get((STATE, table[0])) == (keys[start - 1] if start else None)
            self.content[STATE, table[1]] = keys[end - 1]

    def finish(self, allocation=None):
        if allocation := allocation or self.random.choice([None, *self.open]):
            self.tree.release(allocation)
            own = self.open.pop(allocation)
            for name in self.cached:
                self.touch(name, own.last_keys(name))

    def touch(self, name, keys):
        cached = self.cached[name]
        cached |= {key: (cached[key][0], self.clock) for key in keys if key in cached}

    def run(self):
        for event in self.random.choices([self.start, self.compute, self.finish], [2, 6, 1], k=150):
            self.clock += 1
            event()
            self.tree.check()
            assert self.tree.cached_keys().keys() == self.full_attn
            for name, cached in self.cached.items():
                assert self.tree.hybrid[name].cached_keys().keys() == cached.keys()
        return self.seen


@pytest.mark.parametrize("components", MIXES, ids="+".join)
def test_the_tree_against_a_naive_model(components):
    seen = sum((NaiveModel(seed, components).run() for seed in range(40)), Counter())
    hybrid = ["tombstones", "cascades", "used evicted", "spare evicted"] if components else []
    for event in ("hits", "refusals", *hybrid):
        assert seen[event] >= 10, f"the seeds hardly reach {event}: {seen}"


@pytest.mark.parametrize(
    "damage",
    [
        lambda component, alloc: component.device.allocate(alloc.tenant),
        lambda component, alloc: component.device.allocator.free([alloc.slots[2].index]),
        lambda component, alloc: component.device.unlock(alloc.slots[2]),
        lambda component, alloc: component.device.lock(alloc.slots[2]),
        lambda component, alloc: setattr(alloc.slots[2], "page", None),
        lambda component, alloc: setattr(alloc, "reserved_pages", 0),
    ],
    ids=["leak", "freed in use", "lost lock", "extra lock", "wrong link", "wrong reservation"],
)
@pytest.mark.parametrize("name", REACH)
def test_the_check_finds_damage(name, damage):
    worker = Worker(name)
    request = worker.ask(prompt("abc"))
    worker.compute(request)
    worker.tree.check()
    damage(worker.tree.hybrid[name], request.allocation.hybrid_allocs[name])
    with pytest.raises(AssertionError):
        worker.tree.check()


def prompt(text):
    """A page for each letter, and one more token."""
    return [ord(letter) for letter in text for _ in range(PAGE)] + [0]


class Worker(ScriptedExecutor):
    def __init__(self, name, device_pages=32, host_pages=0, **options):
        hybrid = [sizes(name, device_pages, host_pages, step_pages=2)]
        scheduler = prefill_scheduler(
            64, 2 * PAGE, hybrid=hybrid, host_pages=64 * bool(host_pages), **options
        )
        super().__init__(scheduler, {}, {})
        self.tree, self.name = scheduler.cache.tree, name
        self.read_pages = Counter()
        self._names = map(str, range(1000))

    def ask(self, tokens, first_page=0):
        request = add(self.scheduler, next(self._names), tokens)
        if first_page is not None:
            self.scheduler.reserved(request, 0, {self.name: first_page})
        return request

    def compute(self, *requests):
        while any(request.queue != "in_flight" for request in requests):
            for scheduled in self.plan():
                self.scheduler.record(scheduled)
            for read in self.ops(Read):
                self.read_pages.update(page.component for page in read.pages)
            for op in list(self.open):
                self.advance(op)
            self.scheduler.cache.check()

    def serve(self, text):
        """Returns the pages that hit, by tier."""
        self.compute(request := self.ask(prompt(text)))
        self.scheduler.release(request)
        self.settle()
        self.last = request
        return tuple(tokens // PAGE for tokens in request.cached_tokens)


@pytest.mark.parametrize("name", REACH)
def test_a_fork_behind_the_last_checkpoint_misses_once_and_revives_its_pages(name):
    worker = Worker(name, host_pages=16)
    worker.serve("abcdefgh")
    worker.scheduler.cache.drop(["device"])
    assert worker.serve("abcdex") == (0, 0, 0)
    assert worker.last.potential_hits.unresumable_tokens == 5 * PAGE
    worker.scheduler.cache.drop(["device"])
    assert worker.serve("abcdey") == (0, 5, 0)


@pytest.mark.parametrize("name", REACH)
def test_only_the_pages_behind_checkpoints_are_stored_and_only_the_last_are_read(name):
    worker = Worker(name, host_pages=16, has_store=True, checkpoint_pages=4)
    worker.serve("abcdefghij")
    keys = page_keys(b"", prompt("abcdefghij"), PAGE)
    stored = [position for position, key in enumerate(keys) if (key, name) in worker.store]
    assert stored == {WINDOW: [2, 3, 6, 7, 8, 9], STATE: [3, 7, 9]}[name]
    for text, pages in [("abcdefghijk", 10), ("abcdefghx", 8), ("abcdefgx", 4)]:
        worker.scheduler.cache.drop(["device", "host"])
        worker.read_pages.clear()
        assert worker.serve(text) == (0, 0, pages)
        assert worker.read_pages == {FULL: pages, name: REACH[name]}


@pytest.mark.parametrize("name", REACH)
def test_load_and_read_times_are_shared_among_the_tokens_that_they_bring(name):
    worker = Worker(name, host_pages=16, has_store=True)
    worker.serve("abcd")
    worker.scheduler.cache.drop(["device", "host"])
    request = worker.ask(prompt("abcd"))
    while not worker.plan():
        for op in list(worker.open):
            worker.advance(op, elapsed_s={Read: 8, LoadBack: 2}.get(type(op), 0))
    assert request.cached_tokens == (0, 0, 4 * PAGE)
    speeds = worker.scheduler.speeds()
    assert (speeds.store_token_s, speeds.load_token_s) == (8 / (4 * PAGE), 2 / (4 * PAGE))


@pytest.mark.parametrize("name", REACH)
def test_windows_and_states_take_none_of_the_full_attention_pools_read_ahead(name):
    worker = Worker(name, host_pages=16, has_store=True)
    for letter in "abcde":
        worker.serve(letter * 8)
    worker.scheduler.cache.drop(["device", "host"])
    for letter in "abcde":
        worker.ask(prompt(letter * 8), first_page=None)
    worker.settle()
    assert worker.tree.host_page_counts() == (32, 32, 0)


@pytest.mark.parametrize("name", REACH)
def test_chats_keep_their_last_checkpoints_in_place_of_those_they_have_passed(name):
    worker = Worker(name, device_pages=8 * REACH[name], checkpoint_pages=2)
    for turn in range(3):
        hits = [sum(worker.serve(chat * 4 * (turn + 1))) for chat in "abcde"]
        assert hits == [4 * turn] * 5


@pytest.mark.parametrize("name", REACH)
def test_a_checkpoint_at_a_fork_is_not_superseded(name):
    worker = Worker(name, checkpoint_pages=2)
    for text in ("abcdxxxx", "abcdyyyy"):
        worker.serve(text)
    pages = worker.tree.hybrid[name].pages
    keys = page_keys(b"", prompt("abcdyyyy"), PAGE)
    assert [pages[key].superseded for key in keys[1::2]] == [True, False, True, False]


@pytest.mark.parametrize("name", REACH)
def test_a_hit_writes_again_what_the_store_has_lost(name):
    worker = Worker(name, host_pages=16, has_store=True)
    worker.serve("abcd")
    whole = set(worker.store)
    del worker.store[page_keys(b"", prompt("abcd"), PAGE)[3], name]
    assert worker.serve("abcd") == (4, 0, 0)
    assert set(worker.store) == whole


@pytest.mark.parametrize("name", REACH)
@pytest.mark.parametrize("host_pages", [0, 4])
@pytest.mark.parametrize(("refresh", "pages"), [("all", 3), ("waiting", 0)])
def test_prefix_refresh_keeps_what_a_queued_request_resumes_from(name, host_pages, refresh, pages):
    worker = Worker(name, 6, host_pages, policies=Policies(prefix_refresh=refresh))
    worker.serve("abc")
    queued = worker.ask(prompt("abcd"), first_page=None)
    for letter in "mnopqrst":
        worker.serve(letter * 3)
    worker.scheduler.reserved(queued, 0, {name: 4})
    worker.compute(queued)
    assert sum(queued.cached_tokens) == pages * PAGE
    assert queued.potential_hits.local_tokens == 3 * PAGE


@pytest.mark.parametrize("name", REACH)
@pytest.mark.parametrize("late", [False, True])
def test_requests_that_share_a_cold_prefix_compute_it_once(name, late):
    worker = Worker(name, device_pages=8)
    requests = [worker.ask(prompt("abcdefghi" + "xxxxxxxxx"))]
    if late:
        step(worker.scheduler)
    requests += [worker.ask(prompt("abcdefghi" + letter * 9)) for letter in "yz"]
    for request in requests:
        worker.compute(request)
        worker.scheduler.release(request)
    assert [sum(request.cached_tokens) for request in requests] == [0, 9 * PAGE, 9 * PAGE]


@pytest.mark.parametrize(("name", "moved_pages"), [(WINDOW, [3, 1]), (STATE, [1, 1])])
def test_a_hand_off_moves_the_last_pages_unless_decode_has_them(name, moved_pages):
    decode, pulls = decode_scheduler(32, hybrid=[sizes(name)]), []
    for request_id in "12":
        decode.expect_handoff(request := add(decode, request_id, prompt("abcdefgh")))
        decode.plan()
        pulls += decode.take_transfers()
        decode.transfer_ended(request, confirmed=True)
        decode.release(request)
    moved = [Counter(map(component_of, pull.pages)) for pull in pulls]
    assert moved == [{FULL: 9, name: moved_pages[0]}, {FULL: 1, name: moved_pages[1]}]


def test_a_long_answer_holds_only_its_window():
    decode = decode_scheduler(64, hybrid=[sizes(WINDOW, REACH[WINDOW] + 2, step_pages=0)])
    tokens, held = [1], []
    request = add(decode, "a", tokens, max_tokens=200)
    for _ in range(200):
        assert step(decode)
        tokens.append(1)
        request.keys = page_keys(b"", tokens, PAGE)
        held.append(decode.cache.tree.hybrid[WINDOW].device.page_counts().held)
    assert max(held) == REACH[WINDOW] + 1
    assert decode.cache.tree.page_counts().held == 50
