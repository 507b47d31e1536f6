"""Admission in front of the real schedulers, on the simulator's clock."""

import random
from collections import Counter

import pytest
from pytest import approx

from bench.sim.router import SimStream
from bench.sim.traffic import SimClient, SimTraffic
from benchmarks.overload.rig import HARDWARE, SimulatedRig
from router.admission.client import ClientTerms
from router.tenants.tenant import Tenant

RIG = SimulatedRig(HARDWARE["cpu"])
PROMPT_S = RIG.hardware.profile.step_time_s([(0, 256)])
A, B = Tenant("a"), Tenant("b")


def client(timeout_s=None, stated=False, waits_for="first_token", name="", **more):
    return SimClient(name, timeout_s, stated, waits_for, **{"retries": 0} | more)


def at(delay_s, prompt_tokens=256, output_tokens=4, **fields):
    return RIG.turn(prompt_tokens, output_tokens, delay_s=delay_s, **{"client": client()} | fields)


def arrivals(per_s, until_s, from_s=0, seed=0, **fields):
    rng = random.Random(seed)
    return [
        at(rng.uniform(from_s, until_s), **fields) for _ in range(int(per_s * (until_s - from_s)))
    ]


def play(turns, until_s=float("inf"), **settings):
    """The first request lets the workers measure their speeds."""
    turns = [at(-2, tenant=Tenant("first")), *sorted(turns, key=lambda turn: turn.delay_s)]
    conversations = [[turn._replace(delay_s=turn.delay_s + 2)] for turn in turns]
    ended = RIG.play(SimTraffic(conversations, len(turns), until_s + 2), **settings)
    return [each for each in ended if each.conversation]


def outcomes(ended, **fields):
    chosen = (e for e in ended if all(getattr(e.turn, k) == v for k, v in fields.items()))
    return Counter(each.outcome for each in chosen)


@pytest.mark.parametrize(
    ("load", "terms", "settings"),
    [
        (3, client(4, stated=True), {}),
        (10, client(8, stated=True, waits_for="unstreamed"), {}),
        (3, client(8), {}),
        (10, client(4, waits_for="unstreamed"), {}),
        (3, client(4, stated=True), {"routers": 2}),
        (3, client(8, stated=True, waits_for="unstreamed"), {"prefill": 0}),
    ],
)
def test_overload_costs_little_goodput(load, terms, settings):
    counts = outcomes(play(arrivals(load / PROMPT_S, 60, client=terms), 60, **settings))
    assert counts["completed"] >= 0.85 * 60 / PROMPT_S
    assert counts["overloaded"] > counts["abandoned"]


@pytest.mark.parametrize("terms", [client(4, True, "last_token"), client(4, False, "unstreamed")])
def test_answers_are_not_slowed_past_their_timeouts(terms):
    ended = play(arrivals(25, 30, prompt_tokens=16, output_tokens=48, client=terms), 30)
    late = outcomes(each for each in ended if each.ended_s > 14)
    assert late["completed"] >= 0.85 * 18 * 7  # for 18 s; steps this short allow 7 a second
    assert late["overloaded"] > late["abandoned"]


def test_a_client_that_states_a_long_timeout_and_leaves_early_is_set_aside_but_never_refused(
    monkeypatch,
):
    monkeypatch.setattr("bench.sim.clients.ClientTerms", lambda n, _, *r: ClientTerms(n, 600, *r))
    counts = outcomes(play(arrivals(3 / PROMPT_S, 40, client=client(4)), 40))
    assert counts["completed"] >= 0.85 * 40 / PROMPT_S
    assert not counts["overloaded"]


def test_keep_alives_leave_an_overload_its_limit_on_waits():
    ended = play(arrivals(2 / PROMPT_S, 80, client=client(18, waits_for="any_bytes")), 80)
    counts = outcomes(ended)
    assert counts["completed"] >= 0.95 * 80 / PROMPT_S
    assert counts["overloaded"] > counts["abandoned"]
    # One whose prompt has started is kept alive to its end.
    assert max(each.ttft_s or 0 for each in ended) < 18 + 2 * PROMPT_S


def test_clients_that_keep_alives_have_held_do_not_prevent_later_refusals():
    terms = client(18, waits_for="any_bytes")
    ended = play(arrivals(1, 150, prompt_tokens=1024, client=terms), 150)
    assert any(each.ttft_s and each.ttft_s > 25 for each in ended)
    late = [each for each in ended if each.sent_s > 90]
    assert max(each.ttft_s or 0 for each in late) < 22
    assert outcomes(late)["overloaded"] > outcomes(late)["abandoned"]


