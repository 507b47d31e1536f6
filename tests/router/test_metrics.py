import json
import logging
import re
from itertools import pairwise

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deploy.cli.status import show_status
from router.admission.refusal import Refusal
from router.api.errors import RefusedError
from tests.observing import wait_until
from tests.router.rig import CHAT, TEXT, body_for
from wire import relay_pb2 as pb

SERIES = {
    "requests_total": 5,
    "prompt_tokens_total": 1,
    "generation_tokens_total": 1,
    "cached_tokens_total": 3,
    "missed_tokens_total": 8,
    "warmed_tokens_total": 2,
    "refused_requests_total": 5,
    "tenants_reload_failed": 1,
    "recoveries_total": 1,
    "time_to_first_token_seconds_count": 1,
    "inter_token_latency_seconds_count": 1,
    "open_requests": 2,
    "queued_requests": 2,
    "steps_total": 2,
    "retractions_total": 2,
    "speculated_tokens_total": 2,
    "time_to_first_token_stage_seconds_total": 5,
    "role_queued_requests": 2,
    "evicted_pages_total": 4,
    "store_latency_seconds_count": 6,
}


def test_every_series_starts_at_zero(rig):
    assert {name: rig.series(name) for name in SERIES} == {
        name: [0] * count for name, count in SERIES.items()
    }


