"""What a request gets whose prompt, max_tokens or model does not fit the server."""

import re

import pytest

from tests.router.rig import CHAT, TEXT

CONTEXT_TOKENS = 64
# What each client looks for in the message of an overflow.
CLAUDE_CODE_COUNTS = re.compile(r"prompt is too long[^0-9]*(\d+)\s*tokens?\s*>\s*(\d+)", re.I)
CLAUDE_CODE_OUTPUT = re.compile(
    r"input length and `max_tokens` exceed context limit: (\d+) \+ (\d+) > (\d+)"
)
LANGCHAIN = re.compile("prompt is too long|context_length_exceeded")
LITELLM = re.compile(r"this model's maximum context length is|model's maximum context limit", re.I)


def user(words):
    return [{"role": "user", "content": "word " * words}]


def overflow_of(reply):
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert LITELLM.search(error["message"]) and LANGCHAIN.search(error["message"])
    return error["message"]


@pytest.mark.parametrize(
    ("role", "limit", "most_tokens"),
    [
        ("decode", "max_model_len", 63),
        ("decode", "pool_tokens", 63),
        ("prefill", "pool_tokens", 64),
    ],
)
def test_an_overlong_prompt_is_told_how_many_tokens_fit(make_rig, role, limit, most_tokens):
    rig = make_rig(**{role: [{limit: CONTEXT_TOKENS}]})
    for tokens in (most_tokens + 1, 3000):  # the second is over every limit
        message = overflow_of(rig.post(TEXT, prompt=[5] * tokens, max_tokens=32_000))
        assert CLAUDE_CODE_COUNTS.search(message).groups() == (str(tokens), str(most_tokens))
    assert rig.post(TEXT, prompt=[5] * most_tokens, max_tokens=1).status_code == 200
    assert "prompt is too long" in overflow_of(rig.post(CHAT, messages=user(100_000)))


def test_an_oversized_max_tokens_is_refused_with_the_ways_out(make_rig):
    rig = make_rig(decode=[{"max_model_len": CONTEXT_TOKENS}])
    message = overflow_of(rig.post(CHAT, max_tokens=32_000))
    prompt_tokens, *others = map(int, CLAUDE_CODE_OUTPUT.search(message).groups())
    assert others == [32_000, CONTEXT_TOKENS]
    room_tokens = CONTEXT_TOKENS - prompt_tokens
    assert f"to {room_tokens}, or start the server with --clamp-max-tokens" in message
    assert "prompt is too long" not in message
    assert rig.post(CHAT, max_tokens=room_tokens).status_code == 200


def test_the_clamp_cuts_a_chats_max_tokens_and_nothing_else(make_rig):
    rig = make_rig(decode=[{"pool_tokens": CONTEXT_TOKENS}], clamp_max_tokens=True)
    rig.decode.script = [100] * CONTEXT_TOKENS
    for fields in (
        {"max_tokens": 32_000},
        {"max_completion_tokens": 10**30},
        {"max_tokens": 200_000, "logprobs": True, "top_logprobs": 20},
    ):
        reply = rig.create(CHAT, **fields)
        assert reply.usage.total_tokens == CONTEXT_TOKENS
        assert reply.choices[0].finish_reason == "length"
    assert rig.create(CHAT, max_tokens=3).usage.completion_tokens == 3

    assert "prompt is too long" in overflow_of(rig.post(CHAT, messages=user(100), max_tokens=9))
    assert rig.post(CHAT, max_tokens=100, min_tokens=90).json()["error"]["param"] == "min_tokens"
    assert "clamp" not in overflow_of(rig.post(TEXT, max_tokens=32_000))


def test_each_of_several_names_is_served_from_one_cache(make_rig):
    rig = make_rig(served_model_name=("large", "small"))
    assert [model.id for model in rig.openai.models.list()] == ["large", "small"]
    replies = [rig.post(CHAT, model=name).json() for name in ("small", "large", None)]
    assert [reply["model"] for reply in replies] == ["small", "large", "large"]
    assert len({(tuple(each.prompt), each.cache_salt) for each in rig.decode.submits}) == 1
    assert rig.post(CHAT).status_code == 404
