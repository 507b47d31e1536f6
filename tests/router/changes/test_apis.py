"""What each API reads of a client's hints, and says of a change."""

import json

import pytest

from router.http.app import ADAPTERS
from tests.router.changes.test_tracker import words
from tests.router.rig import CHAT, MODEL, TEXT

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
FIVE_MINUTES, AN_HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def body_of(path, system="Be brief.", texts=("Hi",), **fields):
    turns = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]
    prompt = {
        TEXT: {"prompt": " ".join([system, *texts])},
        CHAT: {"messages": [{"role": "system", "content": system}, *turns]},
        MESSAGES: {"system": system, "messages": turns},
        RESPONSES: {"instructions": system, "input": turns},
    }
    return {"model": MODEL, "max_tokens": 4} | prompt[path] | fields


def hints_of(path, headers=None, **fields):
    raw = bytearray(json.dumps(body_of(path) | fields).encode())
    return ADAPTERS[path].convert(raw, 2048, {})[0].hints.with_headers(headers or {})


def marked(marker):
    return [{"type": "text", "text": "Hi", "cache_control": marker}]


@pytest.mark.parametrize("path", [TEXT, CHAT, MESSAGES, RESPONSES])
def test_every_api_reads_the_hints_and_refuses_none(path):
    assert hints_of(path) == ("", None, False)
    assert hints_of(path, prompt_cache_key="a", prompt_cache_retention="24h") == ("a", 86400, False)
    assert hints_of(path, prompt_cache_retention="in_memory").retention_s == 300
    assert hints_of(path, prompt_cache_options={"ttl": "30m"}).retention_s == 1800
    assert hints_of(path, cache_control={"ttl": "999h"}).retention_s == 86400
    assert hints_of(path, client_metadata={"thread_id": "t"}, prompt_cache_key="a")[0] == "t"
    for header in "x-claude-code-session-id", "thread-id", "x-session-affinity":
        assert hints_of(path, {header: "s"}, prompt_cache_key="a") == ("s", None, True)
    names = "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"
    for junk in 5, [], "x" * 2000, {"ttl": [1]}:
        assert hints_of(path, **dict.fromkeys(names, junk)) == ("", None, False)


def test_claude_codes_session_and_cache_control():
    for user_id in json.dumps({"device_id": "d", "session_id": "s-1"}), "user_a_session_s-1":
        assert hints_of(MESSAGES, metadata={"user_id": user_id}).conversation_id == "s-1"
    assert hints_of(MESSAGES, metadata={"user_id": "a person"}).conversation_id == ""
    session = {"x-claude-code-session-id": "s"}
    assert hints_of(MESSAGES, session | {"x-claude-code-agent-id": "a"}) != hints_of(
        MESSAGES, session
    )
    assert hints_of(MESSAGES, system=marked(AN_HOUR)).retention_s == 3600
    last = [{"role": "user", "content": marked(FIVE_MINUTES)}]
    assert hints_of(MESSAGES, system=marked(AN_HOUR), messages=last).retention_s == 300
    assert hints_of(CHAT, messages=last).retention_s == 300


def test_the_hints_reach_the_dispatcher_hashed_and_salted(make_rig, monkeypatch):
    rig, seen = make_rig(api_key=("first", "second")), []
    admit = rig.cluster.admit
    monkeypatch.setattr(rig.cluster, "admit", lambda s: (seen.append(s.hints), admit(s)))
    for key, session in ("first", "a"), ("first", "a"), ("first", "b"), ("second", "a"):
        headers = {"x-api-key": key, "x-session-id": session}
        body = body_of(MESSAGES, words(0), cache_control=AN_HOUR)
        rig.http.post(MESSAGES, json=body, headers=headers).raise_for_status()
    assert seen[0] == seen[1]
    assert len(set(seen)) == 3
    assert {(len(hints.conversation), hints.retention_s) for hints in seen} == {(16, 3600)}


def test_each_api_names_its_own_field_and_counts_the_miss(rig):
    fields = {
        TEXT: ["prompt", "prompt"],
        CHAT: ["messages[0]", "messages[2]"],
        MESSAGES: ["system", "messages[1]"],
        RESPONSES: ["instructions", "input[1]"],
    }
    counted_tokens = 0
    for path, (of_system, of_answer) in fields.items():
        texts = [words(f"{path}{at}", 20) for at in range(8)]
        previous_tokens = 0
        for turn, (at, field) in enumerate([(None, None), (2, of_answer), (0, of_system)]):
            if at is not None:
                texts[at] = f"{texts[at][:50]} changed {texts[at][50:]}"
            body = body_of(path, texts[0], texts[1 : 4 + 2 * turn])
            served = rig.http.post(path, json=body).json()["kvrelay"]
            assert (served["changed_at"] or {}).get("field") == field
            # The stand-in reports no hits, and the turn's new tokens are no part of the change.
            assert served["missed_tokens"]["prompt_changed"] == previous_tokens
            counted_tokens += previous_tokens
            previous_tokens = len(rig.decode.submits[-1].prompt) // 16 * 16
    assert rig.metric("missed_tokens_total", reason="prompt_changed") == counted_tokens
