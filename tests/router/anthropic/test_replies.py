"""Replies, whole and streamed, as Anthropic's client reads them."""

from itertools import groupby

import anthropic
import pydantic

from router.anthropic import replies
from router.http import connection
from tests.router.anthropic.rig import (
    ADAPTIVE,
    HI,
    MESSAGES,
    NOW,
    WEATHER,
    assistant,
    body,
    events_in,
    text,
    written_call,
)
from tests.router.rig import END_TOKEN, MODEL
from wire import relay_pb2 as pb

THINKS = "<think>\nRain, or not? é\n</think>\n\n"
TWO_CALLS = f"{written_call('weather', city='Zürich 😀')}\n{written_call('now')}"


def blocks_of(message):
    shown = {"text": ["text"], "thinking": ["thinking"], "tool_use": ["name", "input"]}
    return [tuple(getattr(block, name) for name in shown[block.type]) for block in message.content]


def test_a_stream_adds_up_to_the_whole_reply(rig):
    calls = [("weather", {"city": "Zürich 😀"}), ("now", {})]
    tricky = 'a "b" \\ \u2028 é\n\ndata: x'
    for output, fields, blocks, stop in [
        (tricky, {}, [(tricky,)], ("end_turn", None)),
        ("", {}, [], ("end_turn", None)),
        ("abcdef", {"max_tokens": 3}, [("abc",)], ("max_tokens", None)),
        ("abc", {"max_tokens": 0}, [], ("max_tokens", None)),
        (
            "one END two",
            {"stop_sequences": ["", "x", "END"]},
            [("one ",)],
            ("stop_sequence", "END"),
        ),
        (
            f"{THINKS}No.",
            {"thinking": ADAPTIVE},
            [("Rain, or not? é",), ("No.",)],
            ("end_turn", None),
        ),
        (THINKS, {"thinking": ADAPTIVE, "max_tokens": 6}, [("Rain",)], ("max_tokens", None)),
        (f"Wait.\n{TWO_CALLS}", {}, [("Wait.",), *calls], ("tool_use", None)),
        (
            TWO_CALLS,
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            calls[:1],
            ("tool_use", None),
        ),
    ]:
        rig.say(output)
        fields["tools"] = [WEATHER, NOW]
        whole, streamed = rig.message(**fields), rig.message(stream=True, **fields)
        for message in (whole, streamed):
            assert blocks_of(message) == blocks
            assert (message.stop_reason, message.stop_sequence) == stop
            assert (message.model, message.role) == (MODEL, "assistant")
            ids = [block.id for block in message.content if block.type == "tool_use"]
            assert len(set(ids)) == len(ids)
        assert whole.usage.to_dict() == streamed.usage.to_dict()


