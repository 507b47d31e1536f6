"""Schemas through the router's rewriting and llguidance, with jsonschema as the judge."""

import json
import random
from itertools import islice

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from router.api.errors import ApiError
from router.json_schema.rules import OutputConstraint, Schema, whole_grammar
from tests.router.generated_schemas import PYDANTIC, ZOD
from wire.grammars import COSTLY

BYTES = LLTokenizer("byte")
# Without a leaning to these, a random text would seldom end.
CLOSERS = list(b'"]},@')


def matcher_of(schema, strict):
    lark = whole_grammar(OutputConstraint(Schema(schema, strict), "response_format"))
    matcher = LLMatcher(BYTES, lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()[:300]
    return matcher


def admits(schema, value, strict=False):
    matcher, text = matcher_of(schema, strict), json.dumps(value, ensure_ascii=False)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def samples(start, count):
    draws = random.Random(0)
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while not matcher.is_accepting() and len(text) < 120:
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:255]
            allowed = np.flatnonzero(mask[:127]).tolist() or np.flatnonzero(mask).tolist()
            closers = [byte for byte in CLOSERS if mask[byte] and draws.random() < 0.3]
            text.append(draws.choice(closers or allowed))
            matcher.consume_token(text[-1])
        if matcher.is_accepting():
            yield json.loads(text)


# What really constrains and cannot be enforced, by a part of its cause and of the schema.
UNENFORCEABLE = {
    "uniqueItems": '"uniqueItems": true',
    "2^63": "imum",
    "look-around": "\\\\b",
    "format regex": '"regex"',
    "propertyNames": '"patternProperties"',
}
# jsonschema reads these otherwise than their generators: \p, draft 4's bounds, numbers as keys.
UNJUDGED = ("\\\\p{", '"exclusiveMinimum": true', '"exclusiveMaximum": true', "$defs/Level", "w-.")
NEVER_BY_CHANCE = ("b$", "/b", "Pictographic")


def check_generated(schema):
    text = json.dumps(schema)
    grammar = whole_grammar(OutputConstraint(Schema(schema, False), "tools"))
    assert not grammar.endswith(COSTLY), "costly"
    relaxed = list(islice(samples(matcher_of(schema, False), 8), 2))
    assert relaxed or any(sign in text for sign in NEVER_BY_CHANCE), "no text ends"
    try:
        matcher_of(schema, True)
    except ApiError as error:
        assert any(cause in str(error) and sign in text for cause, sign in UNENFORCEABLE.items())
        return
    if not any(sign in text for sign in UNJUDGED):
        is_old = '"items": [' in text
        judge = jsonschema.Draft7Validator if is_old else jsonschema.Draft202012Validator
        for value in relaxed:
            errors = judge(schema).iter_errors(value)
            # It divides in floating point.
            assert not [error.message for error in errors if error.validator != "multipleOf"]


@pytest.mark.parametrize("generated", [PYDANTIC, ZOD], ids=["pydantic", "zod"])
def test_every_ordinary_type_is_served(generated):
    failures = {}
    for name, schema in generated.items():
        try:
            check_generated(schema)
        except (AssertionError, ApiError) as error:
            failures[name] = str(error)[:300]
    assert not failures, "\n".join(map(str, failures.items()))


def text(pattern):
    return {"type": "string", "pattern": pattern}


