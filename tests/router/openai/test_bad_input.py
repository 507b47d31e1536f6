"""Bad requests get a 4xx that names the cause, and no worker hears of them."""

import json
import math

import openai
import pytest

from router.api.json_body import json_object
from router.http.body import MAX_BODY_BYTES
from tests.router.rig import CHAT, TEXT, VOCAB_SIZE, body_for

BAD_ON_BOTH = [
    {"model": 5},
    {"stream": 1},
    {"stream_options": []},
    {"stream_options": {"include_usage": "yes"}},
    *({"max_tokens": value} for value in (0, -1, "5", True, 1.5)),
    {"max_completion_tokens": 0},
    *({"temperature": value} for value in (-0.1, 2.1, "1", True, math.nan, math.inf, 10**400)),
    {"top_p": 1.1},
    {"top_k": -2},
    {"min_p": -1},
    {"seed": 2**63},
    *({"stop": value} for value in (5, [5], ["x"] * 65, "x" * 1025)),
    *({"stop_token_ids": value} for value in (5, [-1], [VOCAB_SIZE], [True], [1] * 1025)),
    {"ignore_eos": "true"},
    {"cache_salt": 5},
    *({"n": value} for value in (129, 0, True, "1")),
    {"best_of": 2},
    {"echo": 1},
    {"suffix": "x"},
    *({"response_format": value} for value in ("json", {"type": "xml"}, {"type": "json_schema"})),
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": math.nan}}}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "x" * 2**20}}}},
    *({"logit_bias": value} for value in ([], {"x": 1}, {"-1": 1}, {"5": 101}, {"5": "1"})),
    {"logit_bias": {VOCAB_SIZE: 1}},
    {"logit_bias": dict.fromkeys(range(4097), 1)},
    {"presence_penalty": 2.5},
    {"frequency_penalty": math.nan},
    {"repetition_penalty": 0},
    {"min_tokens": 3, "max_tokens": 2},
    {"min_tokens": 2**32},
    {"priority": 1},
    *({"prompt_logprobs": value} for value in (-1, 21, True)),
    *({"truncate_prompt_tokens": value} for value in (0, -2, "5")),
    {"truncation_side": "middle"},
    {"skip_special_tokens": 0},
    {"guided_choice": [1]},
]
BAD_PROMPTS = [[], [[]], 5, {}, ["a", None], ["a"] * 513, [[[1]]], [1, "a"], [1.0]]
BAD_MESSAGES = [
    "Hi",
    None,
    {"content": "Hi"},
    {"role": "narrator", "content": "Hi"},
    {"role": "user"},
    *({"role": "user", "content": value} for value in (5, [], ["Hi"], [{"type": "text"}])),
    {"role": "assistant", "tool_calls": [{"id": "a"}]},
]
BAD = {
    TEXT: [
        *({"prompt": prompt} for prompt in BAD_PROMPTS),
        *({"prompt": [1, token_id]} for token_id in (True, None, -1, VOCAB_SIZE, 2**70)),
        *({"logprobs": value} for value in (True, -1, 21)),
        {"n": 100, "prompt": ["a"] * 6},
        {"echo": True, "logprobs": 20, "n": 128, "prompt": [5] * 1000},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"tool_choice": "required"},
        {"prompt_logprobs": 20, "n": 128, "prompt": [5] * 1000},
    ],
    CHAT: [
        *({"messages": value} for value in (None, [], "Hi")),
        *({"messages": [message]} for message in BAD_MESSAGES),
        {"messages": [{"role": "user", "content": "Hi"}] * 16_385},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 100}] * 200},
        {"echo": True},
        {"continue_final_message": True, "add_generation_prompt": True},
        {"messages": [{"role": "system", "content": "Hi", "tools": [{}]}]},
        *({"thinking": value} for value in (True, {"type": "on"}, {"budget_tokens": -2})),
        {"reasoning": {"effort": "some"}},
        {"thinking_token_budget": 1.5},
        {"logprobs": 1},
        {"top_logprobs": 2},
        {"top_logprobs": 21, "logprobs": True},
        {"chat_template_kwargs": []},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"chat_template_kwargs": {"tokenize": False}},
        {"chat_template_kwargs": {"truncation": True, "max_length": 1}},
    ],
}


def error_of(reply, status=400):
    assert reply.status_code == status, (reply.request.content[:200], reply.text)
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def assert_untouched(rig, rejected):
    """A good request follows the bad ones on each connection, so it would find them there."""
    assert rig.metric("requests_total", outcome="rejected") == rejected
    rig.create(TEXT, prompt=[7], max_tokens=1)
    for worker in rig.workers.values():
        assert list(worker.next_submit().prompt) == [7]


def test_a_bad_field_is_named(rig, path, stream):
    cases = BAD_ON_BOTH + BAD[path]
    for fields in cases:
        content = json.dumps(body_for(path, **{"stream": stream} | fields))
        error = error_of(rig.http.post(path, content=content))
        name = next(iter(fields))
        assert error["param"].startswith(name), (fields, error)
        assert name in error["message"], (fields, error)
        assert error["code"] != "context_length_exceeded"
    assert_untouched(rig, len(cases))


