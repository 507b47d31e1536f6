import json

import openai
import pydantic

from router.openai.responses.custom_input import CustomInputDecoder, input_of
from router.openai.responses.requests import MAX_ECHOED_CHARS
from tests.router.responses.client import (
    NOW_TOOL,
    OSLO,
    PATCH_TOOL,
    ROOM_TOKENS,
    WEATHER_TOOL,
    call,
    thought,
)
from tests.router.rig import MODEL


class Place(pydantic.BaseModel):
    city: str


def test_a_text_reply_has_its_usage_and_repeats_its_settings(rig):
    rig.say("Grüß dich 🙂")
    rig.decode.report = {"device_cached_tokens": 16}
    settings = {"instructions": "Be brief.", "temperature": 0.5, "metadata": {"run": "7"}}
    (message,) = rig.both(**settings)
    assert (message["type"], message["status"]) == ("message", "completed")

    reply = rig.openai.responses.create(model=MODEL, input="Hi", store=True, **settings)
    assert (reply.status, reply.output_text, reply.store) == ("completed", "Grüß dich 🙂", False)
    assert {name: getattr(reply, name) for name in settings} == settings
    usage = reply.usage
    assert usage.input_tokens == len(rig.submit.prompt)
    assert usage.output_tokens == len(rig.decode.script) == usage.total_tokens - usage.input_tokens
    assert (
        usage.input_tokens_details.cached_tokens == reply.kvrelay["cached_tokens"]["device"] == 16
    )


def test_a_stream_has_every_event_in_order(rig):
    rig.say(thought("Hm") + "Wait\n" + call("weather", **OSLO) + "\n" + call("patch", input="a"))
    events = rig.events(tools=[WEATHER_TOOL, PATCH_TOOL])
    names = [event["type"].removeprefix("response.") for event in events]
    expected = """created in_progress
        output_item.added content_part.added reasoning_text.delta reasoning_text.done
        content_part.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done
        content_part.done output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done
        output_item.done
        output_item.added custom_tool_call_input.delta custom_tool_call_input.done output_item.done
        completed"""
    assert [a for a, b in zip(names, [*names[1:], ""], strict=True) if a != b] == expected.split()
    assert "kvrelay" in events[-1]["response"]


def test_parallel_calls_are_items_of_their_own(rig):
    rig.say(call("weather", **OSLO) + "\n" + call("now"))
    first, second = rig.both(tools=[WEATHER_TOOL, NOW_TOOL])
    assert (first["name"], json.loads(first["arguments"])) == ("weather", OSLO)
    assert (second["name"], second["arguments"]) == ("now", "{}")
    assert first["call_id"] != second["call_id"]
    (only,) = rig.both(tools=[WEATHER_TOOL, NOW_TOOL], parallel_tool_calls=False)
    assert only["name"] == "weather"


def test_reasoning_is_content_or_a_summary_or_left_out(rig):
    rig.say(thought("Let me see") + "Hello")
    reasoning, _ = rig.both()
    assert (reasoning["content"][0]["text"].strip(), reasoning["summary"]) == ("Let me see", [])
    summarised, _ = rig.both(reasoning={"summary": "auto"})
    assert summarised["summary"][0]["text"].strip() == "Let me see"
    assert "content" not in summarised
    assert [item["type"] for item in rig.both(include_reasoning=False)] == ["message"]
    usage = rig.whole()["usage"]
    assert len("Let me see") < usage["output_tokens_details"]["reasoning_tokens"]
    assert usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]


def test_an_empty_answer_is_an_empty_message(rig):
    rig.say("")
    (message,) = rig.both()
    assert message["content"][0]["text"] == ""


def test_the_sdk_parses_answers_and_arguments(rig):
    asked = {"model": MODEL, "input": "Where?"}
    rig.say(thought("Hm") + '{"city": "Oslo"}')
    assert rig.openai.responses.parse(**asked, text_format=Place).output_parsed.city == "Oslo"
    assert '"city"' in rig.submit.steering.grammar
    with rig.openai.responses.stream(**asked, text_format=Place) as stream:
        assert stream.get_final_response().output_parsed.city == "Oslo"
    rig.say(call("Place", city="Oslo"))
    with rig.openai.responses.stream(
        **asked, tools=[openai.pydantic_function_tool(Place)]
    ) as stream:
        assert stream.get_final_response().output[0].parsed_arguments == Place(city="Oslo")


