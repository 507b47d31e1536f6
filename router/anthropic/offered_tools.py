"""Works out which tools a conversation has reached, from `tools` and from its messages."""

from collections.abc import Sequence

from router.anthropic.blocks import (
    ToolByDefinition,
    ToolByName,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
)
from router.anthropic.history import AnyTurn
from router.anthropic.tools import AnyTool, DefinedTool, VersionedTool
from router.api.bounds import MAX_TOOLS
from router.api.errors import ApiError
from router.text.chat import ChatTool


class OfferedTools:
    """A deferred tool joins the end of the list once something refers to it.

    A removed tool stays in the list, which keeps the cached prefix, but cannot be called.
    """

    def __init__(
        self, tools: Sequence[AnyTool], turns: Sequence[AnyTurn], forced_name: str | None
    ) -> None:
        self._known: dict[str, ChatTool] = {}
        self._is_callable: dict[str, bool] = {}  # of the listed tools, in their order
        self._forced_name = forced_name
        # Nobody would run that search, so the model could never find a deferred tool.
        lists_all = any(isinstance(t, VersionedTool) and t.searches_tools for t in tools)
        for index, tool in enumerate(tools):
            if isinstance(tool, DefinedTool):
                self._known[tool.name] = tool.converted(f"tools[{index}]")
                if lists_all or not tool.defer_loading:
                    self._load(tool.name)
            elif tool.name == forced_name:
                cause = f"Only Anthropic's servers can run {forced_name}; this server runs no tools"
                raise ApiError(400, f"tool_choice: {cause}.", "tool_choice")
        for index, turn in enumerate(turns):
            for place, block in enumerate(turn.content):
                if isinstance(block, ToolChangeBlock):
                    self._change(block, f"messages[{index}].content[{place}]")
                elif isinstance(block, ToolResultBlock):
                    for inner in block.content:
                        if isinstance(inner, ToolReferenceBlock):
                            self._load(inner.tool_name)
        if forced_name:
            self._load(forced_name)

    @property
    def listed(self) -> list[ChatTool]:
        return [self._known[name] for name in self._is_callable]

    @property
    def callable_names(self) -> list[str] | None:
        """None if that is all of them."""
        if self._forced_name:
            return [self._forced_name]
        names = [name for name, is_callable in self._is_callable.items() if is_callable]
        return names if len(names) < len(self._is_callable) else None

    def _load(self, name: str) -> None:
        """A history may name a tool that its client no longer has."""
        if name in self._known:
            self._is_callable[name] = True

    def _change(self, block: ToolChangeBlock, param: str) -> None:
        tool = block.tool
        if isinstance(tool, ToolByName):
            name = tool.name
        elif isinstance(tool, ToolByDefinition) and isinstance(tool.definition, DefinedTool):
            name = tool.definition.name
            self._known[name] = tool.definition.converted(f"{param}.tool.definition")
            if len(self._known) > MAX_TOOLS:
                raise ApiError(400, f"{param}: There should be at most {MAX_TOOLS} tools.", param)
        else:
            return
        if block.type == "tool_addition":
            self._load(name)
        elif name in self._is_callable:
            self._is_callable[name] = False
