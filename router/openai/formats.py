"""The field `response_format`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from router.api.fields import JsonObject
from router.json_schema.rules import OutputConstraint, Schema


class NamedSchema(JsonObject):
    json_schema: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("The type json_schema needs the field json_schema")
        return self

    @property
    def constraint(self) -> OutputConstraint | None:
        schema = Schema({"type": "object"}, strict=False)
        if self.type == "json_schema" and self.json_schema:
            schema = Schema(self.json_schema.json_schema, self.json_schema.strict)
        return None if self.type == "text" else OutputConstraint(schema, "response_format")
