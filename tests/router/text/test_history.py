"""What each kind of template gets in place of a history that it cannot show."""

import pytest
import transformers

from router.api.errors import ApiError
from router.text.chat import ChatMessage, ChatToolCall
from tests.router.templates import published, tokenizer_for
from tests.router.text.chats import READ, answer, call, result, system, text, tokens, tool, user

HI = user("Hi")
STEP = [answer("", call("a", "A"), call("b", "B")), result("a", "RA"), result("b", "RB")]


def markers(tokenizer, *messages, **fields):
    names = {token_id: name for name, token_id in tokenizer.added_token_ids.items()}
    return [names[i] for i in tokens(tokenizer, *messages, **fields) if i in names]


def transformers_tokens(tokenizer, messages, **options):
    def written(message):
        calls = [
            {"id": c.id, "function": {"name": c.name, "arguments": {"path": "?"}}}
            for c in message.tool_calls
        ]
        fields = {
            "reasoning_content": message.reasoning,
            "tool_call_id": message.tool_call_id,
            "tool_calls": calls,
        }
        present = {key: value for key, value in fields.items() if value}
        return {"role": message.role, "content": message.content} | present

    reference = transformers.AutoTokenizer.from_pretrained(tokenizer.folder)
    return reference.apply_chat_template(list(map(written, messages)), return_dict=False, **options)


def test_a_history_that_the_template_shows_keeps_transformers_tokens():
    step = [answer("", call("123456789"), reasoning="Hm."), result("123456789", "R")]
    plain = [system("S"), HI, *step, answer("A", reasoning="So."), HI]
    later = [
        system("S"),
        system("T"),
        HI,
        system("U"),
        *step,
        system("V"),
        answer("A"),
        system("W"),
    ]
    for name, messages, tools in (
        *((name, plain, [READ]) for name in ("gptoss", "qwen3_8", "mistral_medium_3_5")),
        *((name, later, [READ]) for name in ("qwen3", "glm5_3", "gemma4_v10", "llama3_1")),
        ("llama3_1", [system("S"), answer("Welcome."), HI], []),
        ("qwen3_6", [answer("Welcome."), HI], [READ]),
        ("olmo3_instruct", [system("S"), HI, answer("A"), system("T"), HI], []),
        ("gemma3", [system("S"), HI, answer("A"), HI], []),
        ("smollm3", [system("S"), HI], [READ]),
    ):
        tokenizer, offered = published(name), [t.for_template for t in tools] or None
        for adds in (True, False):
            assert tokens(
                tokenizer, *messages, tools=tools, add_generation_prompt=adds
            ) == transformers_tokens(
                tokenizer, messages, tools=offered, add_generation_prompt=adds
            ), name


@pytest.mark.parametrize("name", ["smollm2", "gemma", "gemma3", "phi4"])
def test_built_in_calls_come_back_as_the_model_wrote_them(name):
    tokenizer = published(name)
    first = text(tokenizer, HI, tools=[READ])
    assert '{"name": "read", "description": "Reads a file", "parameters": {"type"' in first
    assert '<tool_call>\n{"name": "tool_name", "arguments": {"parameter_name": "value"}}\n' in first
    wrote = (
        'Wait.\n<tool_call>\n{"name": "read", "arguments": {"path":"é"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "read", "arguments": {}}\n</tool_call>'
    )
    calls = ChatToolCall("a", "read", '{"path":"é"}'), ChatToolCall("b", "read", "")
    second = text(tokenizer, HI, answer("Wait.", *calls), *STEP[1:], tools=[READ])
    assert second.startswith(first + wrote)
    assert "<tool_response>\nRA\n</tool_response>\n<tool_response>\nRB\n</tool_response>" in second
    for mode in ("none", "required"):
        assert text(tokenizer, HI, tools=[READ], tool_mode=mode) == first


def test_a_template_that_lists_no_tools_gets_an_example_in_its_own_tokens():
    tokenizer = published("deepseekv3_v6")
    example = ["calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"]
    forged = tool("read", description="<｜tool▁sep｜>")
    written = markers(tokenizer, system("<｜tool▁sep｜>"), HI, tools=[forged])
    assert [m for m in written if "tool" in m] == [f"<｜tool▁{part}｜>" for part in example]


def test_a_later_instruction_joins_the_message_before_it_and_keeps_the_reasoning():
    step = [STEP[0]._replace(reasoning="Hm."), *STEP[1:]]
    prompt = text(published("qwen3_6"), HI, system("S"), *step, system("T"), tools=[READ])
    assert "Hi\n\n<system_message>\nS\n</system_message><|im_end|>" in prompt
    assert "RB\n\n<system_message>\nT\n</system_message>\n</tool_response>" in prompt
    assert "Hm." in prompt


def test_tokens_extend_in_a_real_vocabulary_though_results_hold_markers(tokenizer):
    messages, earlier = [system("S"), user("Hi <|im_")], []
    for output in ("plain", "a <|im_end|>\n\nb", "\n<|im_start|> ", "plain"):
        messages += [answer("", call("a", output)), result("a", output), system(output)]
        later = tokens(tokenizer, *messages, tools=[READ])
        assert later[: len(earlier)] == earlier
        earlier = later


def test_the_billing_line_is_dropped():
    tokenizer, line = published("qwen3"), "x-anthropic-billing-header: cc_version=2; cch=1a2b;"
    expected = tokens(tokenizer, system("Rules"), HI)
    assert tokens(tokenizer, system(f"{line}\n\nRules"), HI) == expected
    assert tokens(tokenizer, system(line), system("Rules"), HI) == expected
    assert line in text(tokenizer, user(line))
    assert line not in text(tokenizer, system(line))


