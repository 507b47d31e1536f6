"""Rewrites a schema in the keywords that llguidance enforces.

What has no such spelling is left out, so that more is admitted, or is refused if it is strict.
"""

import json
import re
import sys
from decimal import Decimal
from itertools import groupby, pairwise, permutations
from typing import Any

from router.json_schema.patterns import MAX_REGEX_PARTS, Respelled, parts_of, respelled
from router.json_schema.references import References, SchemaError
from router.json_schema.string_formats import BUILT_IN, PATTERNS, UNENFORCEABLE
from router.json_schema.values import TYPES, Values, part, types_of

Node = dict[str, Any]

DEFINITIONS = "#/$defs/"
_APPLICATORS = frozenset(("const", "enum", "allOf", "anyOf", "oneOf", "$ref"))
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_OF_ANY_TYPE = _APPLICATORS | {"type", "not", "if", "$dynamicRef", "$recursiveRef"}
_OF_NUMBERS = frozenset((*_BOUNDS, "multipleOf"))
_OF_STRINGS = frozenset(("minLength", "maxLength", "pattern", "format"))
_OF_ARRAYS = frozenset(
    ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems")
)
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_OF_OBJECTS = frozenset(
    ("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "required")
) | {"propertyNames", "minProperties", "maxProperties", *_DEPENDENCIES}
_CONSTRAINTS = _OF_ANY_TYPE | _OF_NUMBERS | _OF_STRINGS | _OF_ARRAYS | _OF_OBJECTS

_NEVER_REACHED = 1 << 31  # characters, items or properties
_SMALLEST_BOUND = 1e-20
_LARGEST_DIVISOR = 100_000  # of a multipleOf: each remainder is a state of the lexer
_MOST_OPTIONAL = 1000  # see _MOST_ROW_ITEMS in engine/sampling/grammars.py
_MOST_SET_MEMBERS = 4  # all their orders are listed


def rewritten(schema: Node, strict: bool) -> Node:
    """Raises SchemaError. All its references lead to its own `$defs`."""
    return _Rewriter(schema, strict).document()


def _admits_all(node: Any) -> bool:
    return node is True or (isinstance(node, dict) and _CONSTRAINTS.isdisjoint(node))


def _admits_nothing(node: Any) -> bool:
    if not isinstance(node, dict) or "not" not in node:
        return node is False
    # The second is zod-to-json-schema's word for anything, where its target is OpenAI.
    negated = node["not"]
    return _admits_all(negated) or negated == {"$ref": "#/definitions/OpenAiAnyType"}


def _counts(node: Node, least: str, most: str) -> Node:
    counts = {key: node[key] for key in (least, most) if key in node}
    for key, count in counts.items():
        if type(count) not in (int, float) or count < 0 or count % 1:
            raise SchemaError(f"{key} must be a whole number")
    return {k: int(n) for k, n in counts.items() if k == least or n < _NEVER_REACHED}


def _respelled(pattern: str) -> Respelled:
    if parts_of(pattern) > MAX_REGEX_PARTS:
        raise SchemaError(f"a pattern may have at most {MAX_REGEX_PARTS} groups and quantifiers")
    return respelled(pattern)


def _add(out: Node, constraint: Node) -> None:
    out.setdefault("allOf", []).append(constraint)


class _Rewriter:
    def __init__(self, root: Node, strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._references = References(root)
        self._values = Values(self._references)
        self._names: dict[int, str] = {}
        self._pending: list[tuple[str, Any]] = []

    def document(self) -> Node:
        root, definitions = self._schema(self._root), {}
        if root is False:
            raise SchemaError("no text satisfies it")
        while self._pending:
            name, node = self._pending.pop()
            definitions[name] = self._schema(node)
        return ({} if root is True else root) | ({"$defs": definitions} if definitions else {})

    def _give_up(self, what: str) -> None:
        if self._strict:
            raise SchemaError(f"it is strict, and has {what}")

    def _shared(self, node: Any) -> Node | bool:
        """A reference to it. The client's own may point into parts that are rewritten."""
        if _admits_all(node) or _admits_nothing(node):
            return _admits_all(node)
        if id(node) not in self._names:
            self._names[id(node)] = str(len(self._names))
            self._pending.append((self._names[id(node)], node))
        return {"$ref": DEFINITIONS + self._names[id(node)]}

    def _schema(self, node: Any) -> Node | bool:
        if not isinstance(node, dict | bool):
            raise SchemaError("a schema must be an object or a boolean")
        if isinstance(node, bool) or _admits_nothing(node):
            return node is True
        self._values.spend(1)
        types = self._types(node)
        own: Node = {}
        if "type" in node or len(types) < len(TYPES):
            own["type"] = types[0] if len(types) == 1 else types
        if not _OF_NUMBERS.isdisjoint(node) and ("number" in types or "integer" in types):
            own |= self._number(node)
        if not _OF_STRINGS.isdisjoint(node) and "string" in types:
            own |= self._string(node)
        if not _OF_ARRAYS.isdisjoint(node) and "array" in types:
            own |= self._array(node, own)
        if not _OF_OBJECTS.isdisjoint(node) and "object" in types:
            own |= self._object(node)
        if "if" in node and not all(_admits_all(node.get(k, True)) for k in ("then", "else")):
            self._give_up("if")
        for key in node.keys() & {"$dynamicRef", "$recursiveRef"}:
            self._give_up(key)
        return own if _APPLICATORS.isdisjoint(node) else self._combined(node, own)

    def _types(self, node: Node) -> list[str]:
        types, negated = types_of(node), node.get("not", False)
        if _admits_nothing(negated) or self._values.are_disjoint(node, negated):
            return types
        if isinstance(negated, dict) and negated.keys() & _CONSTRAINTS == {"type"}:
            banned = types_of(negated)
            if "number" in banned or "integer" not in banned or "number" not in types:
                return [t for t in types if {t, t.replace("integer", "number")}.isdisjoint(banned)]
        self._give_up("not")
        return types

    def _combined(self, node: Node, own: Node) -> Node | bool:
        """In the client's order of keywords, since that decides the order of properties."""
        parts: list[Node | bool] = []
        for key, value in node.items():
            if key == "properties":
                parts.append(own)
            elif key in ("const", "enum"):
                parts.append({key: value})
            elif key == "$ref":
                parts.append(self._shared(self._references.target(node)))
            elif key == "allOf":
                parts += map(self._schema, part(node, key, list))
            elif key in ("anyOf", "oneOf"):
                branches = part(node, key, list)
                # llguidance refuses a oneOf unless it sees, without references, that none overlap.
                is_any = key == "anyOf" or not self._strict or self._values.are_exclusive(branches)
                parts.append({"anyOf" if is_any else key: list(map(self._schema, branches))})
        parts = [p for p in (parts if "properties" in node else [own, *parts]) if p != {}]
        return parts[0] if len(parts) == 1 else {"allOf": parts}

    def _number(self, node: Node) -> Node:
        out = {key: node[key] for key in node if key in _OF_NUMBERS}
        for key, outward in _BOUNDS.items():
            if not isinstance(bound := out.get(key), int | float):
                continue
            if abs(bound) >= 2**63 - 512:  # the nearest double overflows llguidance's integers
                del out[key]
                if bound * outward < sys.float_info.max:
                    self._give_up(f"a {key} as large as 2^63")
                if bound * outward < 0:
                    out[key] = -outward * 2**62
            elif 0 < abs(bound) < _SMALLEST_BOUND:
                self._give_up(f"a {key} as small as {_SMALLEST_BOUND}")
                out[key] = outward * _SMALLEST_BOUND if bound * outward > 0 else 0
        if type(step := out.get("multipleOf")) in (int, float):
            exact = Decimal(str(step))
            places = max(-int(exact.normalize().as_tuple().exponent), 0)
            if places > 4 or abs(exact.scaleb(places)) > _LARGEST_DIVISOR:
                self._give_up("a multipleOf with so many digits")
                del out["multipleOf"]
        return out

    def _string(self, node: Node) -> Node:
        out, name = _counts(node, "minLength", "maxLength"), str(node.get("format"))
        patterns: list[str] = []
        if "pattern" in node:
            if not isinstance(node["pattern"], str):
                raise SchemaError("pattern must be a string")
            self._values.spend(len(node["pattern"]) // 4)
            patterns, is_exact = _respelled(node["pattern"])
            if not is_exact:
                self._give_up(r"a pattern with a look-around, \b or a back-reference")
        if name in BUILT_IN:
            out["format"] = name
        elif name in PATTERNS and not patterns:  # zod's own pattern says what it means by the name
            patterns = [PATTERNS[name]]
        elif name in UNENFORCEABLE:
            self._give_up(f"the format {name}")
        for pattern in patterns[1:]:
            _add(out, {"pattern": pattern})
        return out | ({"pattern": patterns[0]} if patterns else {})

    def _array(self, node: Node, so_far: Node) -> Node:
        out = _counts(node, "minItems", "maxItems")
        is_old = isinstance(node.get("items"), list)
        first, rest = ("items", "additionalItems") if is_old else ("prefixItems", "items")
        if first in node:
            out["prefixItems"] = list(map(self._schema, part(node, first, list)))
        if (items := self._rest(node, rest, "unevaluatedItems")) is not True:
            out["items"] = self._schema(items)
        if "contains" in node and (node.get("minContains") != 0 or "maxContains" in node):
            self._give_up("contains")
        if node.get("uniqueItems") and out.get("maxItems", 2) > 1:
            members = self._values.listed(self._values.followed(items))
            is_plain = first not in node and so_far.get("type") == "array"
            if is_plain and members is not None and len(members) <= _MOST_SET_MEMBERS:
                members = [m for at, m in enumerate(members) if m not in members[:at]]
                orders = [
                    list(p) for n in range(len(members) + 1) for p in permutations(members, n)
                ]
                self._values.spend(len(json.dumps(orders)) // 8)
                out["enum"] = orders
            else:
                self._give_up("uniqueItems")
        return out

    def _rest(self, node: Node, key: str, unevaluated: str) -> Any:
        """The schema for the items or properties that have none of their own."""
        if key in node or _admits_all(node.get(unevaluated, True)):
            return node.get(key, True)
        if _APPLICATORS.isdisjoint(node) and node.keys().isdisjoint(
            ("if", "contains", "dependentSchemas")
        ):
            return node[unevaluated]
        self._give_up(unevaluated)
        return True

    def _object(self, node: Node) -> Node:
        properties = {k: self._schema(v) for k, v in part(node, "properties", dict).items()}
        out: Node = {"properties": properties, "required": part(node, "required", list)}
        rest = self._rest(node, "additionalProperties", "unevaluatedProperties")
        by_pattern = self._by_pattern(part(node, "patternProperties", dict))
        if by_pattern is None:
            rest = True
        elif by_pattern:
            out["patternProperties"] = by_pattern
        if "propertyNames" not in node or not self._hold_names(node["propertyNames"], rest, out):
            out["additionalProperties"] = self._schema(rest)
        required = set(map(str, out["required"]))
        runs = groupby(out["properties"], required.__contains__)
        if any(len(list(run)) > _MOST_OPTIONAL for is_required, run in runs if not is_required):
            raise SchemaError(f"the limit is {_MOST_OPTIONAL} optional properties in a row")
        for key in _DEPENDENCIES:
            for needs in part(node, key, dict).values():
                is_met = isinstance(needs, list) and required.issuperset(map(str, needs))
                if not (is_met or _admits_all(needs)):
                    self._give_up(key)
        return out | self._sizes(node, out, required)

    def _by_pattern(self, given: Node) -> Node | None:
        """None if it cannot be told which names they cover."""
        keys = [_respelled(pattern) for pattern in given]
        if not all(key.is_exact and len(key.patterns) == 1 for key in keys):
            self._give_up(r"patternProperties with a look-around, \b or a back-reference")
            return None
        patterns = [key.patterns[0] for key in keys]
        schemas = list(map(self._schema, given.values()))
        if self._strict or len(patterns) < 2 or _begin_differently(patterns):
            return dict(zip(patterns, schemas, strict=True))
        return {"|".join(patterns): {"anyOf": schemas}}  # llguidance refuses those that overlap

    def _hold_names(self, given: Any, rest: Any, out: Node) -> bool:
        """Returns whether it has closed the object to other names."""
        names = self._values.followed(given)
        if branches := [self._values.followed(b) for b in part(names, "anyOf", list)]:
            lists = [self._values.listed(branch) for branch in branches]
            if None not in lists:
                names = {"enum": [name for listed in lists for name in listed or ()]}
        listed = self._values.listed(names)
        others = names.keys() & (_OF_ANY_TYPE - {"type", "const", "enum"})
        string = self._string(names)
        if listed is None and not others and not string:
            return False
        if "patternProperties" in out or others:
            self._give_up("such propertyNames")
            return False
        if listed is not None:
            if string:
                self._give_up("such propertyNames")
            # pydantic lists the numbers of an IntEnum, and reads them from strings.
            keys = dict.fromkeys(n if isinstance(n, str) else json.dumps(n) for n in listed)
            known = {k: v for k, v in out["properties"].items() if k in keys}
            out["properties"] = known | {k: self._shared(rest) for k in keys if k not in known}
        else:
            name = string.pop("format", None)
            if not (pattern := string.pop("pattern", None) or PATTERNS.get(name)):
                least, most = string.pop("minLength", 0), string.pop("maxLength", "")
                pattern = f"^(?s:.{{{least},{most}}})$"
                string |= {"format": name} if name else {}
            if string or out["properties"]:
                self._give_up("such propertyNames")
            if out["properties"]:
                return False
            out["patternProperties"] = {pattern: self._schema(rest)}
        out["additionalProperties"] = False
        return True

    def _sizes(self, node: Node, out: Node, required: set[str]) -> Node:
        """llguidance counts optional properties only to one, and only in a closed object."""
        sizes = _counts(node, "minProperties", "maxProperties")
        if not self._strict and not _APPLICATORS.isdisjoint(node):  # they may add optional ones
            return {}
        if not sizes or not (optional := out["properties"].keys() - required):
            return sizes
        is_closed = out["additionalProperties"] is False and "patternProperties" not in out
        for key, size in list(sizes.items()):
            spare = size - len(required)
            if not (is_closed and spare == 1):
                del sizes[key]
                is_met = spare <= 0 if key[:3] == "min" else is_closed and spare >= len(optional)
                if not is_met:
                    self._give_up(f"{key} beside optional properties")
        return sizes


def _begin_differently(patterns: list[str]) -> bool:
    starts = [re.match(r"\^([\w-]+)(?![*?{])", p) if "|" not in p else None for p in patterns]
    heads = sorted(start[1] if start else "" for start in starts)
    return not any(later.startswith(head) for head, later in pairwise(heads))
