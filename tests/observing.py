"""Watching a running router from outside."""

import time

from prometheus_client.parser import text_string_to_metric_families

# Bounds a wait that should end at once, so that a fault is a failure and not a hang.
PATIENCE_S = 120


def wait_until(condition):
    deadline_s = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(0.01)


def read_series(http, name, **labels):
    return [
        sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
        if sample.name == f"kvrelay_{name}" and labels.items() <= sample.labels.items()
    ]
