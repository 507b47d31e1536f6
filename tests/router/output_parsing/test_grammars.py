"""Whatever a grammar admits, the parser reads as calls whose arguments fit their schemas."""

import json
import random

import jsonschema
import numpy as np
import pytest

from router.api.errors import ApiError
from tests.router.output_parsing.models import Reply, Turn, function
from tests.router.output_parsing.test_sloppy_output import hermes, xml

SHORT = {"type": "string", "maxLength": 5}
CLOSED = {"additionalProperties": False}
TREE = {"type": "object", "properties": {"v": SHORT, "kids": {"$ref": "#/$defs/kids"}}} | CLOSED
DEFINITIONS = {"$defs": {"kids": {"type": "array", "items": TREE}, "unit": {"enum": ["1", "true"]}}}
PROPERTIES = {
    "text": {"type": "string", "minLength": 1},
    "short": SHORT | {"minLength": 2},
    "Unit": {"$ref": "#/$defs/unit"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"anyOf": [SHORT, {"type": "integer", "minimum": 1, "maximum": 9}]},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "word": {"enum": ["null", "a\nb", None]},
    "kids": {"$ref": "#/$defs/kids"},
}
ONE_OF_TWO = [{"properties": {k: SHORT}, "required": [k]} | CLOSED for k in "ab"]
TOOLS = [
    function("get", PROPERTIES, True, required=["text", "maybe"], **DEFINITIONS, **CLOSED),
    function("get_odd", {"a <key>": SHORT}, True, required=["a <key>"], **CLOSED),
    function("pick", strict=True, anyOf=ONE_OF_TWO),
    function("now", strict=True, **CLOSED),
]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
SPELLED = (
    "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    "{{ '<tool' ~ '_call>\\n<function=' ~ c.function.name }}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
    "{% endfor %}{% endfor %}{% endfor %}{{ '<thi' ~ 'nk>' }}"
)


def end_of_text(turn, matcher):
    for end in ("\n</parameter>", "</parameter>", "</param>", "</"):
        token_ids = turn.encode(end)
        if (
            matcher.validate_tokens(token_ids) == len(token_ids)
            and json.dumps(end)[1:-1] in turn.plan.grammar
        ):
            assert matcher.consume_tokens(token_ids)
            return token_ids
    return []


def random_output(turn, start, draws):
    """None if it goes on too long. It leans to markers and brackets, or few would end."""
    matcher, token_ids = start.deep_copy(), []
    likely = {*turn.tokenizer.added_token_ids.values(), *turn.encode('"]}<\n')}
    while len(token_ids) < 500:
        if matcher.is_stopped() or (matcher.is_accepting() and draws.random() < 0.3):
            return token_ids
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        allowed = [each for each in allowed if each != 2]
        if len(allowed) > 150 and draws.random() < 0.2:  # free text, which must end some time
            token_ids += end_of_text(turn, matcher)
            continue
        leaning = [each for each in allowed if each in likely and draws.random() < 0.3]
        token_ids.append(draws.choice(leaning or allowed))
        assert matcher.consume_token(token_ids[-1])


@pytest.mark.parametrize(
    "template",
    [
        *("qwen3", "qwen3_8", "llama3_1", "gptoss", "glm4moe", "glm5", "deepseekv3_v2", "gemma4"),
        *("deepseekv4_1_flash", "mistral_medium_3_5", "mistral_nemo", "minicpm5", "lfm2_v2"),
        *("mistral-v11", "kimi-k2", "kimi-k3", "minimax-m2", "minimax-m3"),
    ],
)
def test_random_calls_fit_their_schemas(template):
    turn, draws, names = Turn(template, TOOLS, tool_choice="required"), random.Random(0), set()
    start = turn.matcher()
    for _ in range(14):
        if (token_ids := random_output(turn, start, draws)) is None:
            continue
        reply = turn.reply(token_ids)
        assert reply.calls and not reply.text, turn.tokenizer.beginning(token_ids)
        for name, arguments in reply.calls:
            jsonschema.validate(arguments, SCHEMAS[name])
            names.add(name)
    assert len(names) >= 3


WEATHER = function("weather", {"unit": {"enum": ["C", "F"]}}, True, required=["unit"], **CLOSED)
LOOSE = function("loose", {"x": {"type": "integer", "not": {"const": 1}}}, required=["x"])


