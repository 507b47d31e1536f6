import json

from router.openai.responses.adapter import ResponsesAdapter
from router.text.chat import omitted_note
from tests.router.responses.client import NOW_TOOL, OSLO, PATCH_TOOL, WEATHER_TOOL, call, thought
from tests.router.rig import CHAT
from tests.router.tool_formats import WEATHER

USER = {"role": "user", "content": "Hi"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def converted(defaults=(), **fields):
    raw = bytearray(json.dumps({"input": "Hi"} | fields).encode())
    return ResponsesAdapter().convert(raw, 1000, dict(defaults))[0]


def messages_of(*items, **fields):
    return converted(input=items, **fields).input.messages


def said(text):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
    }


def reasoned(text):
    return {
        "type": "reasoning",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": text}],
    }


def called(call_id, name="now", **fields):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"} | fields


def result(call_id, output="12:00"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"About {name}", "tools": tools}


def test_the_prompt_is_that_of_the_same_chat(rig):
    parts = [{"type": "input_text", "text": text} for text in ("One", "Two")]
    items = [{"role": "user", "content": parts}, reasoned("Hm"), said("Wait"), called("a")]
    items += [{"type": "web_search_call", "id": "ws"}, called("b"), result("a"), result("b", parts)]
    rig.whole(instructions="Be brief.", input=items, tools=[{"type": "web_search"}, NOW_TOOL])
    prompt = rig.prompt

    calls = [{"id": id_, "function": {"name": "now", "arguments": "{}"}} for id_ in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One\nTwo"},
        {"role": "assistant", "content": "Wait", "reasoning": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "12:00"},
        {"role": "tool", "tool_call_id": "b", "content": "One\nTwo"},
    ]
    tool = {"type": "function", "function": {"name": "now", "description": "The time"}}
    assert rig.post(CHAT, messages=messages, tools=[tool]).status_code == 200
    assert rig.prompt == prompt


def test_each_prompt_extends_the_last_prompt_and_its_output(rig):
    tools = [WEATHER_TOOL, namespace("files", PATCH_TOOL)]
    turns = [
        thought("First é") + "Wait\n" + call("weather", **OSLO) + "\n" + call("weather", **OSLO),
        thought("Second") + call("files__patch", input='+"a"\n'),
        thought("Third") + "Done",
    ]
    # Clients send reasoning back in any one of these.
    for kept, summary in (("content", None), ("summary", "auto"), ("encrypted_content", None)):
        items, known = [USER], ""
        for text in turns:
            rig.say(text)
            asked = {"input": items, "tools": tools, "reasoning": {"summary": summary}}
            reasoning, *output = rig.events(**asked)[-1]["response"]["output"]
            assert rig.prompt.startswith(known)
            known = rig.prompt + text
            items += [{"type": "reasoning", kept: reasoning[kept]}, *output]
            items += [
                result(item["call_id"]) | {"type": f"{item['type']}_output"}
                for item in output
                if "call_id" in item
            ]


def test_later_items_leave_earlier_messages_as_they_were():
    requests = [
        [USER],
        [reasoned("Left by a failed stream")],
        [reasoned("Hm"), called("a"), said("And"), called("b"), result("a"), result("b")],
        [{"role": "developer", "content": "Hurry"}],
        [reasoned("Hm"), said("Left by another")],
        [reasoned("Hm"), said("Done"), USER],
    ]
    items, earlier = [], []
    for added in requests:
        items += added
        messages = messages_of(*items)
        assert messages[: len(earlier)] == earlier
        earlier = messages
    assert [(message.role, message.param) for message in messages] == [
        ("user", "input[0]"),
        ("assistant", "input[1]"),
        ("tool", "input[6]"),
        ("tool", "input[7]"),
        ("developer", "input[8]"),
        ("assistant", "input[9]"),
        ("assistant", "input[11]"),
        ("user", "input[13]"),
    ]


def test_reasoning_is_dropped_if_foreign_or_out_of_context():
    foreign = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAAB"}
    assert [message.role for message in messages_of(USER, foreign, USER)] == ["user", "user"]
    items = USER, reasoned("Old"), said("A"), USER, reasoned("New"), called("a"), result("a")
    for context, kept in (("all_turns", "OldNew"), ("current_turn", "New")):
        messages = messages_of(*items, reasoning={"context": context})
        assert "".join(message.reasoning for message in messages) == kept