def test_keep_alives_hold_a_read_timeout_off_through_a_long_prompt_and_a_short_queue():
    for waits_for, outcome in (("any_bytes", "completed"), ("first_token", "abandoned")):
        terms = client(16, waits_for=waits_for)
        ended = play([at(delay_s, 7000, client=terms) for delay_s in (0, 0.1)])
        assert outcomes(ended) == {outcome: 2}


def test_the_target_bounds_the_wait_but_refuses_no_long_prompt_on_idle_workers():
    ended = play([at(0, 4000), *arrivals(3 / PROMPT_S, 50, from_s=20)], ttft_target=3)
    long, *others = ended
    assert (long.outcome, long.ttft_s > 3) == ("completed", True)
    assert 2 < max(each.ttft_s for each in others if each.ttft_s) <= 3.3
    assert outcomes(others)["completed"] >= 0.95 * 30 / PROMPT_S


@pytest.mark.parametrize("backlog", [[256] * 40, [6000]], ids=["many prompts", "a long one"])
def test_retry_after_is_neither_too_soon_nor_much_too_late(backlog):
    def probe(delay_s, retries):
        terms = client(16, stated=True, retries=retries)
        queue = [at(0, tokens) for tokens in backlog]
        ended = play([*queue, at(delay_s, 3500, client=terms)])
        return [each for each in ended if each.turn.client == terms]

    refused, retried = probe(1, retries=1)
    assert (refused.outcome, retried.outcome) == ("overloaded", "completed")
    assert probe(1 + 0.7 * refused.retry_after_s, retries=0)[0].outcome == "overloaded"


def test_refused_clients_are_told_to_return_at_different_times():
    burst = [at(0, client=client(20, stated=True, retries=1)) for _ in range(45)]
    retried = [each.outcome for each in play(burst) if each.retry]
    assert retried.count("completed") >= 0.9 * len(retried) > 10


def test_cached_and_short_prompts_are_admitted_where_a_long_one_is_refused():
    seen, terms = at(0, 1024), client(6, stated=True)
    probes = [seen._replace(delay_s=6, client=terms), *(at(6, n, client=terms) for n in (32, 1024))]
    ended = play([seen, *(at(5, 1024) for _ in range(8)), *probes], disaggregation="always")
    found = sorted((e.conversation, e.outcome) for e in ended if e.turn.client == terms)
    assert [outcome for _, outcome in found] == ["completed", "completed", "overloaded"]


@pytest.mark.parametrize(
    "impatient",
    [
        arrivals(2, 20, client=client(2)),
        arrivals(2, 20, client=client(2, stated=True)),
        [at(0, client=client(2)) for _ in range(20)],
        arrivals(6, 20, from_s=-1, client=client(1, name="other")),
    ],
    ids=["steady", "stated", "at once", "another program, first"],
)
def test_an_impatient_client_gets_no_patient_one_of_its_tenant_refused(impatient):
    batch = [at(0.01) for _ in range(20)] + arrivals(2, 20, seed=1)
    assert outcomes(play(impatient + batch), client=client()) == {"completed": len(batch)}


def test_what_was_learned_ends_with_the_overload_and_never_touches_another_tenant():
    flood = arrivals(3 / PROMPT_S, 20, tenant=A, client=client(2))
    batches = [at(s, tenant=tenant) for s, tenant in ((15, B), (30, A)) for _ in range(15)]
    ended = play(flood + batches)
    assert outcomes(ended, client=client(2))["overloaded"] > 20
    assert outcomes(ended, client=client()) == {"completed": 30}


def test_a_patient_client_among_those_that_leave_is_served_and_ends_the_refusals():
    flood = arrivals(3 / PROMPT_S, 40, client=client(4))
    ended = play([*flood, *arrivals(0.3, 40, seed=1)])
    assert outcomes(ended, client=client()) == {"completed": 12}
    assert outcomes(ended)["completed"] >= 0.85 * 40 / PROMPT_S