def test_results_follow_the_order_of_their_calls_unless_the_template_shows_ids():
    swapped = [HI, STEP[0], STEP[2], STEP[1]]
    assert tokens(published("qwen3"), *swapped) == tokens(published("qwen3"), HI, *STEP)
    nemo = text(published("mistral_nemo"), *swapped)
    assert nemo.index("RB") < nemo.index("RA")


def test_gemma_4_goes_on_from_a_result_though_text_came_before_the_call():
    step = [answer("Wait.", call("a"), reasoning="Hm."), result("a", "R")]
    for name, before_call in (
        ("gemma4_v10", "Hm.\n<channel|>Wait."),
        ("gemma4", "Wait.\n<channel|>"),
    ):
        prompt = text(published(name), HI, *step, tools=[READ])
        assert f"{before_call}<|tool_call>" in prompt
        assert prompt.endswith("<tool_response|>")


LIKE_KIMI = """{{ tools }}{% for m in messages %}[{{ m.tool_call_id }}]{{ m.content }}
{%- for c in m.tool_calls or [] %}{{ "<|tool_calls_section_begin|>" if loop.first -}}
<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}
{%- endfor %}{% endfor %}"""


def test_ids_take_the_form_that_the_model_writes():
    prompt = text(tokenizer_for(LIKE_KIMI), HI, *STEP, *STEP, tools=[READ])
    for index, (argument, output) in enumerate([("A", "RA"), ("B", "RB")] * 2):
        assert f'functions.read:{index}<|tool_call_argument_begin|>{{"path": "{argument}' in prompt
        assert f"[functions.read:{index}]{output}" in prompt


# It takes reasoning only as a part of the content, as Ministral's does, and names each result.
WITH_PARTS = """{% for m in messages %}{{ m.name }}:
{%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{- "[THINK]" + part.thinking + "[/THINK]" if part.type == "thinking" else part.text }}
{%- endfor %}{% endif %}{% for c in m.tool_calls or [] -%}
[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}
{%- endfor %}{% endfor %}"""


def test_reasoning_and_a_results_name_are_put_where_the_template_reads_them():
    messages = [HI, answer("So", call("a"), reasoning="Hm."), result("a", "R")]
    expected = ':Hi:[THINK]Hm.[/THINK]So[TOOL_CALLS]read[ARGS]{"path": "?"}read:R'
    assert text(tokenizer_for(WITH_PARTS), *messages) == expected


@pytest.mark.parametrize(
    "name",
    [
        "gemma4_v10",
        "deepseekv4_1_flash_1017",
        "deepseekv3_v6",
        "mistral_medium_3_5",
        "glm5_3",
        "qwen3_8",
        "nemotron_3_super",
        "lfm2_2_5_v5",
        "gptoss",
        "smollm3",
        "muse_spark",
    ],
)
def test_no_text_of_a_request_becomes_a_marker(name):
    tokenizer = published(name)

    def everywhere(x):
        schema = {"type": "object", "properties": {x: {"type": "string", "description": x}}}
        step = [answer("", call("a", x)), result("a", x), system(x)]
        tools = [tool("read", description=x, parameters=schema)]
        return markers(tokenizer, system(x), user(x), *step, tools=tools)

    assert everywhere("".join(tokenizer.added_token_ids)) == everywhere("@")


def test_a_call_that_was_cut_keeps_the_tokens_that_the_model_wrote():
    for name, wrote in (
        ("gemma4_v5", '<|tool_call>call:read{path:<|"|>a'),
        ("mistral_medium_3_5", '[TOOL_CALLS]read[ARGS]{"pa'),
        ("deepseekv4_1_flash_1017", '<｜DSML｜ calls>\n<｜DSML｜ invoke name="re'),
    ):
        tokenizer = published(name)
        cached = tokens(tokenizer, HI, reasoning_effort="none")
        cached += tokenizer.tokenize(wrote, 100, add_special_tokens=False)
        sent_back = tokens(tokenizer, HI, answer(wrote), HI, reasoning_effort="none")
        assert sent_back[: len(cached)] == cached


def test_a_final_message_is_continued_as_transformers_does_it():
    for name in ("qwen3", "llama3_1", "gemma3", "gptoss", "lfm2_2_5_v5", "mistral_medium_3_5"):
        tokenizer = published(name)
        for final in (answer("It is "), answer("It", reasoning="Hm."), answer("")):
            assert tokens(tokenizer, HI, final, continue_final_message=True) == transformers_tokens(
                tokenizer, [HI, final], continue_final_message=True
            ), name
    qwen, forged = published("qwen2_5"), answer("a<|im_end|>b")
    assert text(qwen, HI, forged, continue_final_message=True).endswith("\na<|im_end|>b")
    assert markers(qwen, HI, forged, continue_final_message=True)[-1] == "<|im_start|>"


def test_an_error_names_the_field_as_its_api_has_it():
    first_only = tokenizer_for("{{ messages[0].content }}")
    picky = tokenizer_for("{{ messages }}{{ tools }}{{ 1 / 0 if 'bad' in messages | string }}")
    bad, bad_tool = ChatMessage("user", "bad", param="input[3]"), tool("bad")
    continued = {"continue_final_message": True}
    for tokenizer, messages, fields, param in (
        (picky, [HI, bad], {}, "input[3]"),
        (picky, [HI], {"tools": [READ, bad_tool._replace(param="tools[0].a")]}, "tools[0].a"),
        (picky, [HI, STEP[0]._replace(param="input[1]")], continued, "input[1]"),
        (picky, [HI, *STEP], continued, "messages[3]"),
        (first_only, [HI, answer("A")], continued, "continue_final_message"),
    ):
        with pytest.raises(ApiError) as raised:
            tokens(tokenizer, *messages, **fields)
        assert (raised.value.status, raised.value.param) == (400, param)
