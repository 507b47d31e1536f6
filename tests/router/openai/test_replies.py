"""What a good request sends to the workers, and what comes back to the client."""

import json
import math

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.observing import wait_until
from tests.router.rig import CHAT, END_TOKEN, MODEL, TEXT, VOCAB_SIZE, text_of
from wire import relay_pb2 as pb
from wire.metrics import MISS_REASONS

WIDE_TEXT = "鬱 is 🦜, 日本語です"


def joined(choices):
    return "".join(map(text_of, choices))


def token_ids(choices):
    return [token_id for choice in choices for token_id in choice["token_ids"]]


def test_a_reply_has_text_usage_and_the_kvrelay_object(rig, reference, path, stream):
    rig.decode.script = script = reference.encode("Paris, of course.")
    rig.decode.report = {"device_cached_tokens": 1, "transferred_tokens": 7, "prefill_s": 0.085}
    choices, summary = rig.ask(path, stream, return_token_ids=True)

    (submit,) = rig.decode.submits
    assert rig.prefill.next_submit() == submit
    assert submit.prefill_address == rig.prefill.address
    assert joined(choices) == "Paris, of course."
    assert token_ids(choices) == [*script, END_TOKEN]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert summary["usage"] == {
        "prompt_tokens": len(submit.prompt),
        "completion_tokens": len(script) + 1,
        "total_tokens": len(submit.prompt) + len(script) + 1,
        "prompt_tokens_details": {"cached_tokens": 1},
    } | ({"completion_tokens_details": {"reasoning_tokens": 0}} if path == CHAT else {})
    assert summary["kvrelay"] == {
        "prefill_worker": "prefill-0",
        "decode_worker": "decode-0",
        "cached_tokens": {"device": 1, "host": 0, "store": 0},
        "missed_tokens": dict.fromkeys(MISS_REASONS, 0) | {"never_seen": len(submit.prompt) - 1},
        "changed_at": None,
        "transferred_tokens": 7,
        "recoveries": 0,
        "timings_ms": {"bootstrap": 0, "waiting": 0, "prefill": 85, "transfer": 0},
    }
    assert rig.series("open_requests") == [0, 0]
    assert rig.decode.aborts == []


def test_replies_fit_the_official_types(rig):
    rig.decode.script = [100, 200]
    chat = ChatCompletion.model_validate(rig.post(CHAT, logprobs=True, top_logprobs=2).json())
    text = Completion.model_validate(rig.post(TEXT, logprobs=2).json())
    assert chat.model == text.model == MODEL
    assert [model.id for model in rig.openai.models.list()] == [MODEL]


def test_the_official_client_rebuilds_a_chat_stream(rig, reference):
    rig.decode.script = reference.encode(WIDE_TEXT)
    messages = [{"role": "user", "content": "Hi"}]
    with rig.openai.chat.completions.stream(model=MODEL, messages=messages) as events:
        message = events.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", WIDE_TEXT)


def test_prompts_are_tokenised_as_transformers_does(rig, reference):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": WIDE_TEXT}]
    rig.create(CHAT, messages=messages)
    for prompt in (WIDE_TEXT, [WIDE_TEXT], [5, 0, VOCAB_SIZE - 1], [[5, 6]]):
        rig.create(TEXT, prompt=prompt)
    assert [list(submit.prompt) for submit in rig.decode.submits] == [
        reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"],
        reference(WIDE_TEXT)["input_ids"],
        reference(WIDE_TEXT)["input_ids"],
        [5, 0, VOCAB_SIZE - 1],
        [5, 6],
    ]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_every_role_takes_text_parts_and_only_a_tool_an_image(rig, reference, role):
    one, two = {"type": "text", "text": "alpha"}, {"type": "text", "text": "beta"}
    for content in ("alpha", [one], [one, two]):
        rig.create(CHAT, messages=[{"role": role, "content": content}])
    string, one_part, two_parts = (list(submit.prompt) for submit in rig.decode.submits)
    assert string == one_part
    assert f"{'<tool_response>' if role == 'tool' else role}\nalpha\nbeta" in reference.decode(
        two_parts
    )

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    reply = rig.post(CHAT, messages=[{"role": role, "content": [one, image]}])
    assert reply.status_code == (200 if role == "tool" else 400)
    assert role == "tool" or "image_url" in reply.json()["error"]["message"]


def test_options_reach_the_workers(rig, path):
    options = {"temperature": 0, "top_p": 0.5, "top_k": 7, "min_p": 0.25}
    rig.create(path, **options, seed=-1, cache_salt="tenant", stop_token_ids=[9], max_tokens=3)
    rig.create(path, top_k=-1, ignore_eos=True, max_tokens=9, max_completion_tokens=1)
    rig.create(path, top_k=2**40, temperature=None, seed=None, stop=None, unheard_of={"a": 1})
    first, second, third = rig.decode.submits

    assert first.sampling == pb.Sampling(**options, seed=2**64 - 1)
    assert (first.cache_salt, first.max_tokens) == ("tenant", 3)
    assert (list(first.stop_token_ids), list(second.stop_token_ids)) == ([END_TOKEN, 9], [])
    assert second.max_tokens == 1
    for submit in (second, third):
        assert submit.sampling == pb.Sampling(temperature=1, top_p=1, seed=submit.sampling.seed)
    assert second.sampling.seed != third.sampling.seed