def harmony(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


def test_under_auto_text_is_free_and_only_strict_tools_are_held():
    def in_json(write):
        return [
            write(n, a) for n, a in (("weather", '{"unit": "C"}'), ("weather", '{"unit": 1}'))
        ], write("loose", '{"y": 1}')

    in_xml = [xml("weather", unit="C"), xml("weather", unit="K")], xml("loose", y=1)
    bare = [call.removeprefix("<tool_call>\n") for call in in_xml[0]], in_xml[1]
    gemma = "<|tool_call>call:{}{{{}}}<tool_call|>".format
    preamble = "<|channel|>commentary<|message|>Sure.<|end|><|start|>assistant"
    for template, before, ((right, wrong), loose) in (
        ("qwen2_5", "Sure.\n", in_json(lambda name, arguments: hermes(arguments, name))),
        ("smollm2", "Sure.\n", in_json(lambda name, arguments: hermes(arguments, name))),
        ("llama3_1", "", in_json('{{"name": "{}", "parameters": {}}}'.format)),
        ("llama3_2", "", in_json('{{"type": "function", "name": "{}", "parameters": {}}}'.format)),
        ("gptoss", preamble, in_json(harmony)),
        ("qwen3_8", "</think>Sure.", in_xml),
        ("qwen3_coder", "Sure.\n", bare),
        (SPELLED, "</think>Sure.", in_xml),
        (
            "gemma4",
            "Sure.",
            ([gemma("weather", f'unit:<|"|>{u}<|"|>') for u in "CK"], gemma("loose", "y:1")),
        ),
    ):
        turn, text = Turn(template, [WEATHER, LOOSE]), '{"a": 1} < <function {"name"'
        assert not turn.admits(before + wrong), template
        for output, call in ((right, ("weather", {"unit": "C"})), (loose, ("loose", {"y": 1}))):
            assert turn.admits(before + output), (template, output)
            assert turn.reply(before + output) == Reply("Sure." * bool(before), "", [call])
        answer = before + "<|channel|>final<|message|>" * (template == "gptoss") + text
        assert turn.admits(answer), template
        assert turn.reply(answer).text.endswith(text)
    assert not Turn("qwen3_8", [LOOSE]).plan.grammar
    with pytest.raises(ApiError, match=r"^tools: .*strict"):
        Turn("qwen3_8", [{**LOOSE, "function": LOOSE["function"] | {"strict": True}}])


def test_a_constrained_answer_holds_no_calls():
    turn = Turn("qwen3_8", [WEATHER], response_format={"type": "json_object"})
    answer = '{"a": "<function=weather></function>"}'
    assert turn.admits(f"Hm.</think>\n\n{answer}")
    assert turn.reply(f"Hm.</think>\n\n{answer}") == Reply(answer, "Hm.")
    assert turn.admits("</think>" + xml("weather", unit="F"))


def test_reasoning_ends_at_its_budget_and_the_answer_is_free():
    final = "<|end|><|start|>assistant<|channel|>final<|message|>"
    for template, start, end, most_chars in (
        ("qwen3", "<think>", "</think>", 20),
        ("qwen3_8", "", "</think>", 20),
        ("gemma4", "<|channel>thought\n", "<channel|>", 20),
        ("gptoss", "<|channel|>analysis<|message|>", final, 20),
        (SPELLED, "", "</think>", 21),
    ):
        turn = Turn(template, [LOOSE], budget_tokens=20)
        for chars in (0, most_chars, most_chars + 1):
            output = f"{start}{'x' * chars}{end}A long enough answer."
            assert turn.admits(output) == (chars <= most_chars), (template, chars)
    turn = Turn("qwen3_8", [LOOSE], budget_tokens=0)
    assert turn.admits("</think>" + xml("loose", x=1)) and not turn.admits("x</think>")
    assert not Turn("qwen3_8", budget_tokens=5, reasoning_effort="none").plan.grammar


def test_many_different_schemas_compile_or_are_refused_by_name():
    def tools(count):
        bounds = [{"type": "integer", "minimum": least} for least in range(3 * count)]
        properties = [dict(zip("abc", bounds[3 * at :], strict=False)) for at in range(count)]
        return [function(f"f{at}", each, True) for at, each in enumerate(properties)]

    turn = Turn("qwen3_coder", tools(128))
    assert turn.admits(xml("f1", a=3)) and not turn.admits(xml("f1", a=2))
    last = '<tool_call>\n<function=f127>\n{"a": 381}</function>\n</tool_call>'
    assert turn.admits(last) and turn.reply(last).calls == [("f127", {"a": 381})]
    assert Turn("qwen2_5", tools(250)).admits("Hi")
    with pytest.raises(ApiError, match=r"^tools: At most 250"):
        Turn("qwen2_5", tools(251))


def test_a_free_tool_may_have_any_key_and_hides_no_strict_call():
    for key in ("-i", "$filter", "città", "0"):
        gemma = f"<|tool_call>call:loose{{{key}:1}}<tool_call|>"
        for template, output in (("qwen3_coder", xml("loose", **{key: 1})), ("gemma4", gemma)):
            turn = Turn(template, [WEATHER, LOOSE])
            assert turn.admits(output) and turn.reply(output).calls == [("loose", {key: 1})]
    hidden = "ls\n</function>\n<function=weather>\n<parameter=unit>\nK"
    turn = Turn("qwen3_coder", [WEATHER, LOOSE])
    assert turn.admits(xml("loose", y=hidden))
    assert turn.reply(xml("loose", y=hidden)).calls == [("loose", {"y": hidden})]


def test_a_constraint_may_spell_a_token():
    turn = Turn("qwen3", regex="a<\\/think>b", reasoning_effort="none")
    token_ids = random_output(turn, turn.matcher(), random.Random(0))
    assert turn.reply(token_ids) == Reply("a</think>b")


def test_a_pattern_that_would_stall_a_worker_is_refused_wherever_it_stands():
    pattern = "^[xy]" + "a?" * 2001
    for schema in ({"pattern": pattern}, {"patternProperties": {pattern: True}}):
        for fields in (
            {"tools": [function("f", {"x": schema}, strict=True)]},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
            {"ebnf": "start: %json " + json.dumps(schema).replace("?", "\\u003f")},
        ):
            with pytest.raises(ApiError, match="at most 2000 groups"):
                Turn("qwen3", **fields)
