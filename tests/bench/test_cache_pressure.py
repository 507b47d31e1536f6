"""Simulated clusters whose conversations need all of the workers' caches, or more."""

import pytest

from tests.bench.test_simulation import PAGE, run, turn

SYSTEM = turn("system", 8 * PAGE).keys


def agent(number, turns, pages, start_s, gap_s):
    keys = SYSTEM + turn(number, pages * PAGE).keys[len(SYSTEM) :]
    first = turn(number, pages * PAGE + 1, 4, start_s)._replace(keys=keys)
    return [first, *[first._replace(delay_s=gap_s)] * (turns - 1)]


@pytest.mark.parametrize("cluster", [{"prefill": 4}, {"prefill": 0, "decode": 4}])
def test_idle_workers_that_lack_the_system_prompt_get_their_part_of_the_conversations(cluster):
    agents = [agent(number, 6, 40, 2 * number, 30) for number in range(12)]
    pools = {"prefill_cache_tokens": 110 * PAGE, "decode_cache_tokens": 110 * PAGE}
    result = run(*agents, **cluster, **pools)
    assert result.hit_rate > result.ideal_hit_rate - 0.02


def test_a_decode_worker_is_not_filled_while_another_has_room():
    agents = [agent(number, 4, 40, 2 * number, 30) for number in range(9)]
    result = run(
        *agents,
        decode=3,
        decode_cache_tokens=110 * PAGE,
        disaggregation="auto",
        prefill_cache_tokens=41 * PAGE,
    )
    assert result.hit_rate > result.ideal_hit_rate - 0.02


def thrash(policy):
    """With room for a third of the conversations."""
    agents = [agent(number, 25, 64, number / 10, 0.3) for number in range(15)]
    pools = {"prefill_cache_tokens": 300 * PAGE, "decode_cache_tokens": 2000 * PAGE}
    ended = []
    run(*agents, on_end=ended.append, eviction_policy=policy, **pools)
    return ended


def test_conversations_that_outgrow_the_cache_wait_their_turn_and_none_starves():
    lru, reuse = thrash("lru"), thrash("reuse")
    assert 1.2 * reuse[-1].ended_s < lru[-1].ended_s
    assert max(each.ttft_s for each in reuse) < 1.5 * max(each.ttft_s for each in lru)
