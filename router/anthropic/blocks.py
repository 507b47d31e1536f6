"""The blocks of a request's messages, and the text that a model reads for each."""

import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from router.anthropic.tools import AnyTool
from router.api.encoded_reasoning import decode_reasoning
from router.api.fields import JsonObject
from router.api.unions import or_text, tagged
from router.text.chat import ChatToolCall, omitted_note


class TextBlock(JsonObject):
    type: Literal["text"]
    text: str


class ImageBlock(JsonObject):
    type: Literal["image"]

    @property
    def text(self) -> str:
        return omitted_note("image")


TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True), or_text(TextBlock)]
_SourceBlock = Annotated[TextBlock | ImageBlock, tagged(TextBlock | ImageBlock)]


class PlainTextSource(JsonObject):
    type: Literal["text"]
    text: str = Field(alias="data")


class BlocksSource(JsonObject):
    type: Literal["content"]
    content: Annotated[list[_SourceBlock], Field(fail_fast=True), or_text(_SourceBlock)]

    @property
    def text(self) -> str:
        return lines(block.text for block in self.content)


class FileSource(JsonObject):
    type: Literal["base64", "url", "file"]

    @property
    def text(self) -> str:
        return omitted_note("PDF" if self.type != "file" else "file")


_Source = PlainTextSource | BlocksSource | FileSource


class DocumentBlock(JsonObject):
    type: Literal["document"]
    source: Annotated[_Source, tagged(_Source)]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return lines([self.title, self.context, self.source.text])


class SearchResultBlock(JsonObject):
    type: Literal["search_result"]
    source: str
    title: str
    content: TextBlocks

    @property
    def text(self) -> str:
        return lines([self.title, self.source, *(block.text for block in self.content)])


class ToolReferenceBlock(JsonObject):
    type: Literal["tool_reference"]
    tool_name: str


_InResult = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
_ResultBlock = Annotated[_InResult, tagged(_InResult)]


class ToolResultBlock(JsonObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_ResultBlock], Field(fail_fast=True), or_text(_ResultBlock)] = Field([])
    is_error: bool = False

    def as_text(self, load_tool: Callable[[str], str]) -> str:
        """No chat template has a place for `is_error`."""
        text = lines(
            load_tool(block.tool_name) if isinstance(block, ToolReferenceBlock) else block.text
            for block in self.content
        )
        says_so = text[:5].lower() == "error"
        return f"Error: {text}" if self.is_error and not says_so else text


class ToolUseBlock(JsonObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    @property
    def call(self) -> ChatToolCall:
        return ChatToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class ThinkingBlock(JsonObject):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def reasoning(self) -> str:
        return self.thinking or decode_reasoning(self.signature)


class CompactionBlock(JsonObject):
    """A summary that Anthropic's servers wrote."""

    type: Literal["compaction"]
    text: str = Field("", alias="content")


class ProviderBlock(JsonObject):
    """What only Anthropic's servers can read or run. It is left out of the prompt."""

    type: Literal[
        "redacted_thinking",
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "advisor_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "mcp_tool_use",
        "mcp_tool_result",
        "mcp_tool_listing",
        "container_upload",
        "fallback",
    ]


class ToolByName(JsonObject):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(JsonObject):
    type: Literal["tool_definition"]
    definition: AnyTool


class McpToolReference(JsonObject):
    type: Literal["mcp_tool_reference", "mcp_toolset_reference"]


_ChangedTool = ToolByName | ToolByDefinition | McpToolReference


class ToolChangeBlock(JsonObject):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[_ChangedTool, tagged(_ChangedTool)]


_FromUser = (
    TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolResultBlock | ProviderBlock
)
_FromAssistant = TextBlock | ThinkingBlock | ToolUseBlock | CompactionBlock | ProviderBlock
UserBlock = Annotated[_FromUser, tagged(_FromUser)]
AssistantBlock = Annotated[_FromAssistant, tagged(_FromAssistant)]
SystemBlock = Annotated[TextBlock | ToolChangeBlock, tagged(TextBlock | ToolChangeBlock)]


def lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
