"""Cache events, miss reasons and priorities, between a real router and scripted workers."""

import pytest

from router.routing.forecaster import ReuseForecaster
from router.workers import registry
from tests.observing import wait_until
from tests.router.rig import CHAIN_SEED, PAGE_SIZE, TEXT
from wire import relay_pb2 as pb
from wire.keys import page_keys, root_key
from wire.metrics import MISS_REASONS
from wire.reports import PageLocations

PROMPT = list(range(100))
KEYS = page_keys(root_key(CHAIN_SEED, "tenant"), PROMPT, PAGE_SIZE)
BOTH = {"decode-0", "decode-1"}


def summary(rig, salt="tenant"):
    return rig.post(TEXT, prompt=PROMPT, cache_salt=salt).json()["kvrelay"]


def chosen(rig, salt="tenant"):
    return {summary(rig, salt)["decode_worker"] for _ in range(4)}


def test_a_prompt_goes_where_its_pages_are_until_they_are_evicted(make_rig):
    rig = make_rig(prefill=[], decode=[{}, {}])
    rig.tell("decode-1", 1, host=KEYS)
    assert chosen(rig) == {"decode-1"}
    assert chosen(rig, "another tenant") == BOTH
    rig.tell("decode-0", 1, device=KEYS)
    assert chosen(rig) == {"decode-0"}
    for worker_id in BOTH:
        rig.tell(worker_id, 2, evicted=KEYS)
    assert chosen(rig) == BOTH
    assert [worker.snapshots_asked for worker in rig.workers.values()] == [0, 0]


def test_a_prompt_goes_where_it_can_be_resumed(make_rig):
    rig = make_rig(prefill=[], decode=[{"reach_pages": {"window": 2}}] * 2)
    rig.tell("decode-0", 1, device=KEYS, hybrid={"window": PageLocations(device=KEYS[5:])})
    rig.tell("decode-1", 1, device=KEYS[:3], hybrid={"window": PageLocations(device=KEYS[1:3])})
    assert chosen(rig) == {"decode-1"}
    rig.tell("decode-0", 2, hybrid={"window": PageLocations(host=KEYS[4:5])})
    assert chosen(rig) == {"decode-0"}
    rig.tell("decode-0", 3, hybrid={"window": PageLocations(evicted=KEYS[5:])})
    assert chosen(rig) == {"decode-1"}


def test_a_gap_asks_for_one_snapshot_which_repairs_the_index(make_rig):
    rig = make_rig(prefill=[], decode=[{}, {}])
    rig.tell("decode-0", 1, device=KEYS)
    for sequence in (3, 4, 5):
        rig.tell("decode-0", sequence)
    assert chosen(rig) == {"decode-0"}
    assert rig.decode.snapshots_asked == 1
    rig.tell("decode-0", 9, snapshot=True)
    rig.tell("decode-0", 10)
    assert chosen(rig) == BOTH
    assert rig.decode.snapshots_asked == 1


def test_a_worker_that_returns_holds_what_its_snapshot_says(make_rig, monkeypatch):
    monkeypatch.setattr(registry, "REATTACH_INTERVAL_S", 0.01)
    rig = make_rig(prefill=[], decode=[{}, {}])
    rig.tell("decode-0", 1, device=KEYS)
    rig.tell("decode-1", 1, device=KEYS[:3])
    for pages, best in ((2, "decode-1"), (4, "decode-0")):
        conn = rig.cluster.worker_registry.connections["decode-0"]
        rig.decode.restart(device=KEYS[:pages])
        wait_until(lambda old=conn: rig.cluster.worker_registry.connections["decode-0"] is not old)
        assert chosen(rig) == {best}
    assert rig.decode.snapshots_asked == 0