NULL = {"type": "null"}
OLDER_ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (text(OLDER_ZOD_EMAIL) | {"format": "email"}, ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.5", ".5"], ["", "-.", "a"]),
        (text(r"^(?=.*\d)(?=.*[A-Z]).{4,}$"), ["aB3d"], ["abc4", "ABCD", "A1"]),
        (text(r"^[[&&\b]{,2}\<a{\Z"), ["[&<a{"], ["b<a{"]),
        (text(r"^\\b(?<x>\ud83d\ude00)[^]$"), ["\\b😀\n"], ["😀\n"]),
        (text(r"^[\w-.]+$"), ["a-."], ["a/"]),
        (text(r"^(a|b$)"), ["ax", "b"], ["bx"]),
        (text(r"(^|,)a(,|$)"), ["a", "b,a,c"], ["ba"]),
        ({"anyOf": [{"not": {}}, NULL]}, [None], [1]),
        ({"not": {"type": ["null", "number"]}}, ["a"], [None, 1]),
        ({"type": "string", "uniqueItems": True, "if": NULL, "format": "path"}, ["a"], [1]),
        ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, [[2, 1]], [[1, 1]]),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1}, {}], [{"c": 1}]),
        ({"propertyNames": {"maxLength": 1}}, [{"b": 1}], [{"cc": 1}]),
        ({"properties": {"a": NULL}, "unevaluatedProperties": False}, [{"a": None}], [{"b": 1}]),
        ({"$id": "urn:a", "$ref": "#n", "$defs": {"x": {"$anchor": "n", **NULL}}}, [None], [1]),
        ({"type": "string", "format": "ipvanyaddress"}, ["::", "1::2", "1.2.3.4"], ["1::2::3"]),
        ({"type": "integer", "minimum": 1, "multipleOf": 86400}, [172800], [86401]),
        ({"type": "number", "minimum": 1e-20, "maximum": 1e18}, [0.5], [0]),
    ],
)
def test_what_has_another_spelling_is_enforced_even_if_strict(schema, valid, invalid):
    assert [value for value in valid + invalid if admits(schema, value, strict=True)] == valid


@pytest.mark.parametrize(
    ("schema", "cause", "valid", "invalid"),
    [
        ({"items": NULL, "uniqueItems": True}, "uniqueItems", [None], [1]),
        (text(r"^(?!ab)([a-c])\1\b"), "look-around", "aa", "dd"),
        (text(r"^(?=a)\w$|^b$"), "look-around", "b", "-"),
        ({"type": "integer", "minimum": 0, "maximum": 2**64}, "maximum", 2**64, -1),
        ({"type": "number", "minimum": 1e-300}, "minimum", 0.5, -1),
        ({"type": "integer", "multipleOf": 10**12}, "multipleOf", 10**12, 0.5),
        ({"properties": {"a": NULL}, "minProperties": 1}, "minProperties", {"a": None}, {"a": 1}),
        (
            {"type": "object", "patternProperties": {"^(?!a)": NULL}, "additionalProperties": {}},
            "patternProperties",
            {"a": 1},
            1,
        ),
    ],
)
def test_the_rest_is_relaxed_or_if_strict_refused(schema, cause, valid, invalid):
    assert (admits(schema, valid), admits(schema, invalid)) == (True, False)
    with pytest.raises(ApiError, match=cause):
        matcher_of(schema, strict=True)


def test_a_count_of_properties_that_are_listed_elsewhere_is_relaxed():
    schema = {"$ref": "#/$defs/x", "minProperties": 1, "$defs": {"x": {"properties": {"a": NULL}}}}
    assert (admits(schema, {"a": None}), admits(schema, {"a": 1})) == (True, False)


def test_a_discriminated_union_and_a_set_of_few_are_served_even_if_strict():
    def of(word):
        return next(schema for name, schema in PYDANTIC.items() if word in name)

    tree = {"kind": "tree", "left": {"kind": "wolf"}}
    assert admits(of("Tree"), {"v": {"kind": "tree", "left": tree}}, strict=True)
    assert not admits(of("Tree"), {"v": {"kind": "tree", "left": {"kind": "cat"}}}, strict=True)
    assert not admits(of("set[bool]"), {"v": [True, True]}, strict=True)
    kinds = {
        str(n): {"type": "object", "properties": {"kind": {"const": n}}, "required": ["kind"]}
        for n in range(100)
    }
    union = {"$defs": kinds, "oneOf": [{"$ref": f"#/$defs/{name}"} for name in kinds]}
    assert admits(union, {"kind": 99}, strict=True)
