"""What a body's fields become in the prompt, and in what the workers are sent."""

import base64
import json

import pytest

from router.anthropic.adapter import MessagesAdapter
from router.api.encoded_reasoning import decode_reasoning, encode_reasoning
from router.text.chat import omitted_note
from tests.router.anthropic.rig import (
    ADAPTIVE,
    CITY,
    HI,
    IMAGE,
    NOW,
    PDF,
    WEATHER,
    assistant,
    body,
    result,
    text,
    use,
    user,
    written_call,
)
from tests.router.rig import CHAT, MODEL

CACHED = {"cache_control": {"type": "ephemeral"}}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}


def converted(defaults=(), **fields):
    raw = bytearray(json.dumps(body(**fields)).encode())
    return MessagesAdapter().convert(raw, 4096, dict(defaults))[0]


def chat(**fields):
    return converted(**fields).input


def turns(*messages):
    return [(m.role, m.content, m.param) for m in chat(messages=list(messages)).messages]


def test_the_prompt_is_that_of_the_same_chat_completion_and_is_what_is_counted(rig):
    thinking = {"type": "thinking", "thinking": "Ask.", "signature": "x"}
    fields = {
        "system": [text("Be"), text("brief.", **CACHED)],
        "tools": [WEATHER | CACHED, WEB_SEARCH],
        "thinking": ADAPTIVE,
        "messages": [
            HI,
            assistant(thinking, text("Wait."), use("a", "weather", city="é"), use("b", "weather")),
            user(result("a", "Rain"), result("b", [text("Sun")])),
        ],
    }
    prompt = list(rig.submit(**fields).prompt)
    calls = [
        {"id": call_id, "function": {"name": "weather", "arguments": arguments}}
        for call_id, arguments in (("a", '{"city": "é"}'), ("b", "{}"))
    ]
    function = {"name": "weather", "description": "The forecast", "parameters": CITY}
    seen = len(rig.decode.submits)
    rig.create(
        CHAT,
        tools=[{"type": "function", "function": function}],
        messages=[
            {"role": "system", "content": "Be\nbrief."},
            HI,
            {"role": "assistant", "content": "Wait.", "reasoning": "Ask.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "Rain"},
            {"role": "tool", "tool_call_id": "b", "content": "Sun"},
        ],
    )
    assert prompt == list(rig.decode.next_submit(seen).prompt)
    for api in (rig.client.messages, rig.client.beta.messages):
        assert api.count_tokens(model=MODEL, **fields).input_tokens == len(prompt)


def test_counting_goes_past_the_context(rig):
    def count(content):
        return rig.client.messages.count_tokens(model=MODEL, messages=[user(text(content))])

    assert count("a" * 9001).input_tokens == count("a").input_tokens + 9000


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_each_turn_extends_the_last_prompt_and_its_output(rig, stream, display):
    """As Claude Code does, it varies a billing line, and moves `cache_control` to the end."""
    messages, extended = [HI, {"role": "system", "content": "In a shell."}], ""
    for turn in range(3):
        calls = f"{written_call('weather', city='é')}\n{written_call('now')}"
        rig.say(output := f"<think>\nStep {turn} é\n</think>\n\nWait.\n{calls}")
        *earlier, last = messages
        fields = {
            "system": [text(f"x-anthropic-billing-header: cch={turn};"), text("Be brief.")],
            "tools": [WEATHER, dict(reversed(NOW.items())) | CACHED] if turn else [WEATHER, NOW],
            "messages": [*earlier, last | {"content": [text(last["content"], **CACHED)]}],
            "thinking": ADAPTIVE | {"display": display},
            "metadata": {"user_id": str(turn)},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        prompt = rig.prompt(**fields)
        assert prompt.startswith(extended)
        extended = prompt + output
        thinking, *_ = content = rig.message(stream, **fields).content
        assert thinking.thinking == ("" if display == "omitted" else f"Step {turn} é")
        messages += [
            assistant(*content),
            user(*(result(block.id, "Done") for block in content if block.type == "tool_use")),
            {"role": "system", "content": f"{9 - turn} turns are left."},
        ]
    assert "Step 1 é" in prompt and prompt.index("9 turns") < prompt.index("Step 1")


def test_a_foreign_or_damaged_signature_is_ignored():
    own = encode_reasoning("Step é")
    assert decode_reasoning(own) == "Step é"
    changed = [own[:i] + ("A" if own[i] != "A" else "B") + own[i + 1 :] for i in range(20)]
    foreign = ["", "é", "not base64", base64.b64encode(bytes(range(256))).decode()]
    for signature in [*changed, *foreign, *(own[:size] for size in range(len(own)))]:
        block = {"type": "thinking", "thinking": "", "signature": signature}
        assert chat(messages=[HI, assistant(block, text("a")), HI]).messages[1].reasoning == ""


def test_results_become_text_and_come_before_the_rest_of_their_message():
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    found = {"type": "search_result", "source": "url", "title": "Page", "content": [text("Hit")]}
    nested = {"type": "content", "content": [text("Part"), IMAGE]}
    for content, more, expected in [
        (None, {}, ""),
        ("No such file", {"is_error": True}, "Error: No such file"),
        ([text("error 5")], {"is_error": True}, "error 5"),
        ([text("See"), IMAGE, PDF], {}, f"See\n{omitted_note('image')}\n{omitted_note('PDF')}"),
        ([{"type": "document", "title": "Doc", "source": source}], {}, "Doc\nBody"),
        ([{"type": "document", "source": nested}], {}, f"Part\n{omitted_note('image')}"),
        ([found], {}, "Page\nurl\nHit"),
    ]:
        assert turns(user(text("And"), result("a", content, **more), IMAGE)) == [
            ("tool", expected, "messages[0].content[1]"),
            ("user", f"And\n{omitted_note('image')}", "messages[0]"),
        ]


def test_a_reply_in_several_messages_is_one_turn_without_what_a_provider_ran():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "error"}}
    hidden = {"type": "redacted_thinking", "data": "AAAA"}
    pieces = [assistant(hidden, search, found, text("It ")), assistant(text("is."), use("a"))]
    assert turns(HI, *pieces) == [
        ("user", "Hi", "messages[0]"),
        ("assistant", "It is.", "messages[1]"),
    ]
    whole = chat(messages=[HI, *pieces])
    assert [call.id for call in whole.messages[1].tool_calls] == ["a"]
    assert not whole.continue_final_message


