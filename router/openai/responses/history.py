"""Converts input items to chat messages. Later items never change a finished turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from router.api.errors import ApiError
from router.openai.responses.custom_input import as_arguments
from router.openai.responses.input_items import (
    CallOutputItem,
    CustomCallItem,
    FunctionCallItem,
    InputItem,
    MessageItem,
    ReasoningItem,
    text_of,
)
from router.openai.responses.tools import FlatTools
from router.text.chat import ChatMessage, ChatToolCall


@dataclass(slots=True)
class _AssistantTurn:
    param: str
    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ChatToolCall] = field(default_factory=list)

    def converted(self) -> ChatMessage:
        """Its texts are pieces of one output, so nothing goes between them."""
        text, reasoning = "".join(self.texts), "\n".join(self.reasoning)
        return ChatMessage("assistant", text, reasoning, tool_calls=self.calls, param=self.param)


def chat_messages(items: Sequence[InputItem], tools: FlatTools) -> list[ChatMessage]:
    turns: list[ChatMessage | _AssistantTurn] = []

    def assistant_turn(param: str, is_call: bool = False) -> _AssistantTurn:
        """Text that no call follows has ended its turn."""
        last = turns[-1] if turns else None
        if not (isinstance(last, _AssistantTurn) and (is_call or last.calls or not last.texts)):
            turns.append(last := _AssistantTurn(param))
        return last

    follows_results = False  # some agents deliver a tool's images in user messages after its result
    for index, item in enumerate(items):
        param = f"input[{index}]"
        match item:
            case ReasoningItem() if reasoning := item.text:
                assistant_turn(param).reasoning.append(reasoning)
            case FunctionCallItem() | CustomCallItem():
                assistant_turn(param, is_call=True).calls.append(_call(item, tools))
            case CallOutputItem():
                text = text_of(item.output)
                turns.append(ChatMessage("tool", text, tool_call_id=item.call_id, param=param))
            case MessageItem():
                if not follows_results:
                    _check_is_text(item, param)
                if item.role == "assistant":
                    assistant_turn(param).texts.append(text_of(item.content))
                else:
                    turns.append(ChatMessage(item.role, text_of(item.content), param=param))
        has_media = isinstance(item, MessageItem) and any(part.is_media for part in item.content)
        follows_results = isinstance(item, CallOutputItem) or has_media
    # Reasoning alone is what a failed stream left behind. The reply joins it in the next request.
    if turns and isinstance(last := turns[-1], _AssistantTurn) and not (last.texts or last.calls):
        turns.pop()
    return [turn if isinstance(turn, ChatMessage) else turn.converted() for turn in turns]


def _call(item: FunctionCallItem | CustomCallItem, tools: FlatTools) -> ChatToolCall:
    arguments = item.arguments if isinstance(item, FunctionCallItem) else as_arguments(item.input)
    return ChatToolCall(item.call_id, tools.flat_name(item.namespace, item.name), arguments)


def _check_is_text(message: MessageItem, param: str) -> None:
    for index, part in enumerate(message.content):
        if part.is_media:
            at = f"{param}.content[{index}]"
            raise ApiError(400, f"{at}: Only text parts are supported, not {part.type!r}.", at)
