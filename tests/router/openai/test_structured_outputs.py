"""Regexes, choices and grammars, as llguidance itself reads the rules that they become."""

import itertools
import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from router.json_schema.rules import MAX_SCHEMA_CHARS
from router.openai.lark_rules import choice_rule, grammar_rule, regex_rule
from tests.router.rig import CHAT, TEXT
from tests.router.tool_formats import TOOLS
from wire.grammars import COSTLY

BYTES = LLTokenizer("byte")
BEFORE, AFTER = "\x01", "\x02"


def embedded(rule):
    """Between other rules, as it is after reasoning."""
    lark = f"start: {json.dumps(BEFORE)} answer after\nanswer: {rule}\nafter: {json.dumps(AFTER)}"
    return LLMatcher(BYTES, lark, log_level=0)


def accepted(rule, texts):
    compiled = LLMatcher(BYTES, f"start: {rule}", log_level=0)
    assert not compiled.is_error(), compiled.get_error()
    assert not embedded(rule).is_error()

    def accepts(text):
        tokens = [*text.encode(), BYTES.eos_token]
        return compiled.validate_tokens(tokens) == len(tokens)

    return set(filter(accepts, texts))


def texts_of(alphabet, longest):
    lengths = range(longest + 1)
    return ["".join(text) for n in lengths for text in itertools.product(alphabet, repeat=n)]


def test_a_regex_admits_what_python_matches_in_full():
    texts = texts_of('aB1/\\"\né', 3)
    for regex in [
        *("a+", "^a+$", r"\Aa|B\Z", "^a$|^B$", "(^a|B)1$", "(?i)^Ab$", "", "^$", "a{,2}", "a+?1"),
        *("/", "//", r"\/", r"\\/", "[/]a", '"a"', "a\n", "\\\n", "(?x) a  # comment\n B"),
        *(r"\d+1", r"[^\d]", r"[\d/]{2}", r"\w\W", "(?P<name>a)é", r"\u00e9", ".", "(?s)."),
    ]:
        expected = {text for text in texts if re.fullmatch(regex, text)}
        assert expected and accepted(regex_rule(regex), texts) == expected, regex
    assert accepted(regex_rule(r"\d"), ["7", "\N{ARABIC-INDIC DIGIT SEVEN}"]) == {"7"}


def test_a_choice_is_its_exact_text():
    choices = ["", "a", "ab", "a.b", "a|b", '"', "/", "\\", "é 😀", "\n", "}\nstart: /.*/", "\x7f"]
    assert accepted(choice_rule(choices), [*choices, "b", "axb", "abb", "é"]) == set(choices)
    assert accepted(choice_rule([""]), ["", "a"]) == {""}


def test_a_grammar_admits_its_language():
    texts = texts_of('ab1()-"\né', 3)
    for grammar, regex in [
        ('root ::= digits "1"\ndigits ::= [0-9]+', "1+1"),
        (r'root ::= "\u00e9" [\x61-\u0062\-] "\""?', 'é[ab-]"?'),
        ('# a } comment\nroot ::= "a"\n  | "b" # start: x\n  | ', "a|b|"),
        ('root ::= ( | "a" ){2} My-Rule\nMy-Rule ::= [^a-z(-)\\n-]', 'a{0,2}[1"é]'),
        ('root ::= start .\nstart ::= "a"{ 1, }', "(?s)a+."),
        ("root ::= [-a] [a-b-1] [b-]", "[-a][ab1-][b-]"),
        ('root ::= "(" root ")" | leaf\nleaf ::= [ab]', r"[ab]|\([ab]\)"),
        ('root ::= a | "b"\na ::= ' + '("1" "1" "1" "1")? ' * 501 + '"a"', "a|b"),
        ('start: "(" start ")" | LEAF // }\nLEAF: /[ab]{1}/ # {', r"[ab]|\([ab]\)"),
        ('%import common.INT\nstart: "-" INT "}"?', "-1+"),
        ('start: %json {"enum": [1, "}", "a"]}', '1|"a"'),
    ]:
        expected = {text for text in texts if re.fullmatch(regex, text)}
        assert accepted(grammar_rule(grammar), texts) == expected, grammar


def test_no_text_reaches_outside_its_rule():
    """Each piece could end the rule, and make the answer optional or the whole output free."""
    pieces = ["}", "{", "/", "\\", '"', "\n", "#", "//", "<", ">", "[", "]", " ", "|", '"a"', "\r"]
    pieces += ["\n}\nmore: %lark {\nstart: ", '} "z" %lark {start: "a"', '/ "z" /a', "%json "]
    generator, compiled = random.Random(0), 0
    for _ in range(200):
        text = "".join(generator.choices(pieces, k=generator.randint(1, 5)))
        for write, given in [(regex_rule, f"a{text}"), (grammar_rule, f'start: "a" {text}')]:
            try:
                rule = write(given)
            except ValueError:
                continue
            # A lexeme can hold only lexemes, and a nested grammar only what is valid on its own.
            alone = f"start: ONE\nONE: ({rule})" if write is regex_rule else given
            if not embedded(rule).is_error():
                assert not LLMatcher.validate_grammar(alone), given
                compiled += 1
    assert compiled > 40
    assert accepted(regex_rule('a/ "z" /a'), ["aza", 'a/ "z" /a']) == {'a/ "z" /a'}
    with pytest.raises(ValueError, match="Line 2"):
        grammar_rule('start: "a"\n} | %lark {\nstart: /.*/')


