"""Eviction by forecasts. test_eviction.py checks the order of random ones against a model."""

import gc
import weakref

import pytest

from kvstore.radix.reuse import ReuseOutlook
from kvstore.request_state import RequestCacheState
from tests.kvstore.test_shares import FLOOD, QUIET, Cache
from wire import relay_pb2 as pb
from wire.forecast import AGES_S, EvictionRun, ReuseForecast


def flat(worth, **fields):
    return ReuseForecast([worth] * (len(AGES_S) - 1), **fields)


def serve(cache, forecast, tenant=QUIET, keys=None, request_id="r"):
    keys = keys or cache.prompt(4)
    manager, state = cache.manager, RequestCacheState(tenant, ReuseOutlook(forecast))
    manager.follow(request_id, state)
    manager.tree.set_time(cache.now_s)
    allocation = manager.allocate(state, keys, len(keys), 0).allocation
    manager.commit(state, allocation, keys)
    manager.release(state, allocation, cache.now_s)
    cache.settle()
    return keys


@pytest.mark.parametrize("sizes", [{"pages": 12}, {"pages": 4, "host_pages": 12}])
def test_a_revision_reaches_a_request_that_was_released_long_ago(sizes):
    cache = Cache(**sizes, eviction_policy="reuse")
    prompts = [serve(cache, flat(0.1), request_id=name) for name in "abc"]
    cache.now_s = 100.0
    cache.manager.revise("b", flat(0.01), cache.now_s)
    cache.manager.revise("unknown", flat(0), cache.now_s)
    serve(cache, flat(0.1))
    assert cache.hits(prompts) == [4, 0, 4]


def test_a_revision_leaves_the_pages_that_a_later_turn_has_taken_over():
    cache = Cache(8, eviction_policy="reuse")
    first = serve(cache, flat(0.1), request_id="first")
    other = serve(cache, flat(0.1))
    serve(cache, flat(0.2), keys=first)
    cache.manager.revise("first", flat(0), 0.0)
    serve(cache, flat(0.1))
    assert cache.hits([first, other]) == [4, 0]


def test_a_shared_prefix_has_a_worth_of_its_own():
    cache = Cache(8, eviction_policy="reuse")
    document = serve(cache, flat(0, shared=flat(0.5).own, shared_pages=3))
    talk = serve(cache, flat(0.1))
    serve(cache, flat(0.1))
    assert cache.hits([document, talk]) == [4, 0]


@pytest.mark.parametrize(("now_s", "hits"), [(10.0, [4, 0]), (400.0, [0, 4])])
def test_a_lifetime_puts_a_prompt_ahead_of_its_tenants_others_until_it_is_over(now_s, hits):
    cache = Cache(8, eviction_policy="reuse")
    prompts = [serve(cache, flat(0.1, retention_s=300)), serve(cache, flat(0.2))]
    cache.now_s = now_s
    serve(cache, flat(0.1))
    assert cache.hits(prompts) == hits


def test_a_lifetime_pins_nothing():
    cache = Cache(8, eviction_policy="reuse")
    hinted = serve(cache, flat(0.1, retention_s=86400))
    serve(cache, flat(0), keys=cache.prompt(8))
    assert cache.hits([hinted]) == [0]


def test_a_lifetime_wins_no_room_from_another_tenant():
    def held_pages(retention_s):
        cache, third = Cache(48, eviction_policy="reuse"), QUIET._replace(name="third")
        for _ in range(12):
            serve(cache, flat(0.1, retention_s=retention_s), FLOOD)
            serve(cache, flat(0.2), QUIET)
            serve(cache, flat(0.2), third)
        return cache.tree.full_attn.shares.pages[cache.tree.tenants.update(FLOOD)]

    assert held_pages(86400) == held_pages(0) <= 16


def test_a_lifetime_wins_no_room_behind_a_dearer_prompt_that_has_none():
    def held_pages(retention_s):
        cache = Cache(120, eviction_policy="reuse")
        for name in "abc":  # they leave most of their shares for others to borrow
            serve(cache, flat(0.5), QUIET._replace(name=name))
        for round_ in range(40):
            for _ in range(2):
                serve(cache, flat(0.1, retention_s=retention_s), FLOOD)
            if round_ % 8 == 0:
                serve(cache, flat(0.3), FLOOD)
            serve(cache, flat(0.2), QUIET)
        return cache.tree.full_attn.shares.pages[cache.tree.tenants.update(FLOOD)]

    assert held_pages(86400) <= held_pages(0)


def test_the_next_evictions_are_listed_in_order_and_queued_prefixes_are_dearest():
    cache = Cache(16, eviction_policy="reuse")
    prompts = [serve(cache, flat(worth)) for worth in (0.25, 0.0625, 0.125)]
    cache.queue(QUIET, prompts[1:2])
    cache.tree.set_time(3.0)
    *runs, queued = cache.manager.next_evictions(10)
    assert runs == [EvictionRun(40), EvictionRun(40, 0.125, 3), EvictionRun(40, 0.25, 3)]
    assert queued.worth > 1
    assert cache.hits(prompts) == [4, 4, 4]
    cache.manager.check()


def test_the_last_releases_routers_get_lru_order():
    cache, prompts = Cache(12, eviction_policy="reuse"), []
    for cache.now_s in (0.0, 0.1, 50.0, 51.0):
        prompts.append(serve(cache, ReuseForecast.from_message(pb.Submit().forecast)))
    assert cache.hits(prompts) == [0, 4, 4, 4]


def test_a_forecast_goes_with_its_pages():
    cache = Cache(4, eviction_policy="reuse")
    serve(cache, flat(0.1), request_id="old")
    outlook = weakref.ref(cache.manager._outlooks["old"])
    serve(cache, flat(0.1))
    gc.collect(0)
    assert outlook() is None
