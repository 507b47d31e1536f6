"""Simulated clients that leave, are refused, and belong to tenants."""

import pytest
from pytest import approx

from bench.sim.router import SimRouter
from bench.sim.traffic import SimClient
from router.admission.client import ClientTerms
from router.admission.refusal import Refusal
from router.tenants.tenant import Tenant
from tests.bench.test_simulation import hit_tokens, run, turn


@pytest.fixture
def seen(monkeypatch):
    """Each try's router and terms. A client named by a number is refused so many times."""
    tries, admit = [], SimRouter.admit

    def watched(router, stream):
        tries.append((router, stream.client))
        if len(tries) <= int(stream.client.id or 0):
            return Refusal("wait", 7, "")
        return admit(router, stream)

    monkeypatch.setattr(SimRouter, "admit", watched)
    return tries


@pytest.mark.parametrize(
    ("waits_for", "timeout_s", "completed"),
    [
        ("first_token", 0.1, 0),
        ("first_token", 1, 1),
        ("last_token", 1, 0),
        ("unstreamed", 1, 0),
        ("unstreamed", 3, 1),
    ],
)
def test_a_client_leaves_unless_what_it_waits_for_has_come(seen, waits_for, timeout_s, completed):
    """The first token takes 0.2 s, and the last 2.4 s."""
    client = SimClient(timeout_s=timeout_s, waits_for=waits_for)
    result = run([turn("a", 200, 200)._replace(client=client)])
    assert (result.completed, result.abandoned) == (completed, 1 - completed)
    assert (result.prompt_tokens, result.output_tokens) == (200 * completed, 200 * completed)
    assert result.goodput_per_s == approx(completed / 2.4, rel=0.02)
    assert [terms for _, terms in seen] == [ClientTerms("", None, waits_for != "unstreamed")]


def test_a_client_that_leaves_frees_its_workers_and_its_conversation_goes_on():
    result = run([turn("a", 4000)._replace(client=SimClient(timeout_s=0.1)), turn("b", 16)])
    assert (result.abandoned, result.completed) == (1, 1)
    assert result.computed_tokens["prefill-0"] == 256 + 16


def test_the_router_ends_a_request_at_its_timeout():
    result = run([turn("a", 16, 500)], [turn("b", 16)], request_timeout=1)
    assert (result.timed_out, result.abandoned, result.completed, result.duration_s) == (1, 0, 1, 1)


@pytest.mark.parametrize(("refusals", "overloaded"), [(2, 0), (3, 1)])
def test_a_429_is_tried_twice_more_each_after_its_retry_after(seen, refusals, overloaded):
    ended = []
    client = SimClient(str(refusals), 60, states_timeout=True)
    result = run([turn("a", 33)._replace(client=client), turn("a", 33)], on_end=ended.append)
    assert [exchange.sent_s for exchange in ended[:3]] == [0, 7, 14]
    assert (result.requests, result.retries, result.overloaded) == (2, 2, overloaded)
    assert seen[0][1].timeout_s == 60
    # Not even an unlimited cache has a prompt that was never admitted.
    assert result.ideal_hit_rate == result.hit_rate == (0 if overloaded else 32 / 66)


def test_tenants_share_no_pages_and_are_counted_apart():
    a, b = (turn("text", 65, 2)._replace(tenant=Tenant(name)) for name in "ab")
    result = run([a, b, a])
    assert hit_tokens(result) == {"device": 64}
    assert result.ideal_hit_rate == result.hit_rate
    figures = {
        name: (each.completed, each.computed_tokens, each.output_tokens, each.hit_rate)
        for name, each in result.tenants.items()
    }
    assert figures == {"a": (2, 66, 4, 64 / 130), "b": (1, 65, 2, 0)}
    assert result.tenants["a"].ttft_p50_s < result.tenants["b"].ttft_p50_s


def test_a_request_of_several_prompts_computes_each(seen):
    result = run([turn("a", 65)._replace(prompts=3)])
    assert (result.completed, result.computed_tokens["prefill-0"]) == (1, 3 * 65)
    assert seen[0][1].prompts == 3


def test_conversations_take_the_routers_in_turn_and_share_the_workers(seen):
    turns = [turn("a", 65, delay_s=number) for number in range(4)]
    turns[3] = turns[3]._replace(client=SimClient(router=0))
    result = run(*([each] for each in turns), routers=2)
    assert [router is seen[0][0] for router, _ in seen] == [True, False, True, True]
    assert hit_tokens(result) == {"device": 3 * 64}