def test_a_system_message_may_last_for_one_turn():
    brief = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert [role for role, *_ in turns(HI, brief)] == ["user", "system"]
    assert [role for role, *_ in turns(HI, brief, HI)] == ["user", "user"]


def test_anthropics_client_tools_get_schemas_and_its_server_tools_are_left_out():
    tools = chat(
        tools=[
            WEB_SEARCH,
            {"type": "bash_20250124", "name": "bash"},
            {"type": "mcp_toolset", "mcp_server_name": "a"},
            {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
            {"type": "memory_20250818", "name": "memory"},
            WEATHER | {"strict": True, "input_examples": [{"city": "é"}]},
        ]
    ).tools
    assert [tool.param for tool in tools] == [f"tools[{index}]" for index in (1, 3, 4, 5)]
    assert all("command" in tool.parameters["properties"] for tool in tools[:3])
    assert [tool.strict for tool in tools] == [False, False, False, True]
    assert tools[3].for_template["function"]["description"].endswith('{"city": "é"}')


def test_a_deferred_tool_can_be_called_once_it_is_referred_to():
    def callable_names(*messages, tools=(), **fields):
        tools = [WEATHER | {"defer_loading": True}, NOW, *tools]
        request = chat(messages=[HI, *messages], tools=tools, **fields)
        return [tool.name for tool in request.callable_tools()]

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    references = [{"type": "tool_reference", "tool_name": name} for name in ("gone", "weather")]
    search = {"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"}
    defined = change("addition", type="tool_definition", definition=NOW | {"name": "new"})
    assert callable_names() == ["now"]
    assert callable_names(user(result("a", references))) == ["now", "weather"]
    assert callable_names(tools=[search]) == ["weather", "now"]
    assert callable_names(tool_choice={"type": "tool", "name": "weather"}) == ["weather"]
    added = change("addition", type="tool_reference", name="weather")
    removed = change("removal", type="tool_reference", name="now")
    assert callable_names(added, defined, removed) == ["weather", "new"]


def test_loading_a_tool_extends_the_prompt(rig):
    rig.say(written_call("weather", city="Paris"))
    assert rig.message(tools=[NOW]).stop_reason == "end_turn"
    references = [{"type": "tool_reference", "tool_name": "weather"}] * 2
    fields = {
        "tools": [WEATHER | {"defer_loading": True}, NOW],
        "messages": [HI, assistant(use("a")), user(result("a", references))],
        "thinking": ADAPTIVE,
    }
    earlier, later = rig.prompt(tools=[NOW], thinking=ADAPTIVE), rig.prompt(**fields)
    assert later.startswith(earlier) and later.count(json.dumps(CITY)) == 1
    assert rig.message(**fields).content[0].input == {"city": "Paris"}


def test_tool_choice_picks_the_grammar_and_leaves_the_prompt(rig):
    prompts = set()
    for choice, forced in [
        ({"type": "auto"}, []),
        ({"type": "none"}, []),
        ({"type": "any"}, ["weather", "now"]),
        ({"type": "tool", "name": "now"}, ["now"]),
    ]:
        submit = rig.submit(tools=[WEATHER, NOW], tool_choice=choice)
        assert [name for name in ("weather", "now") if name in submit.steering.grammar] == forced
        prompts.add(tuple(submit.prompt))
    assert len(prompts) == 1
    rig.say(written_call("now"))
    assert rig.message(tools=[NOW], tool_choice={"type": "none"}).stop_reason == "end_turn"


def test_thinking_is_off_unless_it_is_asked_for(rig):
    low, enabled = {"effort": "low"}, {"type": "enabled", "budget_tokens": 998}
    later = [HI, {"role": "system", "output_config": {"effort": "max"}}]
    for fields, effort in [
        ({}, "none"),
        ({"output_config": low}, "none"),
        ({"thinking": {"type": "disabled"}, "output_config": low}, "none"),
        ({"thinking": enabled}, "high"),
        ({"thinking": ADAPTIVE, "output_config": low}, "low"),
        ({"thinking": ADAPTIVE, "output_config": low, "messages": later}, "max"),
    ]:
        assert chat(**fields).reasoning_effort == effort
        assert ("</think>" in rig.prompt(**fields)) == (effort == "none")
    assert "</think>" not in rig.prompt(chat_template_kwargs={"enable_thinking": True})


def test_only_a_budget_that_leaves_room_for_an_answer_is_kept():
    for budget, kept in [(500, 500), (998, None), (5000, None)]:
        thinking = {"type": "enabled", "budget_tokens": budget}
        assert chat(thinking=thinking).thinking_budget_tokens == kept


def test_sampling_fields_reach_the_worker_and_replace_the_models_defaults(rig):
    fields = {"temperature": 0.5, "top_p": 0.25, "top_k": 7, "min_p": 0.125, "seed": 3}
    submit = rig.submit(**fields, repetition_penalty=1.5, cache_salt="a", service_tier="auto")
    assert {name: getattr(submit.sampling, name) for name in fields} == fields
    assert (submit.steering.repetition_penalty, submit.cache_salt) == (1.5, "a")
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.9}
    params = converted(defaults, temperature=0, top_k=None, priority=-2).params
    assert (params.temperature, params.top_k, params.top_p, params.priority) == (0, 20, 0.9, -2)


def test_a_schema_may_be_in_either_place():
    given = {"type": "json_schema", "schema": CITY}
    newer, older = chat(output_config={"format": given}), chat(output_format=given)
    assert newer.output_constraint == ((CITY, True), "output_config.format")
    assert older.output_constraint == ((CITY, True), "output_format")
