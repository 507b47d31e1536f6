"""Fields that take one of several objects, told apart by a tag.

pydantic's own tagged union puts the tag in an error's path, which then names no field of the body.
"""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import BeforeValidator, PlainValidator, create_model

from router.api.fields import JsonObject


def tagged(union: Any, tag: str = "type") -> PlainValidator:
    """Each member of `union` has a `Literal` of its own for the field `tag`."""
    members: Mapping[str, type[JsonObject]] = {
        value: member
        for member in get_args(union)
        for value in get_args(member.model_fields[tag].annotation)
    }
    fields: Any = {tag: Literal[tuple(members)]}
    head = create_model("Tag", __base__=JsonObject, **fields)

    def validate(data: object) -> JsonObject:
        value = data.get(tag) if isinstance(data, dict) else None
        return members.get(value if isinstance(value, str) else "", head).model_validate(data)

    return PlainValidator(validate, json_schema_input_type=union)


def or_text(block: Any) -> BeforeValidator:
    """For a list of blocks, where a string is short for one text block."""

    def as_blocks(content: object) -> object:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of blocks")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return BeforeValidator(as_blocks, json_schema_input_type=str | list[block])
