"""What the parser needs of a tool's schema: where arguments have no quotes, `1` may be a string."""

from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from router.json_schema.references import References, SchemaError

_TYPE_NAMES: dict[type, str] = {str: "string", bool: "boolean", int: "number", float: "number"}
_TYPE_NAMES |= {list: "array", dict: "object", type(None): "null"}
ANY_TYPE = frozenset(_TYPE_NAMES.values())
_MOST_BRANCHES = 32  # that are followed for one value
_MOST_SAMPLED_VALUES = 64  # of an enum or a list of types


@dataclass(slots=True)
class ValueShape:
    types: frozenset[str] = ANY_TYPE  # an integer is a number
    members: Mapping[str, "ValueShape"] = field(default_factory=dict)
    items: "ValueShape | None" = None
    # A grammar holds the output to it, so that a value which is not text is JSON.
    is_enforced: bool = False

    @property
    def is_text(self) -> bool:
        return self.types - {"null"} == {"string"}


def shape_of(schema: dict[str, Any], nests: bool) -> ValueShape:
    """It takes any schema, and time in proportion to it. Without `nests`, it is one level deep."""
    references = References(schema)
    root = ValueShape()
    shapes, pending = {id(schema): root}, [schema]
    members_of: dict[int, dict[str, ValueShape]] = {}

    def shape(node: Any) -> ValueShape:
        if id(node) not in shapes:
            shapes[id(node)] = ValueShape()
            pending.append(node)
        return shapes[id(node)]

    while pending:
        own = shapes[id(node := pending.pop())]
        branches, own.types = _branches(node, references)
        if own is not root and not nests:
            continue
        maps = []
        for branch in branches:
            if isinstance(properties := branch.get("properties"), dict):
                if id(properties) not in members_of:
                    members_of[id(properties)] = {k: shape(v) for k, v in properties.items()}
                maps.append(members_of[id(properties)])
            if isinstance(branch.get("items"), dict):
                own.items = own.items or shape(branch["items"])
        own.members = ChainMap(*maps)
    return root


def _branches(node: Any, references: References) -> tuple[list[dict[str, Any]], frozenset[str]]:
    """The schemas that describe a value, and the types that they name."""
    branches, types = [node] if isinstance(node, dict) else [], set()
    for branch in branches:  # which grows
        stated = _stated_types(branch)
        types |= stated
        more = [*_listed(branch, "anyOf"), *_listed(branch, "oneOf")]
        if not stated and any(each in ({}, True) for each in more):
            types |= ANY_TYPE
        more += _listed(branch, "allOf")
        with suppress(SchemaError):
            more += [references.target(branch)] if "$ref" in branch else []
        room = _MOST_BRANCHES - len(branches)
        branches += [each for each in more if isinstance(each, dict)][:room]
    return branches, frozenset(types & ANY_TYPE) or ANY_TYPE


def _stated_types(node: dict[str, Any]) -> set[str]:
    names = _listed(node, "type") or [node.get("type")]
    types = {name.lower().replace("integer", "number") for name in names if isinstance(name, str)}
    values = [node["const"]] if "const" in node else _listed(node, "enum")
    types = types or {_TYPE_NAMES[type(value)] for value in values}
    return types | {"null"} if node.get("nullable") is True else types


def _listed(node: dict[str, Any], key: str) -> list[Any]:
    return node[key][:_MOST_SAMPLED_VALUES] if isinstance(node.get(key), list) else []