def test_a_custom_tool_gets_its_raw_text(rig):
    text = '*** Begin\n+say("é \\ 🙂")\n'
    rig.say(call("patch", input=text))
    (item,) = rig.both(tools=[PATCH_TOOL])
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", text)
    assert "start: BEGIN HUNK+ END" in rig.prompt
    rig.say(call("patch", diff=text))
    assert rig.both(tools=[PATCH_TOOL])[0]["input"] == text


def test_custom_input_is_decoded_at_every_split():
    text = 'a"\\u\n\té🙂/' * 2
    for arguments in (json.dumps({"input": text}, ensure_ascii=is_ascii) for is_ascii in (0, 1)):
        for size in range(1, len(arguments) + 1):
            decoder = CustomInputDecoder()
            pieces = [
                decoder.add(arguments[at : at + size]) for at in range(0, len(arguments), size)
            ]
            assert "".join(pieces) == text
    assert input_of('{"input": "rm -r /tmp/') is None
    assert input_of('{"a": 1, "b": 2}') == '{"a": 1, "b": 2}'
    assert input_of("{}") == ""


def test_a_limit_leaves_the_response_incomplete(rig):
    (message,) = rig.both(max_output_tokens=3)
    assert (message["status"], message["content"][0]["text"]) == ("incomplete", "Hel")
    last = rig.events(max_output_tokens=3)[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_an_oversized_limit_is_cut_to_what_fits(rig):
    assert rig.whole(max_output_tokens=10**9)["status"] == "completed"
    assert rig.submit.max_tokens == ROOM_TOKENS - len(rig.submit.prompt)


def test_arguments_and_custom_input_stream_as_they_are_written(rig, background):
    for tool, text in (
        (WEATHER_TOOL, call("weather", **OSLO)),
        (PATCH_TOOL, call("patch", input="Oslo")),
    ):
        rig.decode.script, seen = None, len(rig.decode.submits)
        opening = background(
            rig.openai.responses.create, model=MODEL, input="Hi", tools=[tool], stream=True
        )
        submit = rig.decode.next_submit(seen)
        rig.decode.output(submit, rig.tokens(text.partition("lo")[0]), first=True)
        with opening.result() as stream:
            assert next(event for event in stream if event.type.endswith("delta")).delta.endswith(
                "Os"
            )


def test_a_cut_call_is_never_done(rig):
    for tool, text in (
        (WEATHER_TOOL, call("weather", **OSLO)),
        (PATCH_TOOL, call("patch", input="Oslo")),
    ):
        rig.say(text)
        asked = {"tools": [tool], "max_output_tokens": len(rig.tokens(text.partition("lo")[0]))}
        events = rig.events(**asked)
        assert not [event for event in events if event["type"].endswith(".done")]
        assert events[-1]["type"] == "response.incomplete"
        (item,) = events[-1]["response"]["output"]
        assert (item["name"], item["status"], item.get("input", "")) == (
            tool["name"],
            "incomplete",
            "",
        )
        whole = rig.whole(**asked)
        assert whole["status"] == "incomplete"
        assert not [item for item in whole["output"] if "call_id" in item]


def test_a_malformed_call_reaches_its_client_but_cannot_be_run(rig):
    rig.say('<tool_call>\n{"name": "patch", "arguments": {"input": "rm -r /tmp/')
    *_, done, last = rig.events(tools=[PATCH_TOOL])
    assert (done["item"]["status"], done["item"]["input"]) == ("incomplete", "")
    assert (last["type"], last["response"]["output"]) == ("response.completed", [done["item"]])


def test_a_response_does_not_repeat_a_huge_field(rig):
    unused = {"type": "namespace", "name": "n", "description": "a" * MAX_ECHOED_CHARS, "tools": []}
    assert rig.whole(tools=[unused])["tools"] == []
    assert rig.whole(tools=[unused | {"description": "a"}])["tools"][0]["description"] == "a"
