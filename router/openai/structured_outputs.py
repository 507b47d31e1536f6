"""The fields that constrain an answer: OpenAI's, vLLM's newer and older ones, and SGLang's."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from pydantic_core import from_json

from router.api.errors import ApiError
from router.api.fields import JsonObject
from router.api.unsupported import unsupported
from router.json_schema.rules import MAX_SCHEMA_CHARS, OutputConstraint, Schema
from router.openai.formats import ResponseFormat
from router.openai.lark_rules import choice_rule, grammar_rule, regex_rule

MAX_CONSTRAINT_CHOICES = 16_384

_Text = Annotated[str, Field(max_length=MAX_SCHEMA_CHARS)]
_Choices = Annotated[
    list[str], Field(min_length=1, max_length=MAX_CONSTRAINT_CHOICES, fail_fast=True)
]
# Not a union, whose errors would name its members as if they were fields.
_JsonSchema = Annotated[Any, Field(json_schema_extra={"type": ["object", "string", "null"]})]
# A field's name, its value, and what makes a rule of that.
_Asked = tuple[str, Any, Callable[[Any], Schema | str]]


class StructuredOutputs(JsonObject):
    """Its `disable_any_whitespace` always holds, but for a space after a comma or a colon."""

    json_schema: _JsonSchema = Field(None, alias="json")
    json_object: bool = False
    regex: _Text | None = None
    choice: _Choices | None = None
    grammar: _Text | None = None
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: Any = None

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        for name in ("disable_additional_properties", "whitespace_pattern", "structural_tag"):
            if getattr(self, name) not in (None, False):
                raise unsupported(f"structured_outputs.{name}")
        if all(value is None for _, value, _ in self.asked()):
            raise ValueError("Give one of json, json_object, regex, choice and grammar")
        return self

    def asked(self) -> Iterator[_Asked]:
        any_object = {"type": "object"} if self.json_object else None
        yield "structured_outputs.json", self.json_schema, _schema
        yield "structured_outputs.json_object", any_object, _schema
        yield "structured_outputs.regex", self.regex, regex_rule
        yield "structured_outputs.choice", self.choice, _choice_rule
        yield "structured_outputs.grammar", self.grammar, grammar_rule


class ConstraintFields(JsonObject):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    guided_json: _JsonSchema = None
    guided_regex: _Text | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Text | None = None
    json_schema: _JsonSchema = None
    regex: _Text | None = None
    ebnf: _Text | None = None

    def output_constraint(self) -> OutputConstraint | None:
        """Raises ApiError."""
        asked = [each for each in self._asked() if each[1] is not None]
        if not asked:
            return None
        (param, value, rule_of), *others = asked
        if others:
            other = others[0][0]
            raise ApiError(400, f"{other} conflicts with {param}; give one constraint.", other)
        try:
            return OutputConstraint(rule_of(value), param)
        except ValueError as error:
            raise ApiError(400, f"{param}: {error}.", param) from None

    def _asked(self) -> Iterator[_Asked]:
        yield "response_format", self.response_format.constraint, lambda given: given.rule
        if self.structured_outputs:
            yield from self.structured_outputs.asked()
        yield "guided_json", self.guided_json, _schema
        yield "guided_regex", self.guided_regex, regex_rule
        yield "guided_choice", self.guided_choice, _choice_rule
        yield "guided_grammar", self.guided_grammar, grammar_rule
        # To SGLang an empty string is no constraint.
        yield "json_schema", None if self.json_schema == "" else self.json_schema, _schema
        yield "regex", self.regex or None, regex_rule
        yield "ebnf", self.ebnf or None, grammar_rule


def _schema(given: object) -> Schema:
    if isinstance(given, str):
        if len(given) > MAX_SCHEMA_CHARS:
            raise ValueError(f"A schema may have at most {MAX_SCHEMA_CHARS} characters")
        try:
            given = from_json(given)
        except ValueError as error:
            raise ValueError(f"The string is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError("Input should be a JSON Schema, as an object or a string that holds one")
    return Schema(given, strict=True)


def _choice_rule(choices: list[str]) -> str:
    if sum(map(len, choices)) > MAX_SCHEMA_CHARS:
        raise ValueError(f"The choices may have at most {MAX_SCHEMA_CHARS} characters in all")
    return choice_rule(choices)