def test_a_tools_image_or_file_becomes_a_note():
    output = [{"type": "input_text", "text": "See"}, IMAGE, {"type": "input_file", "file_id": "f"}]
    attached = {"role": "user", "content": [IMAGE]}
    items = USER, called("a"), result("a", output), attached, attached
    *_, in_result, _, after_it = messages_of(*items)
    assert in_result.content == f"See\n{omitted_note('image')}\n{omitted_note('file')}"
    assert after_it.content == omitted_note("image")


def test_namespaced_tools_get_distinct_names_and_their_namespace_back(rig):
    tools = [
        namespace("a", NOW_TOOL, NOW_TOOL | {"name": "b__now"}),
        namespace("a__b", NOW_TOOL),
        namespace("n" * 128, NOW_TOOL, NOW_TOOL | {"name": "then"}),
        NOW_TOOL | {"name": "a__now"},
    ]
    names = [tool.name for tool in converted(tools=tools).input.tools]
    assert len(set(names)) == 6 and max(map(len, names)) == 128
    rig.say("\n".join(map(call, names)))
    output = rig.both(tools=tools)
    assert [(item.get("namespace"), item["name"]) for item in output] == [
        ("a", "now"),
        ("a", "b__now"),
        ("a__b", "now"),
        ("n" * 128, "now"),
        ("n" * 128, "then"),
        (None, "a__now"),
    ]
    assert rig.prompt.count("About a__b") == 1
    assert [each.name for each in messages_of(USER, *output, tools=tools)[1].tool_calls] == names


def test_tools_may_come_in_the_input():
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH_TOOL]}
    tools = converted(input=[added, USER], tools=[{"type": "mcp"}, NOW_TOOL]).input.tools
    assert [(t.name, t.param) for t in tools] == [
        ("now", "tools[1]"),
        ("patch", "input[0].tools[0]"),
    ]


def test_every_form_of_tool_choice(rig):
    tools = [WEATHER_TOOL, PATCH_TOOL, namespace("clock", NOW_TOOL), {"type": "web_search"}]
    allowed = [{"type": "namespace", "name": "clock"}, {"type": "web_search"}, PATCH_TOOL]
    for choice, expected in (
        ("none", ("none", None)),
        ("required", ("required", None)),
        ({"type": "function", "name": "weather"}, ("function", ["weather"])),
        ({"type": "function", "name": "now"}, ("function", ["clock__now"])),
        ({"type": "custom", "name": "patch"}, ("function", ["patch"])),
        (
            {"type": "allowed_tools", "mode": "required", "tools": allowed},
            ("required", ["clock__now", "patch"]),
        ),
    ):
        chat = converted(tools=tools, tool_choice=choice).input
        assert (chat.tool_mode, chat.tool_names) == expected
        assert len(rig.whole(tools=tools, tool_choice=choice)["tools"]) == 3
        assert bool(rig.submit.steering.grammar) == chat.must_call


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(rig):
    loose = WEATHER_TOOL | {"parameters": WEATHER | {"if": {"required": ["city"]}, "then": False}}
    for choice in ("auto", "required"):
        assert rig.whole(tools=[loose], tool_choice=choice)["tools"][0]["strict"] is False
        reply = rig.respond(tools=[loose | {"strict": True}], tool_choice=choice)
        assert reply.status_code == 400 and reply.json()["error"]["param"].startswith("tools")


def test_sampling_fields_reach_the_worker(rig):
    sampling = {"temperature": 0.5, "top_p": 0.25, "top_k": 7, "min_p": 0.125, "seed": 9}
    steering = {"presence_penalty": 0.5, "repetition_penalty": 1.5, "min_tokens": 1}
    others = {"stop": "ll", "cache_salt": "s", "structured_outputs": {"regex": "Hel+o"}}
    (message,) = rig.both(**sampling, **steering, **others)
    submit = rig.submit
    assert {name: getattr(submit.sampling, name) for name in sampling} == sampling
    assert {name: getattr(submit.steering, name) for name in steering} == steering
    assert message["content"][0]["text"] == "He"
    assert submit.cache_salt and "Hel+o" in submit.steering.grammar

    params = converted({"temperature": 0.3, "top_k": 5}, top_k=6).params
    assert (params.temperature, params.top_k) == (0.3, 6)


def test_reasoning_fields_reach_the_template(rig):
    off = {"reasoning": {"effort": "none"}}, {"chat_template_kwargs": {"enable_thinking": False}}
    for fields in (*off, {"reasoning": {"effort": "high"}}):
        rig.whole(**fields)
        assert rig.prompt.endswith("</think>\n\n") == (fields in off)
    assert converted(thinking_token_budget=9).input.thinking_budget_tokens == 9
    rig.whole(input=[USER, said("Once upon")], continue_final_message=True)
    assert rig.prompt.endswith("Once upon")
