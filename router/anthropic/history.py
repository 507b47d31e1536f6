"""The field `messages`, and its conversion to a chat's messages.

A later turn's messages must convert to an extension of an earlier turn's, or its prompt would miss
the cache. So a message's form depends on no later message, unless the client asks for that.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from router.anthropic.blocks import (
    AssistantBlock,
    CompactionBlock,
    DocumentBlock,
    FileSource,
    ImageBlock,
    ProviderBlock,
    SystemBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserBlock,
    lines,
)
from router.anthropic.offered_tools import OfferedTools
from router.api.errors import ApiError
from router.api.fields import JsonObject
from router.api.unions import or_text, tagged
from router.text.chat import ChatMessage, ReasoningEffort


class UserMessageParam(JsonObject):
    role: Literal["user"]
    content: Annotated[list[UserBlock], Field(min_length=1, fail_fast=True), or_text(UserBlock)]


class AssistantMessageParam(JsonObject):
    role: Literal["assistant"]
    content: Annotated[list[AssistantBlock], Field(fail_fast=True), or_text(AssistantBlock)]


class EffortConfig(JsonObject):
    effort: ReasoningEffort | None = None


class SystemMessageParam(JsonObject):
    role: Literal["system"]
    content: Annotated[list[SystemBlock], Field(fail_fast=True), or_text(SystemBlock)] = Field([])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = EffortConfig()


_Turn = UserMessageParam | AssistantMessageParam | SystemMessageParam
AnyTurn = Annotated[_Turn, tagged(_Turn, "role")]


def chat_messages(turns: Sequence[AnyTurn], tools: OfferedTools) -> Iterator[ChatMessage]:
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
    for is_assistant, run in groupby(range(len(turns)), lambda i: turns[i].role == "assistant"):
        indices = list(run)
        if is_assistant:  # some clients give each block of a reply a message of its own
            blocks = [block for index in indices for block in turns[index].content]
            yield _assistant_message(blocks, f"messages[{indices[0]}]")
            continue
        has_results = False  # some clients send a file that a tool has read after the result
        for index in indices:
            turn, param = turns[index], f"messages[{index}]"
            if isinstance(turn, UserMessageParam):
                has_results |= any(isinstance(block, ToolResultBlock) for block in turn.content)
                yield from _user_messages(turn.content, tools, has_results, param)
            elif isinstance(turn, SystemMessageParam):
                is_cleared = turn.clear_at == "next_user_message" and index < last_user
                if text := lines(_system_texts(turn.content, is_cleared, tools, param)):
                    yield ChatMessage("system", text, param=param)


def _system_texts(
    blocks: Sequence[SystemBlock], is_cleared: bool, tools: OfferedTools, param: str
) -> Iterator[str]:
    for index, block in enumerate(blocks):
        if not isinstance(block, TextBlock):
            yield tools.change(block, f"{param}.content[{index}]")
        elif not is_cleared:
            yield block.text


def _assistant_message(blocks: Sequence[JsonObject], param: str) -> ChatMessage:
    """Its blocks are pieces of one output, so nothing goes between them."""
    return ChatMessage(
        "assistant",
        "".join(block.text for block in blocks if isinstance(block, TextBlock | CompactionBlock)),
        "".join(block.reasoning for block in blocks if isinstance(block, ThinkingBlock)),
        tool_calls=[block.call for block in blocks if isinstance(block, ToolUseBlock)],
        param=param,
    )


def _user_messages(
    blocks: Sequence[UserBlock], tools: OfferedTools, allows_media: bool, param: str
) -> Iterator[ChatMessage]:
    """Results come first, since templates expect them right after their calls."""
    has_results = any(isinstance(block, ToolResultBlock) for block in blocks)
    texts = []
    for index, block in enumerate(blocks):
        block_param = f"{param}.content[{index}]"
        if isinstance(block, ToolResultBlock):
            text = block.as_text(tools.load)
            yield ChatMessage("tool", text, tool_call_id=block.tool_use_id, param=block_param)
        elif not isinstance(block, ProviderBlock):
            if not allows_media:
                _refuse_media(block, block_param)
            texts.append(block.text)
    if any(texts) or not has_results:
        yield ChatMessage("user", lines(texts), param=param)


def _refuse_media(block: UserBlock, param: str) -> None:
    """After these words, Claude Code removes the block and tries again."""
    if isinstance(block, ImageBlock):
        cause = "Could not process image"
    elif isinstance(block, DocumentBlock) and isinstance(block.source, FileSource):
        cause = "Could not process PDF"
    else:
        return
    raise ApiError(400, f"{param}: {cause}: this model reads text only.", param)
