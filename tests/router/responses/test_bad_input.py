import json

import openai
import pytest

from router.api.bounds import MAX_CONTENT_PARTS, MAX_MESSAGES, MAX_TOOLS
from router.api.json_body import MAX_JSON_NODES
from router.http.body import MAX_BODY_BYTES
from router.openai.responses.requests import REFUSED_OPTIONS, ResponsesBody
from tests.router.responses.client import NOW_TOOL, PATCH_TOOL, PATH, ROOM_TOKENS, WEATHER_TOOL
from tests.router.rig import MODEL

USER = {"role": "user", "content": "Hi"}
TEXT = {"type": "input_text", "text": "a"}
CALL = {"type": "function_call", "call_id": "a", "name": "now", "arguments": "{}"}
SPACE = {"type": "namespace", "name": "n", "description": "", "tools": [NOW_TOOL]}
MANY_TOOLS = [NOW_TOOL | {"name": f"t{number}"} for number in range(MAX_TOOLS)]
SCHEMA = {"type": "json_schema", "name": "a", "schema": {"type": "object"}}

# The second item, and the path within it of what is wrong.
BAD_ITEMS = [
    ("Hi", ""),
    ({"type": 5}, ".type"),
    ({"type": "unheard_of"}, ".type"),
    ({"type": "compaction", "encrypted_content": "x"}, ".type"),
    ({"type": "local_shell_call"}, ".type"),
    ({"content": "Hi"}, ".role"),
    (USER | {"role": "tool"}, ".role"),
    ({"role": "user"}, ".content"),
    (USER | {"content": 5}, ".content"),
    (USER | {"content": ["Hi"]}, ".content[0]"),
    (USER | {"content": [{"type": "input_text"}]}, ".content[0]"),
    (USER | {"content": [{"type": "unheard_of"}]}, ".content[0]"),
    (USER | {"content": [TEXT, {"type": "input_image", "image_url": "x"}]}, ".content[1]"),
    (USER | {"content": [TEXT | {"text": 5}]}, ".content[0].text"),
    (CALL | {"call_id": None}, ".call_id"),
    (CALL | {"name": 5}, ".name"),
    (CALL | {"namespace": []}, ".namespace"),
    ({"type": "custom_tool_call", "call_id": "a", "name": "p", "input": {}}, ".input"),
    ({"type": "function_call_output", "call_id": "a"}, ".output"),
    ({"type": "function_call_output", "output": {"a": 1}}, ".output"),
    ({"type": "reasoning", "summary": 5}, ".summary"),
    ({"type": "additional_tools", "tools": [NOW_TOOL, NOW_TOOL]}, ".tools[1]"),
]
BAD_TOOLS = [
    ({"name": "a"}, ".type"),
    ({"type": "funtion"}, ".type"),
    ({"type": "local_shell"}, ".type"),
    ({"type": "shell"}, ""),
    (NOW_TOOL, ""),
    ({"type": "function", "function": {"name": "a"}}, ".name"),
    (WEATHER_TOOL | {"name": "a b"}, ".name"),
    (WEATHER_TOOL | {"parameters": {"type": "array"}}, ".parameters"),
    (WEATHER_TOOL | {"strict": "yes"}, ".strict"),
    (PATCH_TOOL | {"format": {"type": "grammar"}}, ".format"),
    (SPACE | {"tools": [SPACE]}, ".tools[0].type"),
    (SPACE | {"tools": [NOW_TOOL, NOW_TOOL]}, ".tools[1]"),
    (SPACE | {"tools": MANY_TOOLS}, f".tools[{MAX_TOOLS - 1}]"),
]
BAD_FIELDS = [
    ({"input": None}, "input"),
    ({"input": []}, "input"),
    ({"input": [USER] * (MAX_MESSAGES + 1)}, "input"),
    ({"input": [USER | {"content": [TEXT] * (MAX_CONTENT_PARTS // 2 + 1)}] * 2}, "input"),
    ({"tools": [*MANY_TOOLS, NOW_TOOL]}, "tools"),
    ({"tools": [WEATHER_TOOL | {"parameters": {"maximum": float("inf")}}]}, "tools"),
    ({"tool_choice": "any"}, "tool_choice"),
    ({"tool_choice": "required", "tools": [{"type": "web_search"}]}, "tool_choice"),
    ({"tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
    ({"tool_choice": {"type": "function"}}, "tool_choice"),
    ({"tool_choice": {"type": "function", "name": "then"}, "tools": [NOW_TOOL]}, "tool_choice"),
    ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
    ({"text": {"format": {"type": "xml"}}}, "text.format.type"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format"),
    ({"text": {"format": SCHEMA | {"schema": {"$ref": "other.json"}}}}, "text.format"),
    ({"text": {"format": SCHEMA}, "regex": "a+"}, "regex"),
    ({"tools": [NOW_TOOL], "tool_choice": "required", "regex": "a+"}, "regex"),
    ({"reasoning": {"effort": "great"}}, "reasoning.effort"),
    ({"reasoning": {"summary": "short"}}, "reasoning.summary"),
    ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    ({"include": [5]}, "include[0]"),
    ({"include": ["message.output_text.logprobs"]}, "include"),
    ({"metadata": {"a": "b" * 513}}, "metadata.a"),
    ({"metadata": {"a" * 65: "b"}}, "metadata"),
    ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"temperature": 3}, "temperature"),
    ({"n": 2}, "n"),
    ({"prompt_logprobs": 1}, "prompt_logprobs"),
    ({"return_token_ids": True}, "return_token_ids"),
    ({"priority": 1}, "priority"),
]


def refusal(rig, **fields):
    seen = len(rig.decode.submits)
    reply = rig.respond(**fields)
    assert reply.status_code == 400, f"{fields}"[:200]
    assert len(rig.decode.submits) == seen
    return reply.json()["error"]


def test_an_error_names_the_field_at_fault(rig):
    cases = [
        *(({"input": [USER, item]}, f"input[1]{path}") for item, path in BAD_ITEMS),
        *(({"tools": [NOW_TOOL, tool]}, f"tools[1]{path}") for tool, path in BAD_TOOLS),
        *BAD_FIELDS,
    ]
    for fields, param in cases:
        error = refusal(rig, **fields)
        assert error["param"] == param and error["message"].startswith(param), error


def test_every_field_refuses_a_value_of_another_type(rig):
    for name in ResponsesBody.model_fields:
        assert refusal(rig, **{name: -2.5})["param"] == name


def test_an_option_is_refused_unless_it_changes_nothing(rig):
    neutral = {}
    for options in REFUSED_OPTIONS.values():
        for name, values in options.items():
            error = refusal(rig, **{name: "x"})
            assert (error["param"], error["code"]) == (name, "unsupported_parameter")
            neutral[name] = values[0] if values else None
    assert rig.whole(**neutral)["status"] == "completed"


def test_a_request_for_stored_state_is_told_what_to_send(rig):
    with pytest.raises(openai.BadRequestError, match="send all earlier input and output items"):
        rig.openai.responses.create(model=MODEL, input="Hi", previous_response_id="resp_1")
    for reference in ({"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}):
        assert "Send the item itself" in refusal(rig, input=[reference])["message"]


def test_an_overlong_input_gets_its_code_before_any_stream(rig):
    for chars in (ROOM_TOKENS, 1 << 21):
        error = refusal(rig, input="a" * chars, stream=True)
        assert (error["param"], error["code"]) == ("input", "context_length_exceeded")


def test_a_body_is_limited_in_size_and_nesting(rig):
    def status(schema):
        tool = f'{{"type": "function", "name": "a", "parameters": {{"default": {schema}}}}}'
        return rig.http.post(PATH, content=f'{{"input": "Hi", "tools": [{tool}]}}').status_code

    assert status("[" * 190 + "]" * 190) == 200
    assert status("[" * 201 + "]" * 201) == 400
    assert status(json.dumps([[]] * MAX_JSON_NODES)) == 400
    assert status("[") == 400
    too_large = rig.open_socket(PATH, f"Content-Length: {MAX_BODY_BYTES + 1}")
    assert b" 413 " in too_large.recv(100)
    assert rig.respond(model="other").status_code == 404
