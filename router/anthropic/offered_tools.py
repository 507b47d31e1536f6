"""The tools that a conversation has reached, from `tools` and then from its messages."""

import json
from collections.abc import Sequence

from router.anthropic.blocks import ToolByDefinition, ToolByName, ToolChangeBlock
from router.anthropic.tools import AnyTool, DefinedTool, VersionedTool
from router.api.bounds import MAX_TOOLS
from router.api.errors import ApiError
from router.text.chat import ChatTool


class OfferedTools:
    """The list is at the start of the prompt, so no message changes it.

    A message that loads or removes a tool says so in its own text, which the methods here return.
    Call them in the order of the messages.
    """

    def __init__(self, tools: Sequence[AnyTool], forced_name: str | None) -> None:
        self.listed: list[ChatTool] = []
        self.unlisted: list[ChatTool] = []  # that messages have defined
        self._deferred: dict[str, ChatTool] = {}
        self._forced_name = forced_name
        # Nobody would run that search, so the model could never find a deferred tool.
        lists_all = any(isinstance(t, VersionedTool) and t.searches_tools for t in tools)
        for index, tool in enumerate(tools):
            if isinstance(tool, DefinedTool):
                converted = tool.converted(f"tools[{index}]")
                if tool.defer_loading and not lists_all:
                    self._deferred[tool.name] = converted
                else:
                    self.listed.append(converted)
            elif tool.name == forced_name:
                cause = f"Only Anthropic's servers can run {forced_name}; this server runs no tools"
                raise ApiError(400, f"tool_choice: {cause}.", "tool_choice")
        self._is_callable = {tool.name: True for tool in self.listed}

    def load(self, name: str) -> str:
        """A definition is written once, so that many references cannot multiply it."""
        if tool := self._deferred.pop(name, None):
            # Only the list tells a model how to write a call.
            (self.unlisted if self.listed else self.listed).append(tool)
            self._is_callable[name] = True
            definition = json.dumps(tool.for_template["function"], ensure_ascii=False)
            return f"[tool available: {definition}]"
        if name not in self._is_callable:  # a history may name a tool that its client has lost
            return f"[tool unavailable: {name}]"
        self._is_callable[name] = True
        return f"[tool available: {name}]"

    def change(self, block: ToolChangeBlock, param: str) -> str:
        tool = block.tool
        if isinstance(tool, ToolByName):
            name = tool.name
        elif isinstance(tool, ToolByDefinition) and isinstance(tool.definition, DefinedTool):
            name = tool.definition.name
            self._deferred[name] = tool.definition.converted(f"{param}.tool.definition")
            if len(self.listed) + len(self.unlisted) + len(self._deferred) > MAX_TOOLS:
                raise ApiError(400, f"{param}: There should be at most {MAX_TOOLS} tools.", param)
        else:
            return ""
        if block.type == "tool_addition":
            return self.load(name)
        if name in self._is_callable:
            self._is_callable[name] = False
        return f"[tool unavailable: {name}]"

    def finish(self) -> list[str] | None:
        """After the last message. Returns the names that may be called, or None for all."""
        if self._forced_name:
            if tool := self._deferred.pop(self._forced_name, None):
                self.listed.append(tool)
            return [self._forced_name]
        names = [name for name, is_callable in self._is_callable.items() if is_callable]
        return names if len(names) < len(self._is_callable) else None