def test_every_miss_has_a_reason_in_the_reply_and_the_metrics(make_rig, stream):
    rig = make_rig(disaggregation="always")
    rig.tell("prefill-0", 1, device=KEYS[:3])
    rig.tell("prefill-0", 2, evicted=KEYS[:3])
    rig.tell("decode-0", 1, host=KEYS[:5])
    potential_hits = {"local_tokens": 17, "store_tokens": 20, "unresumable_tokens": 25}
    rig.decode.report = {"device_cached_tokens": 16, "prospects": potential_hits}
    _, last = rig.ask(TEXT, stream, prompt=PROMPT, cache_salt="tenant")
    assert last["kvrelay"]["missed_tokens"] == {
        "prompt_logprobs": 0,
        "prompt_changed": 0,
        "evicted_while_queued": 1,
        "prefetch_late": 3,
        "no_window_or_state": 5,
        "evicted": 23,
        "other_worker": 32,
        "never_seen": 20,
    }
    counted = {reason: rig.metric("missed_tokens_total", reason=reason) for reason in MISS_REASONS}
    assert counted == last["kvrelay"]["missed_tokens"]


def test_after_a_failed_hand_off_the_prefill_worker_is_the_other_one(rig):
    rig.tell("prefill-0", 1, device=KEYS)
    rig.decode.report = {"handed_off": False}
    assert summary(rig)["missed_tokens"]["other_worker"] == 96


@pytest.mark.parametrize(("disaggregation", "prefill"), [("auto", None), ("always", "prefill-0")])
def test_auto_sends_a_prompt_to_its_decode_worker_alone(make_rig, disaggregation, prefill):
    rig = make_rig(decode=[{}, {}], disaggregation=disaggregation)
    rig.tell("decode-1", 1, device=KEYS)
    reply = summary(rig)
    assert (reply["prefill_worker"], reply["decode_worker"]) == (prefill, "decode-1")
    assert reply["recoveries"] == 0
    assert summary(rig, "another tenant")["prefill_worker"] == "prefill-0"
    wait_until(lambda: len(rig.prefill.submits) == (2 if prefill else 1))
    rig.wait_until_drained()


def test_reported_speeds_reach_the_routing_policy(make_rig, monkeypatch):
    # So that one page outweighs only fast loads.
    monkeypatch.setattr("router.routing.cost.MISS_WEIGHT", 1)
    rig = make_rig(prefill=[], decode=[{}, {}])
    rig.tell("decode-0", 1, host=KEYS)
    rig.tell("decode-1", 1, device=KEYS[:5])
    rig.decode.push(stats=pb.Stats(steps=7, speeds={"compute_token_s": 1, "load_token_s": 1}))
    wait_until(lambda: rig.metric("steps_total", worker="decode-0") == 7)
    assert chosen(rig) == {"decode-1"}


def test_both_workers_get_the_priority(make_rig, path):
    rig = make_rig(schedule_policy="priority")
    rig.create(path, priority=-(2**63))
    for worker in (rig.prefill, rig.decode):
        assert worker.next_submit().priority == -(2**63)
    for priority in (2**63, 1.5, "1", True):
        reply = rig.post(path, priority=priority)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "priority")


def test_both_workers_get_a_forecast_and_another_once_the_answer_has_ended(make_rig, monkeypatch):
    ends, end = [], ReuseForecaster.end
    monkeypatch.setattr(ReuseForecaster, "end", lambda *args: (ends.append(args[2:4]), end(*args)))
    rig = make_rig(disaggregation="always")
    rig.decode.script = [5, 6, 7]
    rig.create(TEXT, prompt=PROMPT, max_tokens=3)
    for worker in (rig.prefill, rig.decode):
        submit = worker.next_submit()
        wait_until(lambda: submit.request_id in worker.forecasts)  # noqa: B023
        revised = worker.forecasts[submit.request_id].own
        assert len(submit.forecast.own) == len(revised) > 0
        assert submit.forecast.own != revised
    assert ends == [(3, "length")]


def test_a_priority_needs_the_priority_policy(rig, path):
    assert rig.post(path, priority=0).status_code == 200
    reply = rig.post(path, priority=1)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "priority")
    assert "--schedule-policy priority" in reply.json()["error"]["message"]