def test_a_running_conversation_is_admitted_where_a_new_one_is_refused():
    terms, talk = client(8, stated=True), at(0, 2048)
    turns = [
        talk._replace(delay_s=0.01, prompt_tokens=n, keys=talk.keys[: n // 16], client=terms)
        for n in range(256, 2048, 256)
    ]
    new = [[turn] for turn in sorted(arrivals(10 / PROMPT_S, 45, from_s=1, client=terms))]
    ended = RIG.play(SimTraffic([turns, *new], 0, 45), disaggregation="always")
    assert outcomes(each for each in ended if not each.conversation) == {"completed": 7}
    assert outcomes(ended)["overloaded"] > 500


@pytest.mark.parametrize("routers", [1, 2])
def test_overloaded_tenants_are_served_by_weight_whatever_their_timeouts(routers):
    heavy = Tenant("heavy", weight=3)
    turns = arrivals(4, 50, tenant=heavy, client=client(6, stated=True, router=0))
    turns += arrivals(4, 50, seed=1, tenant=A, client=client(20, stated=True))
    ended = play(turns, 50, routers=routers)
    served = [outcomes(ended, tenant=tenant)["completed"] for tenant in (heavy, A)]
    assert served[0] / sum(served) == approx(0.75, abs=0.07)
    assert sum(served) >= 0.85 * 50 / PROMPT_S


def test_a_full_queue_refuses_only_tenants_that_hold_their_share_of_it():
    turns = [at(0, 32, tenant=A, prompts=30), at(0.01, tenant=A)]
    turns += [at(0.02, tenant=Tenant("b", weight=3)) for _ in range(20)]
    ended = play(turns, max_queued_requests=20)
    assert outcomes(ended, tenant=A) == {"completed": 1, "overloaded": 1}
    assert outcomes(e for e in ended if e.turn.tenant != A) == {"completed": 15, "overloaded": 5}


@pytest.mark.parametrize(
    ("limit", "admitted"),
    [
        ({"max_concurrent_requests": 2}, 2),
        ({"max_queued_requests": 2}, 4),
        ({"tokens_per_minute": 600}, 3),
    ],
)
def test_a_tenants_own_limit_refuses_it_on_idle_workers(limit, admitted):
    tenant = Tenant("limited", **limit)
    ended = play([at(s, output_tokens=400, tenant=tenant) for s in (0, 0, 0, 2, 2, 2)])
    assert outcomes(ended) == {"completed": admitted, "overloaded": 6 - admitted}


def test_tokens_per_minute_counts_prompts_and_answers_and_says_when_to_return():
    tenant, terms = Tenant("limited", tokens_per_minute=600), client(retries=1)
    ended = play([at(0, 512, 388, tenant=tenant), at(10, tenant=tenant, client=terms)])
    _, refused, retried = ended
    assert refused.retry_after_s == approx(20, abs=1)  # 900 tokens are paid for after 30 s
    assert retried.outcome == "completed"


def test_several_impatient_programs_get_no_other_refused():
    names = [client(4, name=name) for name in "xyz"]
    flood = [
        t for seed, each in enumerate(names) for t in arrivals(1.6, 30, seed=seed, client=each)
    ]
    ended = play([*flood, *(at(20) for _ in range(20))])
    assert outcomes(ended, client=client()) == {"completed": 20}
    assert outcomes(ended)["overloaded"] > 20


def test_the_routers_own_timeout_does_not_waste_the_workers_time():
    counts = outcomes(play(arrivals(3 / PROMPT_S, 40), 40, request_timeout=8))
    assert counts["completed"] >= 0.85 * 40 / PROMPT_S
    assert not counts["overloaded"]


@pytest.mark.parametrize("earlier_max_tokens", [[], [1] * 40], ids=["new", "after probes"])
def test_short_answers_with_room_for_long_ones_are_not_refused(monkeypatch, earlier_max_tokens):
    def open_ended(self, stream_id, turn, *others):
        made(self, stream_id, turn, *others)
        self.max_tokens = 4000 if turn.output_tokens == 8 else turn.output_tokens

    made = SimStream.__init__
    monkeypatch.setattr(SimStream, "__init__", open_ended)
    terms = client(10, stated=True, waits_for="unstreamed")
    turns = [at(0, 16, tokens) for tokens in earlier_max_tokens]
    ended = play([*turns, *(at(5, 16, 8, client=terms) for _ in range(32))])
    assert outcomes(ended, client=terms) == {"completed": 32}


def test_a_reloaded_token_limit_applies_at_once_and_an_uncomputed_prompt_costs_nothing():
    low, high = (Tenant("limited", tokens_per_minute=limit) for limit in (6, 600_000))
    ended = play([at(0, tenant=low), at(5, tenant=low), at(6, tenant=high)])
    assert [each.outcome for each in ended] == ["completed", "overloaded", "completed"]
    tenant = Tenant("limited", tokens_per_minute=1200)
    unserved = at(0.01, 4000, tenant=tenant, client=client(0.5))
    ended = play([at(0, 1024, tenant=tenant), unserved, at(1, tenant=tenant)])
    assert outcomes(ended) == {"completed": 2, "abandoned": 1}


def test_clients_that_leave_at_once_teach_nothing():
    rng = random.Random(0)
    turns = arrivals(40, 10, prompt_tokens=8, output_tokens=1)
    turns = [turn._replace(client=client(rng.uniform(0.1, 0.4))) for turn in turns]
    ended = play([at(0, 4000, tenant=B), *turns])
    assert set(outcomes(ended)) == {"completed", "abandoned"}