def test_each_spelling_reaches_the_workers_and_only_costly_ones_are_tried_out(shared_rig, path):
    schema, gbnf = {"enum": ["a"]}, 'root ::= "a"'

    def grammar(**fields):
        seen = len(shared_rig.decode.submits)
        shared_rig.post(path, **fields).raise_for_status()
        return shared_rig.decode.next_submit(seen).steering.grammar

    for name, value, aliases, part, is_costly in [
        ("json", schema, ["guided_json", "json_schema"], '["a"]', False),
        ("json", json.dumps(schema), ["guided_json", "json_schema"], '["a"]', False),
        ("json_object", True, [], '"object"', False),
        ("regex", "a+", ["guided_regex", "regex"], "/a+/", False),
        ("regex", "(a{1000}){1000}", ["guided_regex", "regex"], "{1000}", True),
        ("choice", ["a", "b"], ["guided_choice"], "/a|b/", False),
        ("choice", list(map(str, range(9000))), ["guided_choice"], "|8999/", True),
        ("grammar", gbnf, ["guided_grammar", "ebnf"], '"a"', True),
    ]:
        lark = grammar(structured_outputs={name: value, "disable_any_whitespace": True})
        assert part in lark and lark.count(COSTLY) == lark.endswith(COSTLY) == is_costly, name
        assert [grammar(**{alias: value}) for alias in aliases] == [lark] * len(aliases)
    assert grammar(regex="", ebnf="", json_schema="", response_format={"type": "text"}) == ""


def test_a_bad_or_conflicting_constraint_is_named(shared_rig):
    def inside(name, value):
        return {"structured_outputs": {name: value}}, f"structured_outputs.{name}"

    doubling = "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(9))
    forced = {"tools": TOOLS, "tool_choice": "required"}
    seen = len(shared_rig.decode.submits)
    for (fields, param), cause in [
        (({"structured_outputs": {}}, "structured_outputs"), "Give one of"),
        (({"structured_outputs": {"json_object": False}}, "structured_outputs"), "Give one of"),
        (inside("json", "{"), "not valid JSON"),
        (inside("json", [1]), "JSON Schema"),
        (inside("json", {"type": "array", "uniqueItems": True}), "uniqueItems"),
        (inside("regex", "(?=a)a"), "Look-arounds"),
        (inside("regex", r"(a)\1"), "back-references"),
        (inside("regex", "a\\"), "backslash"),
        (inside("regex", "a" * (MAX_SCHEMA_CHARS + 1)), "at most"),
        (inside("regex", "b" + "a?" * 2001), "2000 groups"),
        (inside("grammar", f"start: /b{'(a|)' * 2001}/"), "2000 groups"),
        (inside("grammar", f"start: A0\n{doubling}A9: /a|/"), "'A0' has over 500"),
        (inside("grammar", f"start: a\na[lazy]: {'B ' * 501}\nB: [/a/]"), "'a' has over 500"),
        (inside("grammar", 'start: %lark {A: "a" A?\nstart: A}'), "recursion"),
        (inside("choice", []), "at least 1"),
        (inside("choice", ["a" * 1000] * 1000), "in all"),
        (inside("grammar", 'rule ::= "a"'), "root"),
        (inside("grammar", "root ::= other"), "'other' is not defined"),
        (inside("grammar", 'root ::= "a"\nroot ::= "b"'), "twice"),
        (inside("grammar", 'root ::= "a"\n  "b'), "Line 2"),
        (inside("grammar", r'root ::= "\q"'), "escape"),
        (inside("grammar", f"root ::= [{'a' * 250_000}]"), "characters"),
        (inside("grammar", 'start: "a"{'), "never closed"),
        (inside("grammar", "start[temperature=0.5]: /a/"), "temperature"),
        (inside("structural_tag", "{}"), "not supported"),
        (inside("whitespace_pattern", " *"), "not supported"),
        (inside("disable_additional_properties", True), "not supported"),
        (({"guided_regex": "a", "regex": "a"}, "regex"), "conflicts with guided_regex"),
        (({"response_format": {"type": "json_object"}, "ebnf": "a"}, "ebnf"), "conflicts"),
        (({"structured_outputs": {"json": {}, "regex": "a"}}, "structured_outputs.regex"), "one"),
    ]:
        for path in (CHAT, TEXT):
            reply = shared_rig.post(path, **fields)
            error = reply.json()["error"]
            assert (reply.status_code, error["param"]) == (400, param), error
            assert cause in error["message"] and param in error["message"], error
    assert shared_rig.post(CHAT, regex="a", **forced).json()["error"]["param"] == "regex"
    assert len(shared_rig.decode.submits) == seen
