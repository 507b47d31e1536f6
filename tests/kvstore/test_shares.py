"""Tenants' shares of every pool, by each way in which pages come and go."""

import random
import weakref
from collections import Counter
from itertools import count

import pytest

from kvstore.memory.page_ids import STATE, WINDOW
from kvstore.memory.sizes import HybridSizes
from kvstore.radix.shares import EXPIRY_S, PoolShares
from kvstore.request_state import RequestCacheState
from kvstore.tiering.ops import Backup, Lookup, OpStatus, Read, Write
from tests.decode import test_handoff_orderings as orderings
from tests.scheduling import PAGE, add, make_cache
from wire.tenants import TenantShare

QUIET, FLOOD, THIRD = (TenantShare(name, 1.0) for name in ("quiet", "flood", "third"))


class Cache:
    """Its store has every page that is asked for, and takes writes only when a test says so."""

    def __init__(self, pages, **options):
        self.manager = make_cache(pages, **options)
        self.tree = self.manager.tree
        self.now_s = 0.0
        self.writes = []
        self._prompts = count()

    def prompt(self, pages):
        number = next(self._prompts)
        return [f"{number}/{page}".encode() for page in range(pages)]

    def start(self, tenant, keys):
        state = RequestCacheState(tenant)
        allocation = self.manager.allocate(state, keys, len(keys), 0).allocation
        self.manager.add_checkpoints(allocation, len(keys))
        self.manager.begin_step(allocation, allocation.hit_pages * PAGE, len(keys) * PAGE)
        self.manager.commit(state, allocation, keys)
        return state, allocation

    def serve(self, tenant, prompts, pages=2):
        served = [self.prompt(pages) for _ in range(prompts)]
        for keys in served:
            self.manager.release(*self.start(tenant, keys), self.now_s)
            self.settle()
        return served

    def queue(self, tenant, prompts):
        for keys in prompts:
            self.manager.enqueue(state := RequestCacheState(tenant), keys)
            self.manager.queued_prefixes.protect(state.queued_prefix)

    def settle(self):
        while orders := self.manager.take_orders(self.now_s):
            for op in orders:
                if isinstance(op, Write):
                    self.writes.append(op)
                else:
                    assert isinstance(op, Backup | Lookup | Read)
                    self.end(op)
        self.manager.check()

    def end(self, op):
        pages = 0 if isinstance(op, Backup) else len(op.pages)
        self.manager.report(op, OpStatus(True, pages, "", 0.0), self.now_s)

    def hits(self, prompts):
        return [self.tree.match_pages(keys) for keys in prompts]


@pytest.mark.parametrize("policy", ["lru", "lfu", "fifo", "reuse"])
@pytest.mark.parametrize(("weight", "kept_pages"), [(1, 12), (3, 18), (0.2, 4)])
def test_a_tenant_alone_has_the_pool_and_a_flood_takes_it_down_to_its_share(
    policy, weight, kept_pages
):
    cache = Cache(24, eviction_policy=policy)
    quiet = cache.serve(TenantShare("quiet", weight), 3, pages=8)
    assert cache.hits(quiet) == [8, 8, 8]
    cache.serve(FLOOD, 12, pages=5)
    assert sum(cache.hits(quiet)) == kept_pages
    assert cache.hits(quiet) == sorted(cache.hits(quiet))


def test_a_flood_borrows_what_is_unused_and_gives_it_back():
    cache = Cache(24)
    quiet = cache.serve(QUIET, 1)
    flood = cache.serve(FLOOD, 20)
    assert sum(cache.hits(flood)) == 22
    quiet += cache.serve(QUIET, 5)
    assert (sum(cache.hits(quiet)), sum(cache.hits(flood))) == (12, 12)


def test_many_small_tenants_hardly_shrink_a_share():
    cache = Cache(120)
    quiet = cache.serve(QUIET, 3, pages=10)
    small = [cache.serve(TenantShare(str(n), 1), 1, pages=1)[0] for n in range(30)]
    cache.serve(FLOOD, 40, pages=5)
    assert (sum(cache.hits(quiet)), sum(cache.hits(small))) == (30, 30)


