"""Writes JSON Schemas as rules of the grammars that workers hold output to."""

import json
import math
from typing import Any, NamedTuple

from router.api.errors import ApiError
from router.json_schema.references import SchemaError
from router.json_schema.rewrite import rewritten
from router.json_schema.work import work_of
from wire.grammars import COSTLY

MAX_GRAMMAR_CHARS = 1 << 20
MAX_DISTINCT_SCHEMAS = 250  # llguidance numbers a grammar's parts in one byte
# Of one schema. They bound the stack that compiling it takes; see engine/sampling/grammar_trial.py.
MAX_SCHEMA_CHARS = 1 << 18
MAX_SCHEMA_OBJECTS = 5000

# No other whitespace, since a model that may write any amount of it sometimes never stops.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MOST_CHEAP_WORK = 10_000  # about a tenth of a second at worst


class Schema(NamedTuple):
    document: dict[str, Any]
    strict: bool  # what cannot be enforced is refused, and not left out


class OutputConstraint(NamedTuple):
    """What an answer must match."""

    rule: Schema | str  # a string is the right side of a rule, in llguidance's Lark
    param: str  # the field that asked for it, which errors name


class JsonRules:
    """One grammar's JSON rules, in llguidance's Lark. Workers find out whether they compile."""

    def __init__(self) -> None:
        self._work = 0.0
        self._given_chars = self._chars = 0
        self._texts: set[str] = set()

    @property
    def distinct_schemas(self) -> int:
        return len(self._texts)

    @property
    def last_lines(self) -> str:
        return COSTLY if self._work > _MOST_CHEAP_WORK else ""

    def right_side(self, schema: Schema | str, param: str) -> str:
        if isinstance(schema, str):
            if schema.startswith("%lark"):  # nothing bounds the cost of a client's own grammar
                self._work = math.inf
            return schema
        return self.of_enforceable(self.enforceable(schema, param), param)

    def enforceable(self, schema: Schema, param: str) -> dict[str, Any]:
        """In the keywords that llguidance enforces."""
        try:
            self._given_chars += _checked_size(schema.document, param)
            _check_total(self._given_chars, param)
            return rewritten(*schema)
        except (SchemaError, RecursionError) as error:
            cause = error if isinstance(error, SchemaError) else "it is nested too deeply"
            message = f"{param}: The schema cannot be enforced: {cause}."
            raise ApiError(400, message, param) from None

    def of_enforceable(self, document: dict[str, Any], param: str) -> str:
        text = json.dumps(document | {"x-guidance": _LAYOUT})
        if text not in self._texts:
            self._texts.add(text)
            self._chars += len(text)
            _check_total(self._chars, param)
            self.count_work(document)
        if len(self._texts) > MAX_DISTINCT_SCHEMAS:
            message = f"{param}: At most {MAX_DISTINCT_SCHEMAS} different schemas can be enforced."
            raise ApiError(400, message, param)
        return f"%json {text}"

    def count_work(self, document: dict[str, Any]) -> None:
        self._work += work_of(document)


def whole_grammar(constraint: OutputConstraint) -> str:
    """For output that has neither reasoning nor calls."""
    rules = JsonRules()
    return f"start: {rules.right_side(*constraint)}{rules.last_lines}"


def _check_total(chars: int, param: str) -> None:
    if chars > MAX_GRAMMAR_CHARS:
        message = f"{param}: Schemas may have {MAX_GRAMMAR_CHARS} characters in all."
        raise ApiError(400, message, param)


def _checked_size(document: dict[str, Any], param: str) -> int:
    try:
        text = json.dumps(document, allow_nan=False)
    except ValueError:
        message = f"{param}: The schema has a number that is not finite."
        raise ApiError(400, message, param) from None
    if len(text) > MAX_SCHEMA_CHARS or text.count("{") > MAX_SCHEMA_OBJECTS:
        limits = f"{MAX_SCHEMA_CHARS} characters and {MAX_SCHEMA_OBJECTS} objects"
        raise ApiError(400, f"{param}: A schema may have at most {limits}.", param)
    return len(text)