def test_neutral_values_of_unsupported_options_pass(rig, path):
    neutral = {"n": 1, "best_of": None, "echo": False, "tools": [], "tool_choice": "none"}
    neutral |= {"response_format": {"type": "text"}, "logit_bias": {}, "presence_penalty": 0.0}
    assert rig.post(path, **neutral, repetition_penalty=1.0, model=None).status_code == 200


def test_a_body_that_is_no_json_object_is_refused(rig, path):
    good = json.dumps(body_for(path)).encode()
    bodies = [b"", b"{", b"[]", b"null", b'"Hi"', good + b"x", good.replace(b"Hi", b"\xff")]
    bodies.append(good.replace(b"Hi", b"\\ud800\\uZ"))
    bodies.append(good[:-1] + b', "deep": ' + b"[" * 100_000 + b"]" * 100_000 + b"}")
    for content in bodies:
        assert "JSON" in error_of(rig.http.post(path, content=content))["message"]
    assert_untouched(rig, len(bodies))


def test_a_huge_body_is_refused_before_it_ends(rig):
    declared = rig.open_socket(TEXT, f"Content-Length: {MAX_BODY_BYTES + 1}")
    chunk = b"%x\r\n%b\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1))
    chunked = rig.open_socket(TEXT, "Transfer-Encoding: chunked", chunk)
    for client in (declared, chunked):
        assert client.recv(4096).startswith(b"HTTP/1.1 413")
    assert_untouched(rig, 2)


@pytest.mark.parametrize("words", [20_000, 1_000_000])
def test_huge_text_is_refused_unencoded(rig, words):
    text = "word " * words
    messages = [{"role": "user", "content": text}]
    for reply in (rig.post(TEXT, prompt=text), rig.post(CHAT, messages=messages)):
        error = error_of(reply)
        assert error["code"] == "context_length_exceeded"
        assert "characters" in error["message"]


def test_an_unknown_model_is_not_found(rig, path):
    with pytest.raises(openai.NotFoundError) as raised:
        rig.create(path, model="other")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_unknown_routes_and_methods_have_openais_error_body(rig):
    for route in ("/v1/embeddings", "/redoc"):
        assert route in error_of(rig.http.get(route), 404)["message"]
    reply = rig.http.get(CHAT)
    error_of(reply, 405)
    assert reply.headers["allow"] == "POST"


def test_ids_from_the_tokenizer_must_fit_the_model_too(make_rig):
    rig = make_rig(prefill=[], decode=[{"vocab_size": 100}])
    assert "0 to 99" in error_of(rig.post(TEXT, prompt="Hello"))["message"]


@pytest.mark.parametrize(
    ("limit", "cause"), [("max_model_len", "context"), ("pool_tokens", "decode worker")]
)
def test_overflow_is_a_400_before_any_stream(make_rig, stream, limit, cause):
    rig = make_rig(decode=[{}, {limit: 64}])
    for prompt_tokens, max_tokens in [(64, None), (65, None), (64, 1), (63, 2), (1, 64)] * 4:
        reply = rig.post(TEXT, prompt=[5] * prompt_tokens, max_tokens=max_tokens, stream=stream)
        error = error_of(reply)
        assert error["code"] == "context_length_exceeded"
        assert all(str(word) in error["message"] for word in (cause, prompt_tokens, 64))
    assert [worker.submits for worker in rig.workers.values()] == [[], [], []]
    for prompt_tokens, max_tokens in [(63, None), (63, 1), (1, 63)]:
        reply = rig.post(TEXT, prompt=[5] * prompt_tokens, max_tokens=max_tokens, stream=stream)
        assert reply.status_code == 200


def test_a_prompt_must_fit_the_prefill_pool(make_rig, stream):
    rig = make_rig(prefill=[{"pool_tokens": 64}])
    error = error_of(rig.post(TEXT, prompt=[5] * 65, stream=stream))
    assert "prefill worker's KV pool holds 64" in error["message"]
    assert_untouched(rig, 1)
    assert rig.post(TEXT, prompt=[5] * 64, max_tokens=100, stream=stream).status_code == 200


@pytest.mark.parametrize("limit", ["max_model_len", "pool_tokens"])
def test_absent_max_tokens_takes_what_fits(make_rig, limit):
    rig = make_rig(decode=[{limit: 64}])
    rig.create(CHAT)
    rig.create(TEXT, prompt=[5])
    rig.create(TEXT, prompt=[5] * 60)
    chat, short, long = rig.decode.submits
    assert (chat.max_tokens + len(chat.prompt), short.max_tokens, long.max_tokens) == (64, 16, 4)


@pytest.mark.parametrize("half", [rb"\ud83d", rb"\ude00", rb"\ud83d\u0041"])
def test_half_an_emoji_reads_as_a_replacement_mark(half):
    text = json_object(b'{"a": "' + half + rb' \ud83d\ude00 \\ud83d"}')["a"]
    assert text[0] == "\N{REPLACEMENT CHARACTER}" and text.endswith(" \N{GRINNING FACE} \\ud83d")