def test_tenants_that_came_and_went_leave_half_of_the_pool_to_a_busy_one():
    cache = Cache(48)
    gone = [cache.serve(TenantShare(str(n), 1), 1, pages=8)[0] for n in range(6)]
    busy = cache.serve(FLOOD, 20)
    assert (cache.hits(gone), sum(cache.hits(busy))) == ([4] * 6, 24)


def test_the_latest_request_to_arrive_gives_the_weight():
    cache = Cache(24)
    quiet = cache.serve(QUIET, 12)
    cache.manager.enqueue(earlier := RequestCacheState(QUIET), [])
    cache.manager.enqueue(RequestCacheState(TenantShare("quiet", 3)), [])
    cache.manager.allocate(earlier, [], 0, 0)
    cache.serve(FLOOD, 20)
    assert sum(cache.hits(quiet)) == 18


def test_a_page_is_its_latest_users():
    cache = Cache(8, host_pages=8)
    [keys] = cache.serve(FLOOD, 1, pages=4)
    cache.manager.release(*cache.start(QUIET, keys), 0.0)
    cache.serve(FLOOD, 10)
    assert cache.hits([keys]) == [4]


@pytest.mark.parametrize("hybrid", [(), (HybridSizes(STATE, PAGE, 1, 6),)], ids=["full", "state"])
def test_a_share_keeps_each_page_for_a_time_and_then_its_tenant_is_forgotten(hybrid):
    cache = Cache(64 if hybrid else 12, hybrid=hybrid)
    quiet = cache.serve(QUIET, 1)
    cache.now_s = EXPIRY_S
    cache.settle()
    quiet += cache.serve(QUIET, 1)
    tenant = weakref.ref(cache.tree.tenants.update(QUIET))
    for now_s, hits in [(EXPIRY_S, [2, 2]), (EXPIRY_S + 1, [0, 2]), (2 * EXPIRY_S + 1, [0, 0])]:
        cache.now_s = now_s
        cache.serve(FLOOD, 40)
        assert cache.hits(quiet) == hits
    assert tenant() is None


def test_borrowed_idle_pages_go_first_then_borrowed_queued_ones_and_no_share():
    cache = Cache(24)
    quiet, flood = cache.serve(QUIET, 2), cache.serve(FLOOD, 5)
    cache.queue(FLOOD, flood)
    third = cache.serve(THIRD, 5)
    cache.start(FLOOD, cache.prompt(2))
    assert [sum(cache.hits(each)) for each in (quiet, flood, third)] == [4, 10, 8]
    cache.start(FLOOD, cache.prompt(4))
    assert (cache.hits(quiet), cache.hits(flood)) == ([2, 2], [2, 2, 2, 0, 0])


def test_running_requests_count_and_take_shares_last_from_the_largest_idle_one():
    cache = Cache(24)
    quiet, third, flood = cache.serve(QUIET, 2), cache.serve(THIRD, 4), cache.serve(FLOOD, 2)
    for pages, kept_pages in [(12, [4, 8, 0]), (4, [4, 4, 0])]:
        cache.start(FLOOD, cache.prompt(pages))
        assert [sum(cache.hits(each)) for each in (quiet, third, flood)] == kept_pages
    cache.queue(QUIET, quiet)
    cache.start(FLOOD, cache.prompt(4))
    assert (sum(cache.hits(quiet)), sum(cache.hits(third))) == (4, 0)
    cache.start(FLOOD, cache.prompt(4))
    assert cache.tree.page_counts().held == 24


@pytest.mark.parametrize("policy", ["write-through", "write-back"])
def test_host_memory_keeps_a_share_while_a_flood_runs_on_the_whole_device(policy):
    cache = Cache(16, host_pages=12, write_policy=policy)
    cache.serve(FLOOD, 20)
    quiet = cache.serve(QUIET, 3)
    cache.serve(FLOOD, 3, pages=16)
    assert cache.hits(quiet) == [2, 2, 2]


