"""The fields `tools` and `tool_choice`. To the model, every tool is a function."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from router.api.bounds import MAX_TOOLS
from router.api.errors import ApiError
from router.api.fields import JsonObject
from router.api.json_body import Json
from router.api.unions import by_type
from router.openai.messages import Function, FunctionName
from router.openai.responses.custom_input import PARAMETERS
from router.text.chat import ChatTool

_MAX_NAME_CHARS = 128  # as in `FunctionName`
_AS_FUNCTION = "This built-in tool is not supported; declare it as a function or custom tool"

# Their provider would run them. `tool_search` has nothing to find, as no tool is deferred here.
_HOSTED_TOOLS = (
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video_read",
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
)
# Their client would run them, from calls whose schemas only OpenAI's models know.
_CLIENT_TOOLS = ("apply_patch", "computer", "computer_use_preview", "local_shell")


class FunctionTool(Function):
    type: Literal["function"]

    def converted(self, name: str, preface: str, param: str) -> ChatTool:
        return ChatTool.of(name, preface + self.description, self.parameters, self.strict, param)

    def echoed(self) -> Json:
        return self.model_dump(include={"type", "name", "description", "parameters", "strict"})


class CustomFormat(JsonObject):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _has_its_fields(self) -> Self:
        if self.type == "grammar" and not (self.syntax and self.definition):
            raise ValueError("The type grammar needs the fields syntax and definition")
        return self


class CustomTool(FunctionName):
    type: Literal["custom"]
    description: str = ""
    format: CustomFormat = CustomFormat(type="text")

    def converted(self, name: str, preface: str, param: str) -> ChatTool:
        # Its own description may say not to use JSON, which is true only inside the argument.
        lines = [self.description, "Put the tool's raw text in the argument `input`."]
        if self.format.type == "grammar":
            kind = "Lark grammar" if self.format.syntax == "lark" else "regular expression"
            lines.append(f"That text must match this {kind}:\n{self.format.definition}")
        return ChatTool.of(name, preface + "\n".join(filter(None, lines)), PARAMETERS, False, param)

    def echoed(self) -> Json:
        return self.model_dump(exclude_none=True)


_CALLABLE = {"function": FunctionTool, "custom": CustomTool}
_CallableTool = Annotated[FunctionTool | CustomTool, by_type(_CALLABLE, {})]


class NamespaceTool(FunctionName):
    type: Literal["namespace"]
    description: str = ""
    tools: list[_CallableTool] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def echoed(self) -> Json:
        own = self.model_dump(exclude={"tools"})
        return own | {"tools": [tool.echoed() for tool in self.tools]}


class ShellEnvironment(JsonObject):
    type: str = "local"


class ProviderTool(JsonObject):
    """It is left out of the prompt."""

    type: str = Field(json_schema_extra={"enum": [*_HOSTED_TOOLS]})
    environment: ShellEnvironment = ShellEnvironment()

    @model_validator(mode="after")
    def _is_hosted(self) -> Self:
        if self.type == "shell" and self.environment.type == "local":
            raise ValueError(_AS_FUNCTION)
        return self


AnyTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | ProviderTool,
    by_type(
        _CALLABLE | {"namespace": NamespaceTool} | dict.fromkeys(_HOSTED_TOOLS, ProviderTool),
        dict.fromkeys(_CLIENT_TOOLS, _AS_FUNCTION),
    ),
]


class CallTarget(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


class FlatTools:
    """A request's tools without their namespaces, each under a name of its own."""

    def __init__(self, declared: Sequence[tuple[str, AnyTool]]) -> None:
        """Takes each tool with its place in the body."""
        self.chat_tools: list[ChatTool] = []
        self.targets: dict[str, CallTarget] = {}  # by the name that the model sees
        self._flat_names: dict[tuple[str | None, str], str] = {}
        self._outer_names = {
            tool.name for _, tool in declared if isinstance(tool, FunctionTool | CustomTool)
        }
        for param, tool in declared:
            if isinstance(tool, NamespaceTool):
                # Only its first tool repeats what it says.
                preface = tool.description and f"Tools of {tool.name}: {tool.description}\n\n"
                for index, inner in enumerate(tool.tools):
                    self._add(inner, tool.name, "" if index else preface, f"{param}.tools[{index}]")
            elif not isinstance(tool, ProviderTool):
                self._add(tool, None, "", param)

    def flat_name(self, namespace: str | None, name: str) -> str:
        """Also of a tool that the history calls but that is no longer offered."""
        if not namespace:
            return name
        if known := self._flat_names.get((namespace, name)):
            return known
        flat = f"{namespace}__{name}"
        if len(flat) <= _MAX_NAME_CHARS and not (flat in self._outer_names or flat in self.targets):
            return flat
        digest = hashlib.sha256(f"{namespace} {name}".encode()).hexdigest()[:8]
        return f"{flat[: _MAX_NAME_CHARS - len(digest) - 1]}_{digest}"

    def chosen_names(self, namespace: str | None, name: str) -> list[str]:
        """A choice has no need of a namespace, unless a tool outside them has the same name."""
        if namespace or name in self._outer_names:
            return [self.flat_name(namespace, name)]
        return [flat for flat, target in self.targets.items() if target.name == name] or [name]

    def names_in(self, namespace: str) -> list[str]:
        names = [flat for flat, target in self.targets.items() if target.namespace == namespace]
        return names or [namespace]

    def _add(
        self, tool: FunctionTool | CustomTool, namespace: str | None, preface: str, param: str
    ) -> None:
        flat = self.flat_name(namespace, tool.name)
        if flat in self.targets:
            raise ApiError(400, f"{param}: An earlier tool is also named {tool.name!r}.", param)
        if len(self.targets) == MAX_TOOLS:
            raise ApiError(400, f"{param}: There should be at most {MAX_TOOLS} tools.", param)
        self._flat_names[namespace, tool.name] = flat
        self.targets[flat] = CallTarget(tool.name, namespace, isinstance(tool, CustomTool))
        self.chat_tools.append(tool.converted(flat, preface, param))