def test_counters_equal_the_sums_of_usage(rig, reference):
    rig.decode.script = reference.encode("one two three four")
    rig.decode.report = {"device_cached_tokens": 1, "transferred_tokens": 9}
    usages = [
        rig.ask(path, stream, stop=stop)[1]["usage"]
        for path in (CHAT, TEXT)
        for stream in (False, True)
        for stop in (None, "two")
    ]
    output_tokens = sum(usage["completion_tokens"] for usage in usages)
    assert rig.metric("prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
    assert rig.metric("generation_tokens_total") == output_tokens == 4 * 5 + 4 * 2
    assert rig.metric("cached_tokens_total", tier="device") == 8
    assert rig.metric("requests_total", outcome="completed") == 8
    assert rig.metric("time_to_first_token_seconds_count") == 8
    assert rig.metric("inter_token_latency_seconds_count") == output_tokens - 8


@pytest.mark.parametrize("transfer_s", [4e-6, 1000])
def test_the_stages_add_up_to_the_time_to_first_token(rig, transfer_s):
    reported_s = {"bootstrap": 1e-6, "waiting": 2e-6, "prefill": 3e-6, "transfer": transfer_s}
    rig.decode.report = {f"{stage}_s": stage_s for stage, stage_s in reported_s.items()}
    rig.create(TEXT)
    *stages_s, other_s = rig.series("time_to_first_token_stage_seconds_total")
    assert sum(stages_s) + other_s == pytest.approx(rig.metric("time_to_first_token_seconds_sum"))
    assert stages_s[:3] == [1e-6, 2e-6, 3e-6]
    assert (stages_s[3] == transfer_s) == (other_s > 0) == (transfer_s < 1)


@pytest.mark.parametrize(
    ("name", "stable_bounds"),
    [
        (
            "time_to_first_token",
            [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300],
        ),
        (
            "inter_token_latency",
            [0.0001, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.5, 5],
        ),
    ],
)
def test_buckets_are_fine_and_keep_the_bounds_that_queries_name(rig, name, stable_bounds):
    families = text_string_to_metric_families(rig.http.get("/metrics").text)
    [family] = [each for each in families if each.name == f"kvrelay_{name}_seconds"]
    *bounds, _ = [sample.labels["le"] for sample in family.samples if sample.labels]
    assert {str(float(bound)) for bound in stable_bounds} <= set(bounds)
    assert all(float(high) / float(low) < 1.13 for low, high in pairwise(bounds))


def test_a_role_counts_only_the_requests_that_wait_for_it(rig):
    assert rig.series("worker_info", worker="prefill-0", role="prefill") == [1]
    assert rig.series("worker_info", worker="decode-0", role="decode") == [1]
    prefill = {"bootstrap": 1, "waiting": 2, "loading": 4, "running": 8, "in_flight": 16}
    decode = {"reservation": 32, "loading": 64, "transfer": 128, "running": 256}
    rig.prefill.push(stats=pb.Stats(queued_requests=prefill))
    rig.decode.push(stats=pb.Stats(queued_requests=decode))
    wait_until(lambda: sum(rig.series("queued_requests")) == 511)
    assert rig.metric("role_queued_requests", role="prefill") == 2
    assert rig.metric("role_queued_requests", role="decode") == 32
    rig.kill(rig.decode)
    wait_until(lambda: rig.series("role_queued_requests") == [2, 0])


def test_a_workers_series_are_its_last_stats(rig):
    pages = {
        "device": {"free": 4, "cached": 5, "held": 6},
        "host": {"free": 1, "cached": 2, "held": 3},
    }
    counters = {"steps": 7, "retractions": 8, "event_collectives": 9, "store_errors": 10}
    drafted = {"accepted_tokens": 11, "rejected_tokens": 12}
    rig.decode.push(stats=pb.Stats(queued_requests={"running": 3}, **pages, **counters, **drafted))
    wait_until(lambda: rig.metric("steps_total", worker="decode-0") == 7)
    rig.create(TEXT)  # its updates carry no stats
    assert rig.metric("queued_requests", worker="decode-0", queue="running") == 3
    for name, value in counters.items():
        assert rig.metric(f"{name}_total", worker="decode-0") == value
    for outcome in ("accepted", "rejected"):
        tokens = rig.metric("speculated_tokens_total", worker="decode-0", outcome=outcome)
        assert tokens == drafted[f"{outcome}_tokens"]
    for tier, counts in pages.items():
        for state, count in counts.items():
            assert rig.metric("kv_pages", worker="decode-0", tier=tier, state=state) == count


def test_pages_are_given_by_component_and_summed(rig, capsys):
    hybrid = {
        "window": {"device": {"free": 20, "held": 30}},
        "state": {"device": {"free": 100}, "host": {"cached": 7}},
    }
    rig.decode.push(stats=pb.Stats(steps=1, device={"free": 4, "held": 6}, trailing=hybrid))
    wait_until(lambda: rig.metric("steps_total", worker="decode-0") == 1)
    assert rig.series("kv_pages", worker="decode-0") == [124, 0, 36, 0, 7, 0]
    parts = {
        name: rig.series("kv_component_pages", worker="decode-0", component=name)
        for name in ("full", "window", "state")
    }
    assert parts == {
        "full": [4, 0, 6, 0, 0, 0],
        "window": [20, 0, 30, 0, 0, 0],
        "state": [100, 0, 0, 0, 7, 0],
    }

    show_status(str(rig.http.base_url), watch=False, as_json=True)
    status = json.loads(capsys.readouterr().out)
    prefill, decode = status["workers"]
    assert list(prefill["component_pages"]) == ["full"]
    assert decode["pages"] == {"free": 124, "cached": 0, "held": 36}
    assert decode["component_pages"]["state"]["host"] == {"free": 0, "cached": 7, "held": 0}
    assert status["missed_tokens"]["prompt_changed"] == 0
    assert status["warmed_tokens"] == {"used": 0, "wasted": 0}
    show_status(str(rig.http.base_url), watch=False, as_json=False)
    table = capsys.readouterr().out
    assert (table.count("window:"), table.count("full:")) == (2, 2)

    rig.kill(rig.decode)
    wait_until(lambda: rig.series("kv_component_pages", worker="decode-0") == [0] * 18)


@pytest.fixture
def tenants_file(tmp_path):
    file = tmp_path / "tenants.yaml"
    file.write_text("[{name: search, keys: [of-search], weight: 3}, {name: idle, keys: [of-idle]}]")
    return file


@pytest.fixture
def shared(make_rig, tenants_file):
    """A router with two tenants, whose client is `search`."""
    rig = make_rig(prefill=[], tenants=str(tenants_file), admin_key="of-the-admin")
    rig.http.headers["authorization"] = "Bearer of-search"
    return rig


def tenant_series(rig):
    """By tenant, those that are not 0, each named with its other label."""
    text = rig.http.get("/admin/metrics", headers={"authorization": "Bearer of-the-admin"}).text
    found = {}
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            own = found.setdefault(labels.pop("tenant"), {})
            if value and not name.endswith(("_created", "_bucket", "_sum")):
                own[" ".join([name.removeprefix("kvrelay_tenant_"), *labels.values()])] = value
    return found


def test_a_tenant_is_charged_for_work_that_was_done_and_only_the_admin_sees_it(shared):
    shared.decode.report = {"device_cached_tokens": 16}
    shared.post(TEXT, prompt=[5] * 20).raise_for_status()
    shared.decode.script = None
    body = json.dumps(body_for(TEXT, prompt=[[6] * 100, [7] * 1000], stream=True)).encode()
    head = f"Authorization: Bearer of-search\r\nContent-Length: {len(body)}"
    client = shared.open_socket(TEXT, head, body)
    shared.decode.next_submit(2)
    shared.decode.output(shared.decode.submits[1], [8, 9, 10], first=True)
    wait_until(lambda: shared.metric("inter_token_latency_seconds_count") == 2)
    waiting = tenant_series(shared)["search"]
    assert (waiting["open_requests"], waiting["queued_requests"]) == (2, 1)

    client.close()
    wait_until(lambda: shared.metric("requests_total", outcome="aborted"))
    assert tenant_series(shared) == {
        "search": {
            "requests_total completed": 1,
            "requests_total aborted": 1,
            "prompt_tokens_total": 20 + 100,
            "cached_tokens_total": 16 + 16,
            "generation_tokens_total": 1 + 3,
            "time_to_first_token_seconds_count": 2,
            "weight": 3,
        },
        "idle": {"weight": 1},
    }
    assert shared.http.get("/admin/metrics").status_code == 401
    assert not re.search("search|idle|tenant=|kvrelay_tenant_", shared.http.get("/metrics").text)


def test_refusals_are_counted_and_logged_and_ask_for_their_roles_workers(
    shared, monkeypatch, caplog
):
    refusals = [Refusal("wait", 1, "", "prefill")] * 2 + [Refusal("tenant_limit", 1, "")]

    def refuse(*_):
        raise RefusedError(refusals.pop())

    monkeypatch.setattr("router.http.endpoint.tokenize_request", refuse)
    with caplog.at_level(logging.INFO, "router.metrics.requests"):
        assert [shared.post(TEXT).status_code for _ in range(3)] == [429] * 3
    logged = [record.fields for record in caplog.records if record.msg == "overloaded"]
    assert [(fields["tenant"], fields["reason"]) for fields in logged] == [
        ("search", reason) for reason in ("tenant_limit", "wait", "wait")
    ]
    assert tenant_series(shared)["search"] == {
        "requests_total overloaded": 3,
        "refused_requests_total wait": 2,
        "refused_requests_total tenant_limit": 1,
        "weight": 3,
    }
    assert shared.metric("refused_requests_total", reason="wait", role="prefill") == 2
    assert shared.metric("refused_requests_total", reason="tenant_limit", role="") == 1
    assert shared.series("role_queued_requests") == [2, 0]
    monkeypatch.setattr("router.metrics.refusals._COUNTS_AS_QUEUED_S", 0)
    assert shared.series("role_queued_requests") == [0, 0]


def test_the_series_follow_the_tenants_file(shared, tenants_file):
    def save(text):
        tenants_file.write_text(text)
        for _ in range(2):
            shared.app.tenant_registry.poll()
        return shared.metric("tenants_reload_failed")

    shared.post(TEXT).raise_for_status()
    assert (save("tenants: ["), list(tenant_series(shared))) == (1, ["search", "idle"])
    assert save("[{name: new, keys: [of-new], weight: 2}]") == 0
    assert tenant_series(shared) == {"new": {"weight": 2}}
