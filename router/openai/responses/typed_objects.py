"""Validates an object as the model that its `type` selects."""

from collections.abc import Mapping
from functools import reduce
from operator import or_

from pydantic import PlainValidator

from router.api.fields import JsonObject


def by_type(
    models: Mapping[str, type[JsonObject]], refusals: Mapping[str, str], default: str | None = None
) -> PlainValidator:
    """Unlike a tagged union, it keeps the tag out of an error's path, and says why it refuses."""

    def validate(data: object) -> JsonObject:
        if not isinstance(data, dict):
            raise ValueError("Input should be an object")
        kind = default if data.get("type") is None else data["type"]
        if not isinstance(kind, str):
            raise ValueError("The field type should be a string")
        if kind not in models:
            raise ValueError(refusals.get(kind, f"The type {kind!r:.40} is not supported"))
        return models[kind].model_validate(data)

    return PlainValidator(validate, json_schema_input_type=reduce(or_, models.values()))
