"""Slips that users of other servers report, each with what the model plainly meant."""

import json
import random

import pytest

from tests.router.output_parsing.models import HI, Reply, Turn, function

TEXT = {"type": "string"}
TOOLS = [
    function("write", {"path": TEXT, "text": TEXT, "mode": {"type": "integer"}}),
    function("now"),
]
WRITE, NOW = ("write", {"path": "a", "text": "b"}), ("now", {})
JSON = '{"path": "a", "text": "b"}'
PATH, BODY = "<parameter=path>\na\n</parameter>\n", "<parameter=text>\nb\n</parameter>\n"
XML = f"<function=write>\n{PATH}{BODY}</function>"
GLM = "<arg_key>path</arg_key><arg_value>a</arg_value><arg_key>text</arg_key><arg_value>b"
M3 = "]<]minimax[>["


def tagged(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


def hermes(arguments, name="write"):
    return tagged(f'{{"name": "{name}", "arguments": {arguments}}}')


def xml(name="write", **values):
    members = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return tagged(f"<function={name}>\n{members}</function>")


MEANS_WRITE = {
    "qwen2_5": [
        hermes('{"path": "a", "text": "b",}'),
        hermes("{'path': 'a', text: \"b\"}"),
        hermes(json.dumps(JSON)),
        hermes(JSON, "Write"),
        hermes(JSON, "functions.write"),
        hermes(JSON + "}"),
        hermes(JSON[:-1]),
        tagged(f'{{"arguments": {JSON}, "name": "write"}}'),
        tagged(f'{{"name": "write", "parameters": {JSON}, "id": "1"}}'),
        tagged(f'```json\n{{"name": "write", "arguments": {JSON}}}\n```'),
        f'<tool_call>{{"name": "write", "arguments": {JSON}}}',
        f'{{"name": "write", "arguments": {JSON}}}',
        f'<tools>\n{{"name": "write", "arguments": {JSON}}}\n</tools>',
        f'```json\n{{"name": "write", "arguments": {JSON}}}\n```\n',
    ],
    "qwen3_coder": [
        XML,
        f"{XML}\n</tool_call>",
        f"<tool_call>\n{XML}",
        tagged(XML.replace("\n", "")),
        tagged(XML.removesuffix("</function>")),
        tagged(XML.replace("</parameter>\n", "")),
        tagged(XML.replace("</parameter>\n</function>", "</function>")),
        tagged(f"<function=write>{JSON}</function>"),
        hermes(JSON),
        tagged(XML.replace("</parameter>", "</parameter>\n</parameter>")),
        *(tagged(XML.replace("</parameter>", end)) for end in ("</parameter1>", "</parameter")),
        tagged(XML.replace("=path>", ' name="path">')),
        tagged(XML.replace("a\n</parameter>", "a\n</path>")),
    ],
    "glm4_7": [
        f"</think><tool_call>write{GLM.replace(left_out, '')}</arg_value></tool_call>"
        for left_out in ("<arg_value>", "</arg_value>")
    ],
    "glm4moe": [f"<tool_call>write{GLM}</arg_value>", f"<tool_call>write {GLM}</tool_call>"],
    "gemma4": [
        "<|tool_call>call:write(path=\"a\", text: 'b')<tool_call|>",
        f"<|channel>thought\n<channel|><|tool_call>call:write{JSON}",
    ],
    "mistral_medium_3_5": [f"[TOOL_CALLS]write{JSON}", f"[TOOL_CALLS]write[CALL_ID]a1[ARGS]{JSON}"],
    "deepseekv3_v2": [
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>write\n{JSON}<｜tool▁call▁end｜>"
    ],
    "kimi-k2": [
        f"<|tool_calls_section_begin|><|tool_call_begin|> write:7 "
        f"<|tool_call_argument_begin|> {JSON}"
    ],
    "minimax-m2": [
        '<invoke name="write"><parameter name=path>a</parameter>'
        '<parameter name="text">b</parameter></invoke></minimax:tool_call>'
    ],
    "gptoss": [
        "<|channel|>analysis to=write<|channel|>commentary<|message|>{'path':'a',text:'b'}}"
    ],
}


@pytest.mark.parametrize("template", MEANS_WRITE)
def test_a_call_with_a_slip_is_the_call(template):
    turn = Turn(template, TOOLS)
    for output in MEANS_WRITE[template]:
        assert turn.reply(output) == Reply(calls=[WRITE]), output


def test_calls_without_arguments_and_several_in_one_block():
    for template, output, calls in (
        ("glm4moe", "<tool_call>now</arg_value></tool_call>", [NOW]),
        ("gemma4", "<|tool_call>call:now<tool_call|>", [NOW]),
        ("qwen2_5", hermes("null", "now") + tagged('{"name": "now"}'), [NOW, NOW]),
        ("qwen3_coder", tagged(f"{XML}\n<function=now>\n</function>"), [WRITE, NOW]),
        ("qwen3_coder", f"<tool_call>\n{XML}\n{xml('now')}", [WRITE, NOW]),
    ):
        assert Turn(template, TOOLS).reply(output) == Reply(calls=calls), output


def test_prose_may_follow_a_call_that_lacks_a_marker():
    for template, output, last in (
        ("qwen2_5", hermes(JSON).removesuffix("\n</tool_call>"), hermes("{}", "now")),
        ("qwen3_coder", tagged(XML.replace("b\n</parameter>", "b")), xml("now")),
    ):
        reply = Turn(template, TOOLS).reply(f"{output}\nAnd now:\n{last}")
        assert reply == Reply("\nAnd now:", "", [WRITE, NOW])


def test_a_file_may_show_calls():
    examples = f"Like\n{xml('now')}\n{xml(path='x')}\n"
    element = "<parameter name=a>\n</parameter>"
    for text in (f"{examples}or so", examples.strip(), element, '"</tool_call>", "<tool_call>"'):
        reply = Turn("qwen3_coder", TOOLS).reply(xml(text=text, path="a"))
        assert reply == Reply(calls=[("write", {"text": text, "path": "a"})])
    text = f"<tool_call>write{GLM}</arg_value></tool_call>\n<tool_call>now</tool_call>"
    output = f"<tool_call>write<arg_key>text</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert Turn("glm4moe", TOOLS).reply(output).calls == [("write", {"text": text})]
    gemma = Turn("gemma4", TOOLS).reply("<|tool_call>call:write{o:{src/a b.py:1}}<tool_call|>")
    assert gemma.calls == [("write", {"o": {"src/a b.py": 1}})]


def test_strings_keep_what_the_model_wrote():
    turn = Turn("qwen2_5", TOOLS)
    assert turn.reply(hermes('{"text": "a\n\t\\d\\\'\\u00e9\\users"}')).calls == [
        ("write", {"text": "a\n\t\\d'é\\users"})
    ]
    turn = Turn("qwen3_coder", TOOLS)
    for text in ("", "\n\n", " 1 ", "null", '"q"', "a</parameter>b", "</function>\n</tool_call>."):
        assert turn.reply(xml(text=text, mode=1)).calls == [("write", {"text": text, "mode": 1})]


def test_an_unquoted_value_takes_its_type_from_the_schema():
    definitions = {"$defs": {"id": TEXT, "loop": {"$ref": "#/$defs/loop"}}}
    for schema, written, value in (
        ({"$ref": "#/$defs/id"}, "12", "12"),
        ({"anyOf": [TEXT, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [TEXT, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "[12]", "[12]"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, " True ", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', None,]", ["a", None]),
        ({"type": "array"}, "", []),
        ({"type": "array"}, '"[1]"', [1]),
        ({"$ref": "#/$defs/loop"}, "1.5", 1.5),
        ({"$ref": "#/nowhere"}, "a b", "a b"),
    ):
        turn = Turn("qwen3_coder", [function("f", {"x": schema}, **definitions)])
        assert turn.reply(xml("f", x=written)).calls == [("f", {"x": value})], schema


def test_minimax_m3_nests_objects_and_lists():
    def tag(key, inside):
        return f"{M3}<{key}>{inside}{M3}</{key}>"

    row = {"type": "object", "properties": {"item": TEXT, "n": {"type": "integer"}}}
    tool = function("f", {"rows": {"type": "array", "items": row}, "none": {"type": "array"}})
    rows = tag("item", tag("item", "1") + tag("n", "2")) + tag("item", "")
    call = f'{M3}<invoke name="f">{tag("rows", rows)}{tag("none", "")}{M3}</invoke>\n'
    reply = Turn("minimax-m3", [tool]).reply(f"</mm:think>{M3}<tool_call>\n{call}{M3}</tool_call>")
    assert reply == Reply(calls=[("f", {"rows": [{"item": "1", "n": 2}, {}], "none": []})])


def test_reasoning_that_is_never_ended_leaves_no_empty_turn():
    turn, call, example = Turn("qwen3_8", TOOLS), tagged(XML), xml("now")
    unclosed = "<function=write>\n<parameter=text>\nor so."
    for output, expected in (
        (f"Hm.\n{call}", Reply("", "Hm.", [WRITE])),
        (f"Hm.\n{call}\n{example}\n</think>\n\n", Reply("", "Hm.", [WRITE, NOW])),
        ("It is noon.\n", Reply("It is noon.", "It is noon.")),
        ("It is noon.\n</think>\n", Reply("It is noon.", "It is noon.")),
        (f"Like {example} but no.</think>No.", Reply("No.", f"Like {example} but no.")),
        (f"Like {example}</think>{call}", Reply("", f"Like {example}", [WRITE])),
        (f"{unclosed}</think>{call}", Reply("", unclosed, [WRITE])),
    ):
        assert turn.reply(output) == expected, output
    assert turn.whole(f"Hm.\n{call}", is_cut=True) == Reply("", f"Hm.\n{call}")
    for end in ("", "<|end|>", "<|end|><|start|>assistant<|channel|>final<|message|>"):
        reply = Turn("gptoss").reply(f"<|channel|>analysis<|message|>Noon.{end}")
        assert reply == Reply("Noon.", "Noon.")


def test_what_only_looks_like_a_call_is_text():
    inner = hermes("{}", "now").replace('"', "'").replace("\n", " ")
    for template, output in (
        ("qwen2_5", f'{{"name": "write", "arguments": {JSON}}} is how.'),
        ("qwen2_5", '{"name": "now"}'),
        ("qwen2_5", "```python\nprint({})\n```"),
        ("qwen2_5", hermes(f'{{"text": "{inner}"}}', "unknown")),
        ("qwen3_coder", "#include <functional> <function=> <function=now>"),
        *(("qwen3_coder", f"{lead}```xml\n{xml('now')}\n```\nOK?") for lead in ("", "So:\n")),
        ("glm4moe", "Use <tool_call> now"),
        ("mistral_medium_3_5", "[a] [TOOL_CALLS] ?"),
    ):
        assert Turn(template, TOOLS).reply(output) == Reply(output)


def test_a_broken_call_is_never_completed():
    """A stream has begun it, so its arguments stay invalid. Otherwise it is text."""
    for template, output in (
        ("qwen2_5", hermes('{"text": "echo "hi" there"}')),
        ("qwen2_5", hermes('{"text": "a"} b"}')),
        ("qwen2_5", hermes('{"text": "a"}, "path": "b"')),
        ("qwen2_5", hermes('{"text": "a"}}, "path": "b"}')),
        ("mistral_medium_3_5", '[TOOL_CALLS]write[ARGS]{"text": "if c == "}": x()"}'),
        ("llama3_1", '{"name": "write", "parameters": {"text": "c == "}}": x"}}'),
        ("qwen3_coder", xml(text="a\n<parameter=path>\nb", path="c")),
        ("qwen2_5", hermes('{"text": "a}')),
        ("qwen2_5", hermes('{"mode": NaN}')),
        ("qwen2_5", hermes('{"a":' * 2000 + "1" + "}" * 2000)),
        ("qwen3_coder", "<tool_call>\n<function=write>\n<parameter=text>\nhalf a fi"),
    ):
        turn = Turn(template, TOOLS)
        assert turn.whole(output) == Reply(output)
        ((name, arguments),) = turn.streamed(output).calls
        assert name == "write"
        with pytest.raises((ValueError, RecursionError)):
            json.loads(arguments)


@pytest.mark.parametrize(("template", "output"), [("qwen2_5", hermes(JSON)), ("qwen3_coder", XML)])
def test_arguments_stream_and_a_cut_call_is_never_whole(template, output):
    turn = Turn(template, TOOLS)
    token_ids, shown = turn.encode(output), set()
    for count in range(len(token_ids)):
        written = turn.tokenizer.beginning(token_ids[:count])
        assert turn.whole(token_ids[:count], is_cut=True) == Reply(written)
        shown |= {arguments for _, arguments in turn.streamed(token_ids[:count], True).calls}
    assert {'{"path": "a', '{"path": "a", "text": "b'} <= shown
    assert JSON not in shown


def test_reasoning_tokens_are_counted_with_their_markers():
    analysis = "<|channel|>analysis<|message|>Hm.<|end|>"
    for template, thought, answer in (
        ("qwen3", "<think>\nHm.\n</think>", "\n\nYes."),
        ("qwen3_8", "Hm.</think>", "Yes."),
        ("gptoss", analysis, "<|start|>assistant<|channel|>final<|message|>Yes."),
    ):
        turn = Turn(template)
        assert turn.reply(thought + answer) == Reply("Yes.", "Hm.")
        assert turn.parser.reasoning_tokens == len(turn.encode(thought))


def test_a_continued_message_goes_on_where_it_stands():
    for template, begun, output, expected in (
        ("qwen3", "It is", " noon <think>", Reply(" noon <think>")),
        ("gptoss", "It is", " noon", Reply(" noon")),
        ("smollm3", "<think>\nIt is", " late.</think>Noon.", Reply("Noon.", " late.")),
    ):
        messages = [HI, {"role": "assistant", "content": begun}]
        assert Turn(template, [], messages, continue_final_message=True).reply(output) == expected


@pytest.mark.parametrize("template", MEANS_WRITE)
def test_no_output_makes_a_parser_raise_or_a_stream_differ_in_a_whole_call(template):
    turn, draws, calls = Turn(template, TOOLS), random.Random(0), 0
    samples = [turn.encode(output) for output in MEANS_WRITE[template]]
    for _ in range(100):
        token_ids = draws.choice(samples) + draws.choice(samples)
        for _ in range(draws.randrange(5)):
            at = draws.randrange(len(token_ids) + 1)
            noise = draws.choices([*token_ids, *range(3, 300)], k=draws.randrange(4))
            token_ids[at : at + draws.randrange(8)] = noise
        whole, streamed = turn.whole(token_ids), turn.streamed(token_ids)
        json.dumps([whole, streamed], ensure_ascii=False).encode()
        assert whole.calls == [call for call in streamed.calls if isinstance(call[1], dict)]
        assert {name for name, _ in streamed.calls} <= {"write", "now"}
        calls += len(whole.calls)
    assert 0 < calls < 200