def test_replies_have_the_documented_fields_and_the_clients_types(rig):
    rig.say(f"{THINKS}Wait.\n{TWO_CALLS}")
    fields = {"tools": [WEATHER, NOW], "thinking": ADAPTIVE}
    reply = rig.http.post(f"{MESSAGES}?beta=true", json=body(**fields))
    assert reply.text.isascii()
    pydantic.TypeAdapter(replies.MessagesReply).validate_json(reply.text, strict=True)
    anthropic.types.Message.model_validate(reply.json())
    anthropic.types.beta.BetaMessage.model_validate(reply.json())

    events = rig.events(**fields)
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    steps = [(e["type"].removeprefix("content_block_"), e.get("index")) for e in events]
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *((kind, index) for index in range(4) for kind in ("start", "delta", "stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_usage_splits_the_prompt_into_hits_and_the_rest(rig):
    rig.say(f"{THINKS}No.")
    rig.decode.report = {"device_cached_tokens": 16, "host_cached_tokens": 32}
    fields = {"thinking": ADAPTIVE, "system": "Be brief. " * 9}
    prompt_tokens = len(rig.submit(**fields).prompt)
    whole, (first, *_, last, _) = rig.message(**fields).to_dict(), rig.events(**fields)
    for usage in (whole["usage"], first["message"]["usage"], last["usage"]):
        assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (48, prompt_tokens - 48)
    for final in (whole, last):
        assert final["usage"]["output_tokens"] == len(rig.decode.script) + 1
        thinking_tokens = final["usage"]["output_tokens_details"]["thinking_tokens"]
        assert len(rig.encode(THINKS.strip())) <= thinking_tokens <= len(rig.encode(THINKS))
        assert final["kvrelay"]["cached_tokens"] == {"device": 16, "host": 32, "store": 0}


def test_an_oversized_max_tokens_is_cut_to_what_fits(rig):
    rig.say("")
    seen = len(rig.decode.submits)
    for asked in (32_000, 10**30):
        assert rig.http.post(MESSAGES, json=body(max_tokens=asked)).status_code == 200
    rig.decode.next_submit(seen + 1)
    assert {len(s.prompt) + s.max_tokens for s in rig.decode.submits[seen:]} == {4096}


def test_a_prefill_is_continued(rig, stream):
    rig.say(" Paris")
    messages = [HI, assistant(text("It is"))]
    assert rig.prompt(messages=messages).endswith("It is")
    assert blocks_of(rig.message(stream, messages=messages)) == [(" Paris",)]
    assert rig.prompt(messages=[HI, assistant(text(""))]) == rig.prompt()


def test_a_call_that_is_cut_short_is_closed_and_not_to_be_run(rig):
    rig.say(written_call("weather", city="Zürich"))
    fields = {"tools": [WEATHER], "max_tokens": len(rig.decode.script) - 8}
    *_, stop, last, _ = rig.events(**fields)
    assert (stop["type"], last["delta"]["stop_reason"]) == ("content_block_stop", "max_tokens")
    assert [block.type for block in rig.message(**fields).content] == ["text"]


def test_the_client_parses_structured_output(rig):
    class Answer(pydantic.BaseModel):
        city: str

    rig.say('{"city": "Paris"}')
    seen = len(rig.decode.submits)
    message = rig.client.messages.parse(**body(), output_format=Answer)
    assert message.parsed_output == Answer(city="Paris")
    assert '"city"' in rig.decode.next_submit(seen).steering.grammar


def test_arguments_stream_and_go_on_after_a_lost_worker(rig, background):
    output = rig.encode(THINKS + written_call("weather", city="Zürich"))
    rig.decode.script, seen, cut = None, len(rig.decode.submits), len(output) - 10
    fields = body(tools=[WEATHER], thinking=ADAPTIVE | {"display": "omitted"})
    opening = background(rig.client.messages.stream(**fields).__enter__)
    first = rig.decode.next_submit(seen)
    rig.decode.output(first, output[:cut], first=True)
    with opening.result() as events:
        next(event for event in events if event.type == "input_json")
        rig.decode.restart()
        second = rig.decode.next_submit(seen + 1)
        rest = [*output[cut:], END_TOKEN]
        rig.decode.output(second, rest, first=True, finish=pb.STOP)
        (last,) = (event for event in events if event.type == "message_delta")
        message = events.get_final_message()
    assert blocks_of(message) == [("",), ("weather", {"city": "Zürich"})]
    assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", len(output) + 1)
    assert message.usage.input_tokens == len(first.prompt)
    assert last.kvrelay["recoveries"] == 1


def test_pings_may_come_before_the_message_starts(rig, monkeypatch):
    monkeypatch.setattr(connection, "KEEPALIVE_INTERVAL_S", 0.01)
    rig.decode.script, seen = None, len(rig.decode.submits)
    # Neither returns until its headers come, and only a ping can bring them.
    with rig.http.stream("POST", MESSAGES, json=body(stream=True)) as raw:
        with rig.client.messages.stream(**body()) as events:
            for index in (seen, seen + 1):
                output = [*rig.encode("Hi"), END_TOKEN]
                rig.decode.output(rig.decode.next_submit(index), output, first=True, finish=pb.STOP)
            assert events.get_final_text() == "Hi"
        assert events_in(raw.read().decode())[0] == {"type": "ping"}
