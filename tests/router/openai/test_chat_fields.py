"""The fields that only a chat takes, and how its reasoning and calls are written."""

import json

import jsonschema_rs
import pytest

from router.api import preprocess
from router.api.errors import ApiError
from router.api.fields import validated
from router.dispatch.stream import TokenStream
from router.http.openapi import openapi_document
from router.openai.messages import Conversation
from router.openai.requests import ChatBody, parse_body
from router.output_parsing.parser import Segment
from router.output_parsing.plan import OutputPlan
from router.text.chat import omitted_note
from tests.router.rig import CHAT, MODEL
from tests.router.tool_formats import TOOLS

HI = {"role": "user", "content": "Hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CALL = {"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}
CALLING = {"role": "assistant", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "Read"}


def chat_of(**fields):
    body = json.dumps({"messages": [HI]} | fields).encode()
    return parse_body(ChatBody, body, 100, {}).to_request().input


def part(text):
    return {"type": "text", "text": text}


@pytest.fixture
def output(shared_rig, monkeypatch):
    """Has the worker send a token for each list of segments, and a parser give those for it."""
    by_token = []

    class ScriptedParser:
        reasoning_tokens = 0

        def __init__(self, options):
            pass

        def add(self, token_id):
            segments = by_token[token_id - 100]
            self.reasoning_tokens += any(segment.kind == "reasoning" for segment in segments)
            return segments

        def rest(self, is_cut):
            return ()

    def plan(chat, *_):
        return OutputPlan(ScriptedParser, may_call=bool(chat.tools))

    def script(*tokens):
        by_token[:] = [[Segment(*segment) for segment in token] for token in tokens]
        shared_rig.decode.script = list(range(100, 100 + len(tokens)))

    monkeypatch.setattr(preprocess, "plan_output", plan)
    return script


@pytest.fixture
def token_by_token(monkeypatch):
    """A delta for each token, however many have arrived."""
    take = TokenStream.take

    def take_one(stream):
        ids, logprobs = take(stream)
        stream.last_finish = stream.finish or getattr(stream, "last_finish", 0)
        stream._untaken_ids, stream._untaken_logprobs = ids[1:], logprobs[1:]
        stream.finish = 0 if ids[1:] else stream.last_finish
        return ids[:1], logprobs[:1]

    monkeypatch.setattr(TokenStream, "take", take_one)
    monkeypatch.setattr("router.dispatch.cluster.Cluster.resume", lambda *_: None)


def test_each_spelling_of_effort_and_budget_reaches_the_chat():
    processor = b"\x80\x04csglang.srt.sampling.custom_logit_processor\n"
    processor += b"Qwen3ThinkingBudgetLogitProcessor\n."
    sglang = {"custom_logit_processor": json.dumps({"callable": processor.hex()})}
    for fields, effort, budget_tokens in [
        ({}, None, None),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, "medium", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "medium", 9),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "high"}, "high", None),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "none", None),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, "low", None),
        ({"reasoning": {"enabled": False}}, "none", None),
        ({"reasoning": {"max_tokens": 9}, "thinking_token_budget": 5}, None, 5),
        ({"enable_thinking": True, "thinking_budget": 9}, "medium", 9),
        ({"thinking_token_budget": 0}, None, 0),
        ({"thinking_token_budget": -1}, None, None),
        *(({name: 9}, None, 9) for name in ("thinking_budget_tokens", "reasoning_budget")),
        ({"max_thinking_tokens": 9}, None, 9),
        ({"custom_params": {"thinking_budget": 9}} | sglang, None, 9),
    ]:
        chat = chat_of(**fields)
        assert (chat.reasoning_effort, chat.thinking_budget_tokens) == (effort, budget_tokens)


def test_the_last_message_is_continued_or_left_without_a_reply(shared_rig, reference):
    messages = [HI, {"role": "assistant", "content": "Once upon"}]
    for fields in [
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"add_generation_prompt": False},
    ]:
        seen = len(shared_rig.decode.submits)
        shared_rig.post(CHAT, messages=messages, **fields).raise_for_status()
        counted = shared_rig.http.post("/tokenize", json={"messages": messages} | fields)
        expected = reference.apply_chat_template(messages, return_dict=False, **fields)
        assert list(shared_rig.decode.next_submit(seen).prompt) == expected
        assert counted.json()["tokens"] == expected


def test_a_tools_media_becomes_a_note_and_a_users_own_is_refused():
    audio, file = {"type": "input_audio", "input_audio": {}}, {"type": "file", "file": {}}
    caption = "Attached media from tool result:"
    note, ok = omitted_note("image"), {"role": "assistant", "content": "OK"}
    for later, expected in [
        ([RESULT | {"content": [part("Read"), IMAGE]}], f"Read\n{note}"),
        ([RESULT | {"content": [audio, file]}], f"{omitted_note('audio')}\n{omitted_note('file')}"),
        ([RESULT, HI | {"content": [part(caption), IMAGE]}], f"{caption}\n{note}"),
        ([RESULT, HI | {"content": [IMAGE]}, HI | {"content": [IMAGE]}], note),
        ([RESULT, ok, HI | {"content": [part(caption), IMAGE]}], f"{caption}\n{note}"),
    ]:
        assert chat_of(messages=[HI, CALLING, *later]).messages[-1].content == expected
    for earlier in ([], [HI, CALLING, RESULT, ok], [HI, CALLING, RESULT, HI]):
        with pytest.raises(ApiError, match="Only text") as refusal:
            chat_of(messages=[*earlier, HI | {"content": [part("Look"), IMAGE]}])
        assert refusal.value.param == f"messages[{len(earlier)}].content[1].type"


