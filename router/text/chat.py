"""A chat as the router renders it, whichever API it came by."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from router.api.errors import ApiError
from router.json_schema.rules import OutputConstraint, Schema

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)
# "function" is an older name for "tool", kept so that an error names the role that was sent.
ChatRole = Literal["system", "developer", "user", "assistant", "tool", "function"]

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def omitted_note(kind: str) -> str:
    """What stands in a tool's result for an image or a file, so that its agent can go on."""
    return f"[{kind} omitted: this model reads text only]"


class ChatToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # as the model wrote them, so perhaps not JSON


class ChatMessage(NamedTuple):
    role: ChatRole
    content: str
    reasoning: str = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Sequence[ChatToolCall] = ()
    param: str = ""  # where the body has it, such as "input[2]", if not at its place in "messages"


class ChatTool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool
    # {"type": "function", "function": {...}}. Templates print it whole, so unknown keys and the
    # order of keys reach the prompt.
    for_template: dict[str, Any]
    param: str = ""  # where the body has it, if not at its place in "tools"

    @classmethod
    def of(
        cls, name: str, description: str, parameters: dict[str, Any], strict: bool, param: str
    ) -> "ChatTool":
        """A template sees nothing else of it, since fields such as `cache_control` come and go."""
        fields = {"name": name, "description": description, "parameters": parameters}
        function = {key: value for key, value in fields.items() if value}
        for_template = {"type": "function", "function": function}
        return cls(name, description, parameters, strict, for_template, param)

    @property
    def arguments_schema(self) -> Schema:
        return Schema((self.parameters or _NO_PARAMETERS) | {"type": "object"}, self.strict)


class Chat(NamedTuple):
    messages: Sequence[ChatMessage]
    tools: Sequence[ChatTool]
    # "required" asks for at least one call, and "function" for exactly one.
    tool_mode: Literal["none", "auto", "required", "function"]
    tool_names: Sequence[str] | None  # of the tools that may be called, or None for all
    parallel_tool_calls: bool
    output_constraint: OutputConstraint | None
    reasoning_effort: ReasoningEffort | None
    template_kwargs: dict[str, Any]
    thinking_budget_tokens: int | None = None
    add_generation_prompt: bool = True
    # The output goes on from the last message's text. It overrides `add_generation_prompt`.
    continue_final_message: bool = False
    # They may be called too, but a message describes each, so that the prompt's start stays cached.
    unlisted_tools: Sequence[ChatTool] = ()

    @property
    def must_call(self) -> bool:
        return self.tool_mode in ("required", "function")

    def callable_tools(self) -> list[ChatTool]:
        """Raises ApiError if the choice of tools cannot be met."""
        if self.tool_mode == "none":
            return []
        offered = {tool.name: tool for tool in (*self.tools, *self.unlisted_tools)}
        names = offered if self.tool_names is None else dict.fromkeys(self.tool_names)
        for name in names:
            if name not in offered:
                raise ApiError(400, f"tool_choice: {name!r} is not among the tools.", "tool_choice")
        if self.must_call and not names:
            raise ApiError(
                400,
                "tool_choice requires a call, but there are no tools, or only a provider's.",
                "tool_choice",
            )
        return [offered[name] for name in names]
