"""A grammar's cost is bounded, ends with its client, and falls on nobody else."""

import itertools
import signal
import subprocess
import threading
from types import SimpleNamespace

import openai
import pytest

from engine.sampling import grammar_trial, grammars
from engine.sampling.grammars import Grammars
from router.json_schema.rules import OutputConstraint, Schema, whole_grammar
from tests.cluster.requests.test_structured import PROMPT, digits, held_to
from tests.observing import wait_until
from wire.grammars import COSTLY


def text(pattern):
    return {"type": "string", "pattern": pattern}


def optional(count):
    return {"type": "object", "properties": {f"p{n}": True for n in range(count)}}


def doubling(levels):
    """Each level's intersections copy the one below twice."""
    parts = {"0": {"properties": {"a": {"enum": list(map(str, range(100)))}}}}
    for n in range(levels):
        halves = {key: {"type": "object", "$ref": f"#/$defs/{n}"} for key in "ab"}
        parts[str(n + 1)] = {"type": "object", "properties": halves}
    return {"$defs": parts, "$ref": f"#/$defs/{levels}"}


NESTED = text("^((a{1000}){1000}){1001}$")


def test_each_kind_of_costly_schema_is_marked():
    for schema in [
        NESTED,
        doubling(18),
        optional(1000),
        optional(300) | {"additionalProperties": False, "minProperties": 1},
        text("(?i)" + r"[\x00-\x{10ffff}]" * 100),
        text("^a*$") | {"minLength": 10**8},
        {"const": "a" * 100_000},
        {"enum": [[n] for n in range(10_000)]},
        {"required": list(map(str, range(20_000)))},
        {"allOf": [text(f"a{n}") for n in range(1000)]},
        {"allOf": [{"anyOf": [text(f"a{n}"), text(f"b{n}")]} for n in range(12)]},
        {"patternProperties": {f"^a{n}$": True for n in range(500)}},
    ]:
        assert whole_grammar(OutputConstraint(Schema(schema, strict=True), "tools")).endswith(
            COSTLY
        )


def test_a_costly_schema_is_served_within_the_limits_and_refused_beyond(make_rig):
    rig = make_rig(prefill=0)
    assert set(rig.complete(PROMPT, 5, **held_to(NESTED)).text) == set('"a')
    closed = optional(1000) | {"additionalProperties": False}
    assert rig.complete(PROMPT, 12, **held_to(closed)).text.startswith("{")
    for schema, limit in [(doubling(18), "1 s or 128 MiB"), (optional(1001), "1000 optional")]:
        with pytest.raises(openai.BadRequestError, match=limit):
            rig.complete(PROMPT, 5, **held_to(schema))
    rig.assert_drained()


def test_costly_schemas_delay_nobody_and_end_with_their_clients(make_rig, threads, monkeypatch):
    rig, trials = make_rig(prefill=0), []

    def endless(_, **options):
        trials.append(subprocess.Popen(["sleep", "60"], **options))
        return trials[-1]

    monkeypatch.setattr(grammar_trial, "subprocess", SimpleNamespace(Popen=endless, DEVNULL=None))

    def leave(n):
        asked = held_to(text(f"^((a{{1000}}){{1000}}){{{1000 + n}}}$"))
        with pytest.raises(openai.APITimeoutError):
            rig.client.completions.create(
                model=rig.model, prompt="a", extra_body=asked, timeout=0.5
            )

    leaving = [threads.submit(leave, n) for n in range(6)]
    wait_until(lambda: trials)
    assert rig.complete(PROMPT, 20, **held_to({"const": "quick"})).text == '"quick"'
    for left in leaving:
        left.result()
    rig.assert_drained()
    wait_until(lambda: all(trial.returncode == -signal.SIGKILL for trial in trials))


def test_a_queued_grammar_is_not_compiled_once_its_client_has_left(make_rig, threads, monkeypatch):
    rig, compile_, go, begun = make_rig(prefill=0), Grammars.compile, threading.Event(), []

    def slowly(self, lark):
        begun.append(lark)
        go.wait()
        return compile_(self, lark)

    monkeypatch.setattr(Grammars, "compile", slowly)
    try:
        busy = [threads.submit(rig.complete, PROMPT, 5, **held_to({"const": n})) for n in range(4)]
        wait_until(lambda: len(begun) == 4)
        with pytest.raises(openai.APITimeoutError):
            rig.client.completions.create(
                model=rig.model, prompt="a", extra_body=held_to({"const": "left"}), timeout=0.2
            )
        rig.checked(PROMPT, 5)
    finally:
        go.set()
    assert [reply.result().text for reply in busy] == list("0123")
    assert len(begun) == 4


def test_a_grammar_whose_masks_stay_slow_is_ended(make_rig, monkeypatch):
    rig, ticks = make_rig(prefill=0), itertools.count(step=0.1)
    clock = SimpleNamespace(monotonic=ticks.__next__, thread_time=ticks.__next__)
    monkeypatch.setattr(grammars, "time", clock)
    assert rig.complete(PROMPT, 50, **held_to(digits(2))).finish_reason == "stop"
    with pytest.raises(openai.BadRequestError, match="20 ms a token"):
        rig.complete(PROMPT, 300, **held_to(digits(90)))
    rig.assert_drained()