def test_tools_that_a_provider_would_run_are_left_out(shared_rig):
    hosted = [{"type": "web_search_preview"}, {"type": "mcp", "server_label": "a"}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": hosted + TOOLS}}
    chat = chat_of(tools=[hosted[0], TOOLS[0], hosted[1], TOOLS[1]], tool_choice=allowed)
    assert [(t.name, t.param) for t in chat.tools] == [("weather", "tools[1]"), ("now", "tools[3]")]
    assert chat.tool_names == ["weather", "now"]
    usages = [shared_rig.post(CHAT, tools=tools).json()["usage"] for tools in (hosted, [])]
    assert usages[0] == usages[1]
    for bad, param in [({"type": "funktion"}, "tools[2].type"), (None, "tools[2]")]:
        with pytest.raises(ApiError) as refusal:
            validated(Conversation, {"messages": [HI], "tools": [*hosted, bad]})
        assert refusal.value.param == param


def test_reasoning_is_counted_whether_it_is_shown_or_not(shared_rig, output, stream):
    output([("reasoning", "Hm")], [("reasoning", "m")], [("text", "Yes")])
    for fields, expected in [
        ({}, "Hmm"),
        ({"include_reasoning": False}, ""),
        ({"reasoning": {"exclude": True}}, ""),
    ]:
        choices, last = shared_rig.ask(CHAT, stream, **fields)
        said = [choice.get("delta") or choice["message"] for choice in choices]
        assert "".join(each.get("reasoning_content", "") for each in said) == expected
        assert "".join(each["content"] for each in said) == "Yes"
        assert last["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2}


def test_reasoning_stays_in_the_text_unless_it_is_separated(shared_rig, reference, output):
    written = "<think>Hm</think>Yes"
    shared_rig.decode.script = reference.encode(written)
    assert shared_rig.create(CHAT, separate_reasoning=False).choices[0].message.content == written
    for fields in ({"tools": TOOLS}, {"include_reasoning": False}):
        error = shared_rig.post(CHAT, separate_reasoning=False, **fields).json()["error"]
        assert (error["param"], error["code"]) == ("separate_reasoning", "unsupported_parameter")


@pytest.mark.parametrize("is_slow", [False, True], ids=["together", "token-by-token"])
def test_the_official_client_joins_the_pieces_of_calls(shared_rig, output, is_slow, request):
    if is_slow:
        request.getfixturevalue("token_by_token")
    output(
        [("text", "So")],
        [],
        [("call", "weather")],
        [("arguments", '{"city": "Ro')],
        [("arguments", 'me", "unit": "C"}'), ("call_end",), ("call", "now"), ("arguments", "{")],
        [("arguments", "}")],
        [("call_end",)],
        [("text", " done")],
    )
    asked, arguments = {"model": MODEL, "messages": [HI]}, '{"city": "Rome", "unit": "C"}'
    tools = [{"type": "function", "function": tool["function"]} for tool in TOOLS]
    with shared_rig.openai.chat.completions.stream(**asked, tools=tools, n=2) as events:
        choices = events.get_final_completion().choices
    for choice in choices:
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls]
        assert calls == [("weather", arguments), ("now", "{}")]
        assert (choice.message.content, choice.finish_reason) == ("So done", "tool_calls")
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4

    functions = [tool["function"] for tool in TOOLS]
    with shared_rig.openai.chat.completions.stream(**asked, functions=functions) as events:
        (choice,) = events.get_final_completion().choices
    assert choice.message.function_call.to_dict() == {"name": "weather", "arguments": arguments}
    assert choice.finish_reason == "function_call"


def test_a_held_call_sends_no_empty_chunks_and_its_pieces_are_as_described(
    shared_rig, output, token_by_token
):
    def chunks(**fields):
        events = shared_rig.post(CHAT, stream=True, tools=TOOLS, **fields).text.split("\n\n")
        return [json.loads(event.removeprefix("data: ")) for event in events[:-2]]

    output(*[[]] * 9, [("call", "now")], [("arguments", "{}")], [("call_end",)])
    sent = chunks()
    role, begun, more, last = (chunk["choices"][0] for chunk in sent)
    assert role["delta"] == {"role": "assistant", "content": None}
    assert begun["delta"]["tool_calls"][0]["function"] == {"name": "now", "arguments": ""}
    assert more["delta"]["tool_calls"] == [{"index": 0, "function": {"arguments": "{}"}}]
    assert last["finish_reason"] == "tool_calls"
    schema = {"$ref": "#/components/schemas/ChatChunk"}
    schema["components"] = openapi_document()["components"]
    assert all(jsonschema_rs.is_valid(schema, chunk) for chunk in sent)
    assert len(chunks(return_token_ids=True)) == len(chunks(logprobs=True)) == 13

    output([("call", "now"), ("arguments", "{")], [("call", "weather"), ("arguments", "{}")])
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks(parallel_tool_calls=False)]
    assert [call["index"] for delta in deltas for call in delta.get("tool_calls", [])] == [0]
