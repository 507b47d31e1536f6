"""Holds a call's arguments to their schema, in the syntax of the model's format.

llguidance knows only JSON. What another syntax cannot express is written as JSON, a value or all
the arguments, which the parser reads in every format.
"""

import json
import re
from typing import Any

from router.json_schema.rewrite import DEFINITIONS
from router.json_schema.rules import MAX_DISTINCT_SCHEMAS, Schema
from router.output_parsing.cursor import marker
from router.output_parsing.formats import JSON, ObjectSyntax, TagSyntax, argument_fields
from router.output_parsing.grammar.lark import ANY_TEXT, LarkWriter
from router.output_parsing.shapes import ValueShape

Node = dict[str, Any]

_PLAIN_KEY = re.compile(r"[\w$.-]{1,128}")
_OF_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_MOST_DEPTH = 8  # of references and values, past which JSON takes over
_AS_JSON = ValueShape(is_enforced=True)


class ArgumentsWriter:
    def __init__(self, lark: LarkWriter, syntax: ObjectSyntax | TagSyntax) -> None:
        self._lark = lark
        self._syntax = syntax
        self._has_free_rule = False
        self._definitions: Node = {}
        self._values: dict[int, str] = {}  # by the id of their schema, which may be shared

    def enforced(self, schema: Schema) -> tuple[str, ValueShape | None]:
        """The expression, and how the parser must read it, if the schema does not tell."""
        document = self._lark.json.enforceable(schema, "tools")
        if self._syntax != JSON:
            self._lark.json.count_work(document)
        self._definitions, self._values = document.pop("$defs", {}), {}
        syntax, root = self._syntax, self._flat(document)
        # Each value may need a schema of its own, and enough must be left for the other tools.
        is_crowded = self._lark.json.distinct_schemas > MAX_DISTINCT_SCHEMAS // 3
        if syntax == JSON or is_crowded or root is None or not _is_plain_object(root):
            return self._json(document), None
        if not root.get("properties") and root.get("additionalProperties") is not False:
            return self.free(), None
        if isinstance(syntax, ObjectSyntax):
            return self._object(syntax, root, depth=0), None
        tags = {key: self._tag(syntax, key, node) for key, node in _properties(root).items()}
        members = {key: member for key, (member, _) in tags.items()}
        shapes = {key: shape for key, (_, shape) in tags.items()}
        return self._sequence(members, root, ""), ValueShape(members=shapes)

    def free(self) -> str:
        """Any arguments at all."""
        lark, syntax = self._lark, self._syntax
        if syntax == JSON:
            return self._json({"type": "object"})
        if not self._has_free_rule:
            self._has_free_rule = True
            lark.rule(self._free_right_side(syntax), "any_arguments")
        return "any_arguments"

    def _free_right_side(self, syntax: ObjectSyntax | TagSyntax) -> str:
        lark = self._lark
        if isinstance(syntax, TagSyntax):
            values = [lark.followed_by(lark.without(syntax.end), syntax.end)]
            values += [f"any_arguments {lark.literal(syntax.end)}"] * syntax.nests
            return f"({lark.literal(syntax.start)} {lark.one_of(values)})*"
        values, comma = [self._json({})], lark.literal(syntax.separator)
        if syntax.quote != JSON.quote:
            items = f'"[" (any_value ({comma} any_value)*)? "]"'
            scalar = self._json({"type": ["number", "boolean", "null"]})
            values = [self._quoted(syntax, ANY_TEXT), "any_arguments", items, scalar]
        member = f"{lark.literal(syntax.key)} {lark.rule(' | '.join(values), 'any_value')}"
        members = f"({member} ({comma} {member})*)?"
        return f"{lark.literal(syntax.open)} {members} {lark.literal(syntax.close)}"

    def _tag(self, syntax: TagSyntax, key: str, node: Any) -> tuple[str, ValueShape]:
        lark = self._lark
        texts, is_nullable = self._texts(node, syntax.end)
        if not texts:
            start = lark.literal(syntax.start, key=key, is_string="false")
            return f"{start} {self._json(node)} {lark.literal(syntax.end, key=key)}", _AS_JSON
        by_type = {"string": " | ".join(texts)} | (
            {"null": '"null" | "None"'} if is_nullable else {}
        )
        choices = [
            f"{lark.literal(syntax.start, **argument_fields(key, kind))} "
            + lark.followed_by(lark.without(syntax.end, text=text), syntax.end, key=key)
            for kind, text in by_type.items()
        ]
        return lark.one_of(choices), ValueShape(frozenset(by_type), is_enforced=True)

    def _object(self, syntax: ObjectSyntax, node: Node, depth: int) -> str:
        lark, properties = self._lark, _properties(node)
        members = {}
        for key in sorted(properties, key=str.lower) if syntax.sorts_keys else properties:
            value = self._value(syntax, properties[key], depth)
            members[key] = f"{lark.literal(syntax.key, key=key)} {value}"
        sequence = self._sequence(members, node, lark.literal(syntax.separator))
        return lark.rule(f"{lark.literal(syntax.open)} {sequence} {lark.literal(syntax.close)}")

    def _value(self, syntax: ObjectSyntax, node: Any, depth: int) -> str:
        if id(node) not in self._values:
            is_own = syntax.quote != JSON.quote and depth < _MOST_DEPTH
            own = self._own_value(syntax, node, depth + 1) if is_own else None
            self._values[id(node)] = own or self._json(node)
        return self._values[id(node)]

    def _own_value(self, syntax: ObjectSyntax, node: Any, depth: int) -> str | None:
        lark = self._lark
        texts, is_nullable = self._texts(node, syntax.quote)
        if texts:
            return lark.one_of([self._quoted(syntax, " | ".join(texts)), *['"null"'] * is_nullable])
        if (flat := self._flat(node)) is None:
            return None
        if not flat:
            self.free()
            return "any_value"
        if flat.keys() == {"anyOf"} and (branches := [b for b in flat["anyOf"] if b is not False]):
            return lark.one_of([self._value(syntax, branch, depth) for branch in branches])
        if _is_plain_object(flat):
            is_free = not flat.get("properties") and flat.get("additionalProperties") is not False
            return self.free() if is_free else self._object(syntax, flat, depth)
        is_list = flat.get("type") == "array" and flat.keys() <= {"type", "items", "minItems"}
        if not is_list or flat.get("minItems", 0) > 1 or flat.get("items") is False:
            return None
        item = self._value(syntax, flat.get("items", True), depth)
        items = f"({item} ({lark.literal(syntax.separator)} {item})*)"
        return lark.rule(f'"[" {items}{"" if flat.get("minItems") else "?"} "]"')

    def _quoted(self, syntax: ObjectSyntax, text: str) -> str:
        lark, quote = self._lark, syntax.quote
        return f"{lark.literal(quote)} {lark.followed_by(lark.without(quote, text=text), quote)}"

    def _sequence(self, members: dict[str, str], node: Node, separator: str) -> str:
        """In their order, each at most once."""
        lark, required = self._lark, set(node.get("required", ()))
        from_first = from_later = ""  # the rest, where no member has come yet and where one has
        for key, member in reversed(members.items()):
            member, is_required = lark.rule(member), key in required
            present = f"{member} {from_later}"
            from_first = lark.one_of([present] if is_required else [present, from_first])
            later = f"({separator} {member}){'' if is_required else '?'} {from_later}"
            from_later = lark.rule(later)
        return from_first

    def _texts(self, node: Any, end: str) -> tuple[list[str], bool]:
        """The strings that it admits, and whether null too. None if it admits other values."""
        flat = self._flat(node) or {}
        branches = list(map(self._flat, flat["anyOf"])) if flat.keys() == {"anyOf"} else [flat]
        texts, is_nullable = list[str](), False
        for branch in branches:
            if not branch:
                return [], False
            types = branch.get("type", ["string", "null"])
            types = {types} if isinstance(types, str) else set(types)
            values = [branch["const"]] if "const" in branch else branch.get("enum", [])
            is_listed = isinstance(values, list) and values and len(branch.keys() - {"type"}) == 1
            only_type = {"type": branch.get("type")}
            if not types <= {"string", "null"}:
                return [], False
            if is_listed and all(
                _is_plain_text(value, end) for value in values if value is not None
            ):
                strings = [value for value in values if value is not None and "string" in types]
                texts += map(json.dumps, strings)
                is_nullable |= None in values and "null" in types
            # Counting further, beside the end marker, would exhaust llguidance's lexer.
            elif "type" in branch and branch in ({**only_type, "minLength": 1}, only_type):
                texts += ["/(?s:.+)/" if "minLength" in branch else ANY_TEXT] * ("string" in types)
                is_nullable |= "null" in types
            else:
                return [], False
        return texts, is_nullable

    def _flat(self, node: Any, depth: int = 0) -> Node | None:
        """Without `$ref` and `allOf` at its top, if their parts simply add up."""
        if not isinstance(node, dict) or depth > _MOST_DEPTH:
            return {} if node is True else None
        flat = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
        parts = list(node.get("allOf", ()))
        if "$ref" in node:
            parts.append(self._definitions[node["$ref"].removeprefix(DEFINITIONS)])
        if len(parts) > 2:
            return None
        for part in parts:
            more = self._flat(part, depth + 1)
            if more is None or any(flat[key] != more[key] for key in more.keys() & flat):
                return None
            if "properties" in flat and more.keys() & _OF_PLAIN_OBJECT - {"type"}:
                return None
            flat |= more
        return flat

    def _json(self, node: Any) -> str:
        if node == {"type": "boolean"}:  # some templates teach Python's
            return self._lark.rule("/true|false|True|False/")
        document = {} if node is True else node
        if self._definitions and '"$ref"' in json.dumps(document):
            document = document | {"$defs": self._definitions}
        return self._lark.rule(self._lark.json.of_enforceable(document, "tools"))


def _is_plain_object(node: Node) -> bool:
    properties, required = node.get("properties", {}), node.get("required", [])
    return (
        node.get("type") == "object"
        and node.keys() <= _OF_PLAIN_OBJECT
        and (bool(properties) or isinstance(node.get("additionalProperties", True), bool))
        and all(map(_PLAIN_KEY.fullmatch, properties))
        and all(
            isinstance(key, str) and properties.get(key, False) is not False for key in required
        )
    )


def _properties(node: Node) -> Node:
    return {key: own for key, own in node.get("properties", {}).items() if own is not False}


def _is_plain_text(value: object, end: str) -> bool:
    return (
        isinstance(value, str) and value not in ("null", "None") and marker(end).lead not in value
    )