def test_the_usage_chunk_comes_only_when_asked_for(rig, path):
    rig.decode.script = [100, 200, 300]

    def chunks(**fields):
        *events, done, rest = rig.post(path, stream=True, **fields).text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    for options in (None, {}, {"include_usage": False}):
        assert all(c["choices"] and "usage" not in c for c in chunks(stream_options=options))
    *body, last = chunks(stream_options={"include_usage": True})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in body)
    assert last["choices"] == []
    assert last["usage"] == rig.post(path).json()["usage"]


def test_characters_that_span_tokens_survive_any_cut(rig, reference, path, stream):
    rig.decode.script = script = reference.encode(WIDE_TEXT)
    assert reference.decode(script[:1]) == "\N{REPLACEMENT CHARACTER}"
    for max_tokens in range(1, len(script) + 1):
        choices, _ = rig.ask(path, stream, max_tokens=max_tokens)
        assert joined(choices) == reference.decode(script[:max_tokens])
        assert choices[-1]["finish_reason"] == "length"


def test_a_stream_sends_text_as_it_becomes_safe(rig, reference, background, path):
    rig.decode.script = None
    opening = background(rig.create, path, stream=True, stop=" two four")
    submit = rig.decode.next_submit()
    first, *script = reference.encode("one two鬱 two four")
    rig.decode.output(submit, [first], first=True)
    chunks = opening.result()
    texts = [text_of(next(chunks).to_dict()["choices"][0])]
    for token_id in script:
        rig.decode.output(submit, [token_id])
        texts.append(text_of(next(chunks).to_dict()["choices"][0]))
    assert texts == ["one", "", "", "", " two鬱", "", ""]
    assert list(chunks) == []


def test_a_stop_string_ends_the_request_and_its_count(rig, reference, background, path, stream):
    rig.decode.script = None
    reply = background(rig.ask, path, stream, stop=["never", "wo thr"], return_token_ids=True)
    submit = rig.decode.next_submit()
    script = reference.encode("one two three four five")
    rig.decode.output(submit, script, first=True)
    choices, summary = reply.result()

    assert (joined(choices), choices[-1]["finish_reason"]) == ("one t", "stop")
    assert token_ids(choices) == script[:3]
    assert summary["usage"]["completion_tokens"] == rig.metric("generation_tokens_total") == 3
    wait_until(lambda: rig.decode.aborts == [submit.request_id])
    rig.wait_until_drained()


def test_held_text_is_sent_when_no_stop_string_follows(rig, reference, path, stream):
    rig.decode.script = reference.encode("one two")
    assert joined(rig.ask(path, stream, stop=" two three")[0]) == "one two"


def test_the_first_token_can_end_a_request(rig, reference, path, stream):
    rig.decode.script = script = reference.encode("one two")
    for fields in ({"stop": "one"}, {"stop_token_ids": script[:1]}):
        (choice,), summary = rig.ask(path, stream, **fields)
        assert (text_of(choice), choice["finish_reason"]) == ("", "stop")
        assert summary["usage"]["completion_tokens"] == 1


def test_special_and_unknown_ids_have_no_text(rig, reference, path, stream):
    one, two = reference.encode("one two")
    rig.decode.script = script = [one, END_TOKEN, VOCAB_SIZE - 1, two, VOCAB_SIZE - 1]
    logprobs = True if path == CHAT else 0
    choices, _ = rig.ask(
        path, stream, ignore_eos=True, max_tokens=5, return_token_ids=True, logprobs=logprobs
    )
    assert (joined(choices), token_ids(choices)) == ("one two", script)


def test_chat_logprobs_hold_each_tokens_own_bytes(rig, reference, stream):
    rig.decode.script = script = reference.encode(WIDE_TEXT)
    choices, _ = rig.ask(CHAT, stream, logprobs=True, top_logprobs=3)
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    assert len(entries) == len(script) + 1
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == WIDE_TEXT + "<|im_end|>"
    assert entries[0]["token"] == "\\xe9"
    for entry in entries:
        top = entry.pop("top_logprobs")
        assert top[0] == entry
        assert [candidate["logprob"] for candidate in top] == [-0.5, -1.5, -2.5]


def test_text_logprobs_list_the_sampled_token(rig, reference, stream):
    rig.decode.script = reference.encode("one two three")
    choices, _ = rig.ask(TEXT, stream, logprobs=0, max_tokens=3)
    merged = {
        name: [item for choice in choices for item in choice["logprobs"][name]]
        for name in choices[0]["logprobs"]
    }
    assert merged == {
        "tokens": ["one", " two", " three"],
        "token_logprobs": [-0.5] * 3,
        "top_logprobs": [{"one": -0.5}, {" two": -0.5}, {" three": -0.5}],
        "text_offset": [0, 3, 7],
    }


def test_logprobs_are_finite(rig, background, path):
    rig.decode.script = None
    reply = background(rig.post, path, logprobs=True if path == CHAT else 1)
    token = pb.Token(id=100, logprob=math.nan, top_ids=[200], top_logprobs=[-math.inf])
    rig.decode.output(rig.decode.next_submit(), first=True, tokens=[token], finish=pb.LENGTH)
    json.loads(reply.result().text, parse_constant=pytest.fail)
    assert "-9999.0" in reply.result().text
