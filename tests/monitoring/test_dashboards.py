"""The dashboards in the cases that a live cluster does not show."""

import re
from itertools import product

import pytest

from tests.monitoring.panels import DASHBOARDS, TEMPLATES, panel_query
from tests.monitoring.promtool import expect, run_unit_test, series


@pytest.mark.parametrize("dashboard", DASHBOARDS, ids=lambda dashboard: dashboard["uid"])
def test_panels_use_the_chosen_data_source_and_do_not_overlap(dashboard):
    assert dashboard["templating"] == DASHBOARDS[0]["templating"]
    cells = []
    for panel in dashboard["panels"]:
        assert panel["datasource"] == {"type": "prometheus", "uid": "${datasource}"}
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"])
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        assert x + width <= 24
        cells += product(range(x, x + width), range(y, y + height))
    assert len(cells) == len(set(cells))
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])


def test_every_query_keeps_to_the_chosen_cluster():
    assert len(TEMPLATES) == sum(len(p["targets"]) for d in DASHBOARDS for p in d["panels"])
    for template in TEMPLATES.values():
        assert not re.search(r'kvrelay_\w+\b(?!\{namespace=~"\$namespace", job="\$job")', template)


def panel(title, legend=None, **variables):
    return f"round({panel_query(title, legend, window='5m', **variables)}, 0.01)"


def test_two_releases_whose_workers_have_one_name(tmp_path):
    inputs = []
    for namespace, job, scale in [("one", "kvrelay", 1), ("two", "kvrelay", 2), ("one", "x", 50)]:
        labels = {"namespace": namespace, "job": job}
        inputs += series("role_queued_requests", f"{scale}x10", role="decode", **labels)
        inputs += series("store_errors_total", f"0+{scale}x10", worker="d", **labels)
        inputs += series("prompt_tokens_total", f"0+{60 * scale}x10", **labels)
    expectations = []
    for variables, scale in [({"namespace": "one"}, 1), ({"namespace": "two"}, 2), ({}, 3)]:
        expectations += [
            expect(panel("Waiting for each role", **variables), 10, ({"role": "decode"}, scale)),
            expect(panel("Errors a minute", "store errors", **variables), 10, ({}, scale)),
            expect(panel("Prompt tokens a second", "all", **variables), 10, ({}, 2 * scale)),
        ]
    run_unit_test(tmp_path, inputs, expectations)


def test_routers_that_restart_join_or_lose_a_worker_move_no_figure(tmp_path):
    evicted, pages = {"worker": "p", "tier": "host"}, {"worker": "p", "component": "full"}
    accepted = {"outcome": "accepted"}
    inputs = [
        # a restarts in minute 8, which is when c joins and b loses sight of the worker.
        *series("prompt_tokens_total", "0+100x7 100+100x12", "a"),
        *series("cached_tokens_total", "0+50x7 50+50x12", "a"),
        *series("prompt_tokens_total", "0+300x20", "b"),
        *series("cached_tokens_total", "0+30x20", "b"),
        *series("evicted_pages_total", "9000+60x7 stale 9540+60x11", "a", **evicted),
        *series("evicted_pages_total", "9000+60x7 9420x12", "b", **evicted),
        *series("evicted_pages_total", "_x8 9480+60x12", "c", **evicted),
    ]
    for router, worker in product("ab", "de"):
        inputs += series("speculated_tokens_total", "0+60x20", router, worker=worker, **accepted)
    for state, count in {"free": 1, "cached": 1, "held": 2}.items():
        labels = {"tier": "device", "state": state, **pages}
        inputs += series("kv_component_pages", f"{count}x20", "a", **labels)
        inputs += series("kv_component_pages", f"{count}x7 0x12", "b", **labels)
    expectations = []
    for minute in (7, 10, 20):
        expectations += [
            expect(panel("Hit rate"), minute, ({}, 0.2)),
            expect(panel("Evicted pages a second"), minute, (evicted, 1)),
            expect(panel("Speculated tokens a second"), minute, (accepted, 2)),
            expect(panel("Device pool held"), minute, (pages, 0.5)),
        ]
    run_unit_test(tmp_path, inputs, expectations)


def test_an_idle_cluster_has_no_hit_rate_or_ttft(tmp_path):
    inputs = [
        *series("prompt_tokens_total", "0+100x5 500x9"),
        *series("cached_tokens_total", "0+50x5 250x9"),
        *series("time_to_first_token_seconds_bucket", "0+1x5 5x9", le="1.0"),
        *series("time_to_first_token_seconds_bucket", "0+1x5 5x9", le="+Inf"),
    ]
    expectations = [expect(panel("Prompt tokens a second", "all"), 15, ({}, 0))]
    for query in (panel("Overall hit rate"), panel("Overall TTFT", "p50")):
        expectations += [expect(query, 5, ({}, 0.5)), expect(query, 15)]
    run_unit_test(tmp_path, inputs, expectations)
