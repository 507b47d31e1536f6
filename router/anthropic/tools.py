"""The fields `tools` and `tool_choice`."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, field_validator, model_validator

from router.anthropic.client_tools import CLIENT_TOOLS
from router.api.bounds import ArgumentsSchema, CallableName
from router.api.fields import JsonObject
from router.text.chat import ChatTool

_DATED_TYPE = re.compile(r"([a-z0-9_]{1,100})_[0-9]{8}")
_UNDATED_TYPES = ("mcp_toolset", "tool_search_tool_bm25", "tool_search_tool_regex")
# A client runs these too, but they show the model screenshots, or results that come late.
_UNUSABLE_KINDS = ("computer", "computer_toolset", "browser_toolset", "wait")


class DefinedTool(JsonObject):
    type: Literal["custom"] = "custom"
    name: CallableName
    description: str = ""
    input_schema: ArgumentsSchema
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False

    def converted(self, param: str) -> ChatTool:
        examples = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
        description = "\nExample input: ".join([self.description, *examples])
        return ChatTool.of(self.name, description, self.input_schema, self.strict, param)


class VersionedTool(JsonObject):
    """One of Anthropic's own. Those that its servers would run are left out of the prompt."""

    type: str
    name: str = ""

    @field_validator("type")
    @classmethod
    def _usable(cls, given: str) -> str:
        if given not in _UNDATED_TYPES and not _kind_of(given):
            raise ValueError("Input should be 'custom', or a type such as 'bash_20250124'")
        if _kind_of(given) in _UNUSABLE_KINDS:
            raise ValueError(f"{given} is not supported; leave this tool out")
        return given

    @property
    def searches_tools(self) -> bool:
        return self.type.startswith("tool_search_tool_")


def _kind_of(tool_type: object) -> str:
    match = isinstance(tool_type, str) and _DATED_TYPE.fullmatch(tool_type)
    return match[1] if match else ""


def _tool(data: object) -> DefinedTool | VersionedTool:
    if not isinstance(data, dict) or data.get("type") in (None, "custom"):
        return DefinedTool.model_validate(data)
    if spec := CLIENT_TOOLS.get(_kind_of(data["type"])):
        return DefinedTool.model_validate(data | spec._asdict() | {"type": None})
    return VersionedTool.model_validate(data)


AnyTool = Annotated[
    DefinedTool | VersionedTool,
    PlainValidator(_tool, json_schema_input_type=DefinedTool | VersionedTool),
]


class AnthropicToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: CallableName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("The type tool needs the field name")
        return self

    @property
    def forced_name(self) -> str | None:
        return self.name if self.type == "tool" else None

    @property
    def mode(self) -> Literal["none", "auto", "required", "function"]:
        if self.type == "any":
            return "required"
        return "function" if self.type == "tool" else self.type