def test_a_tenant_gets_its_share_of_host_memory_from_a_floods_queued_prefixes():
    cache = Cache(6, host_pages=8, write_policy="write-back")
    flood = []
    for _ in range(7):
        flood += cache.serve(FLOOD, 1)
        cache.queue(FLOOD, flood[-1:])
    quiet = cache.serve(QUIET, 3)
    cache.start(FLOOD, cache.prompt(6))
    assert (sum(cache.hits(quiet)), sum(cache.hits(flood))) == (4, 4)


def test_retracted_requests_are_offloaded_only_as_far_as_they_spare_shares():
    cache = Cache(8, host_pages=12)
    quiet, retracted = cache.serve(QUIET, 2), [cache.prompt(8), cache.prompt(4)]
    for keys in retracted:
        state, allocation = cache.start(FLOOD, keys)
        cache.manager.offload(state, allocation, keys)
        cache.manager.release(state, allocation, 0.0)
    cache.manager.drop(["device"])
    assert (cache.hits(quiet), cache.hits(retracted)) == ([2, 2], [8, 0])


@pytest.mark.parametrize(("kept_pages", "quiet_pages"), [(16, 8), (8, 4)])
def test_reads_from_the_store_and_trimming_after_them_spare_shares(kept_pages, quiet_pages):
    cache = Cache(16, host_pages=16, kept_pages=kept_pages, has_store=True)
    read = []
    for tenant in [QUIET] * 2 + [FLOOD] * 6:
        read.append(keys := cache.prompt(4))
        cache.manager.prefetch(state := RequestCacheState(tenant), keys)
        cache.settle()
        assert cache.hits([keys]) == [4]
        cache.manager.dequeue(state)
        cache.settle()
    assert sum(cache.hits(read[:2])) == quiet_pages


def test_a_floods_writes_to_a_slow_store_wait_for_each_other_and_not_for_a_share():
    cache = Cache(64, host_pages=16, has_store=True)
    cache.manager.prefetch(
        state := RequestCacheState(TenantShare("quiet", 3)), keys := cache.prompt(12)
    )
    cache.settle()
    cache.manager.dequeue(state)
    cache.serve(FLOOD, 6, pages=4)
    for write in cache.writes:  # grows
        cache.end(write)
        cache.settle()
    assert (sum(len(write.pages) for write in cache.writes), cache.hits([keys])) == (24, [12])


@pytest.mark.parametrize("name", [WINDOW, STATE])
@pytest.mark.parametrize(("device_pages", "host_pages"), [(8, 0), (3, 8)], ids=["device", "host"])
def test_a_share_keeps_the_windows_and_states_that_its_prefixes_need(
    name, device_pages, host_pages
):
    hybrid = [HybridSizes(name, PAGE, 1, device_pages, 0, host_pages, host_pages)]
    cache = Cache(128, host_pages=128, hybrid=hybrid)
    quiet = cache.serve(QUIET, 6, pages=1)
    cache.serve(FLOOD, 12)
    assert cache.hits(quiet) == [0, 0, 1, 1, 1, 1]


def test_an_eviction_looks_at_few_of_many_tenants(monkeypatch):
    cache, looks, order = Cache(600), Counter(), PoolShares._order
    monkeypatch.setattr(cache.manager, "check", lambda: None)
    monkeypatch.setattr(PoolShares, "_order", lambda *args: looks.update("x") or order(*args))
    for number in range(600):
        cache.serve(TenantShare(str(number % 300), 1), 1)
    assert 300 <= looks["x"] < 300 * 20


@pytest.mark.parametrize("components", [(), (WINDOW, STATE)], ids="+".join)
def test_the_books_balance_and_every_request_ends_when_tenants_meet_on_pages(
    monkeypatch, components
):
    rng = random.Random(0)

    def add_for_any_tenant(*arguments, **more):
        tenant = TenantShare(str(rng.randrange(tenants)), rng.choice([0.5, 1, 4]))
        return add(*arguments, **more | {"cache_state": RequestCacheState(tenant)})

    monkeypatch.setattr(orderings, "add", add_for_any_tenant)
    for seed in range(4):
        tenants = rng.choice([2, 3, 20])
        orderings.World(seed, components).run()