class ChosenTool(JsonObject):
    type: str = Field(max_length=_MAX_NAME_CHARS)
    name: str | None = Field(None, max_length=_MAX_NAME_CHARS)
    namespace: str | None = Field(None, max_length=_MAX_NAME_CHARS)

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if self.type in (*_CALLABLE, "namespace") and not self.name:
            raise ValueError(f"The type {self.type} needs the field name")
        return self

    def flat_names(self, tools: FlatTools) -> Iterator[str]:
        if self.name and self.type == "namespace":
            yield from tools.names_in(self.name)
        elif self.name and self.type in _CALLABLE:
            yield from tools.chosen_names(self.namespace, self.name)


class ResponsesToolChoice(ChosenTool):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] | None = Field(None, max_length=MAX_TOOLS)

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.type in (*_HOSTED_TOOLS, *_CLIENT_TOOLS):
            raise ValueError(f"This server has no {self.type} tool; choose a function")
        if self.type not in ("none", "auto", "required", "allowed_tools", *_CALLABLE):
            raise ValueError("Input should be 'none', 'auto', 'required', a tool or allowed_tools")
        if (self.type == "allowed_tools") != (self.tools is not None):
            raise ValueError("The type allowed_tools and the field tools go together")
        return self

    @property
    def tool_mode(self) -> Literal["none", "auto", "required", "function"]:
        match self.type:
            case "none" | "auto" | "required":
                return self.type
            case "allowed_tools":
                return self.mode
        return "function"

    def tool_names(self, tools: FlatTools) -> list[str] | None:
        """Of the tools that it picks out, if it does."""
        if self.tools is None and self.type not in _CALLABLE:
            return None
        chosen = [self] if self.tools is None else self.tools
        return list(dict.fromkeys(name for tool in chosen for name in tool.flat_names(tools)))

    def echoed(self) -> Json | str:
        if self.tools is not None:
            return self.model_dump(include={"type", "mode", "tools"}, exclude_none=True)
        return {"type": self.type, "name": self.name} if self.type in _CALLABLE else self.type
