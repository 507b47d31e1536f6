"""What queueing does to hits, and why each miss was one."""

from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest

from tests.models import random_prompt
from tests.observing import wait_until
from wire.metrics import MISS_REASONS
from wire.settings import SchedulePolicy


def misses(reply):
    by_reason = reply.kvrelay["missed_tokens"]
    assert sum(by_reason.values()) + reply.cached_tokens == len(reply.prompt)
    return {reason: tokens for reason, tokens in by_reason.items() if tokens}


def in_order(rig, threads, requests):
    """Queues (prompt, options) pairs in their order, before the decode worker sees any."""
    futures = []
    with rig.paused("decode-0"):
        for prompt, options in requests:
            futures.append(threads.submit(rig.complete, prompt, 8, **options))
            wait_until(lambda: rig.metric("queued_requests", queue="bootstrap") == len(futures))
    return [future.result() for future in futures]


@pytest.mark.parametrize(
    ("eviction_policy", "refresh", "hits", "missed"),
    [
        ("lru", "all", {"device": 192}, {"never_seen": 8}),
        ("reuse", "all", {"device": 192}, {"never_seen": 8}),
        ("lru", "waiting", {}, {"evicted_while_queued": 192, "never_seen": 8}),
    ],
)
def test_prefixes_queued_behind_a_full_decode_pool(
    make_rig, threads, eviction_policy, refresh, hits, missed
):
    # Decode has room for one request, and prefill for three.
    sizes = {"decode_cache_tokens": 320, "prefill_cache_tokens": 640, "host_cache_tokens": 0}
    rig = make_rig(prefix_refresh=refresh, eviction_policy=eviction_policy, **sizes)
    returning = [random_prompt(seed, 200) for seed in range(2)]
    for prompt in returning:
        rig.complete(prompt[:193], 1)
    cold = [random_prompt(seed, 200) for seed in range(2, 7)]
    replies = in_order(rig, threads, [(prompt, {}) for prompt in cold + returning])
    for reply in replies[-2:]:
        rig.check(reply)
        assert (reply.hits, misses(reply)) == (hits, missed)
    lost_tokens = rig.metric("missed_tokens_total", reason="evicted_while_queued")
    assert lost_tokens == 2 * missed.get("evicted_while_queued", 0)
    rig.assert_drained()


@pytest.mark.parametrize(
    "cluster", [{}, {"prefill": 2}, {"prefill": 0}, {"disaggregation": "auto"}], ids=str
)
def test_220_prompts_over_10_cold_prefixes_compute_each_once(make_rig, cluster):
    pools = {"prefill_cache_tokens": 32_768, "decode_cache_tokens": 32_768}
    rig = make_rig(**pools, **cluster)
    system = random_prompt(0, 48)
    rig.complete([*system, 1], 1)
    prompts = [
        system + random_prompt(1 + index // 22, 400) + random_prompt(100 + index, 5)
        for index in range(220)
    ]
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = rig.together(threads, prompts, 2)
    assert sum(reply.cached_tokens < 48 + 400 for reply in replies) == 10
    for reply in replies[::21]:
        rig.check(reply)
    rig.assert_drained()


def test_without_in_batch_sharing_a_step_computes_a_prefix_twice(make_rig, threads):
    rig = make_rig(prefill=0, in_batch_prefix=False)
    replies = rig.together(threads, [[*random_prompt(0, 96), last] for last in (1, 2)], 2)
    assert [reply.cached_tokens for reply in replies] == [0, 0]


@pytest.mark.parametrize("policy", get_args(SchedulePolicy))
def test_no_schedule_policy_changes_an_answer(make_rig, threads, policy):
    rig = make_rig(schedule_policy=policy, decode_cache_tokens=512, prefill_cache_tokens=256)
    prompts = [random_prompt(i % 3, 48 + 16 * (i % 3)) + random_prompt(9 + i, 9) for i in range(12)]
    replies = rig.together(threads, prompts, 12)
    for reply in replies:
        rig.check(reply)
    assert sum(not reply.cached_tokens for reply in replies) == 3
    rig.assert_drained()


def test_a_lower_priority_number_is_served_first(make_rig, threads):
    rig = make_rig(schedule_policy="priority", decode_cache_tokens=128)
    prompt = random_prompt(0, 100)
    # Only the first to be served finds nothing cached.
    requests = [([*prompt, n], {"priority": priority}) for n, priority in enumerate((0, 5, -1, 3))]
    replies = in_order(rig, threads, requests)
    assert [reply.cached_tokens for reply in replies] == [96, 96, 0, 96]


def test_misses_that_were_never_seen_evicted_or_elsewhere(make_rig):
    rig = make_rig(prefill=2, route_policy="round-robin", decode_cache_tokens=128)
    prompt = random_prompt(0, 100)
    replies = [rig.checked(prompt, 1), rig.checked(prompt, 1)]
    rig.flush("device", "host")
    replies.append(rig.checked(prompt, 1, stream=True))
    assert list(map(misses, replies)) == [
        {"never_seen": 100},
        {"other_worker": 96, "never_seen": 4},
        {"evicted": 96, "never_seen": 4},
    ]
    totals = [rig.metric("missed_tokens_total", reason=reason) for reason in MISS_REASONS]
    assert totals == [108, 96, 0, 96, 0, 0, 0, 0]


def test_a_router_that_missed_cache_events_gets_them_from_a_snapshot(make_rig, caplog):
    rig = make_rig(prefill=2, route_policy="round-robin", decode_cache_tokens=128)
    worker, prompt = rig.workers["prefill-0"], random_prompt(0, 100)
    feed = worker._routers._kv_events
    take = feed.take
    feed.take = lambda: take() and None
    rig.complete(prompt, 1)
    with rig.paused("prefill-0"):  # its events go out after its pages
        feed.take = take
    for seed in (1, 2):  # the second's events show the gap, and both push the prompt out of decode
        rig.complete(random_prompt(seed, 120), 1)
    rig.flush()
    assert "Missed cache events of prefill-0" in caplog.text
    assert misses(rig.checked(prompt, 1)) == {"other_worker": 96, "never_seen": 4}


def test_a_miss_of_pages_that_the_store_brought_too_late(make_rig, files):
    rig = make_rig(**files | {"prefetch_policy": "best-effort"}, prefill=0)
    prompt = random_prompt(0, 100)
    rig.checked(prompt, 1)
    rig.flush("device", "host")
    assert misses(rig.checked(prompt, 1)) == {"prefetch_late": 96, "never_seen": 4}


@pytest.mark.parametrize(("mode", "worker"), [("auto", None), ("always", "prefill-0")])
def test_auto_lets_the_decode_worker_that_holds_a_chat_finish_its_next_turn(make_rig, mode, worker):
    rig = make_rig(disaggregation=mode)
    first = rig.checked(random_prompt(0, 300), 40)
    second = rig.checked(first.prompt + first.token_ids + random_prompt(1, 6), 8)
    assert [reply.kvrelay["prefill_worker"] for reply in (first, second)] == ["prefill-0", worker]
    assert second.hits == {"device": 288 if worker else 336}
    rig.assert_drained()
