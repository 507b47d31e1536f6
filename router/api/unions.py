"""Fields that take one of several objects, told apart by a tag.

pydantic's own tagged union puts the tag in an error's path, which then names no field of the body.
"""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Any, get_args

from pydantic import BeforeValidator, Field, PlainValidator, field_validator

from router.api.fields import JsonObject


def by_type(
    models: Mapping[str, type[JsonObject]],
    refusals: Mapping[str, str],
    default: str | None = None,
    tag: str = "type",
) -> PlainValidator:
    """`refusals` say why some values of the tag are not supported."""

    class Tag(JsonObject):
        value: str = Field(alias=tag) if default is None else Field(default, alias=tag)

        @field_validator("value")
        @classmethod
        def _is_known(cls, value: str) -> str:
            if value not in models:
                known = f"Input should be one of {', '.join(map(repr, models))}, not {value!r:.40}"
                raise ValueError(refusals.get(value, known))
            return value

    def validate(data: object) -> JsonObject:
        value = data.get(tag) if isinstance(data, dict) else None
        if not (isinstance(value, str) and value in models):
            value = Tag.model_validate(data).value
        return models[value].model_validate(data)

    return PlainValidator(validate, json_schema_input_type=reduce(or_, models.values()))


def tagged(union: Any, tag: str = "type") -> PlainValidator:
    """Each member of `union` has a `Literal` of its own for the field `tag`."""
    models = {
        value: member
        for member in get_args(union)
        for value in get_args(member.model_fields[tag].annotation)
    }
    return by_type(models, {}, tag=tag)


def or_text(block: Any) -> BeforeValidator:
    """For a list of blocks, where a string is short for one text block."""

    def as_blocks(content: object) -> object:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of blocks")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return BeforeValidator(as_blocks, json_schema_input_type=str | list[block])
