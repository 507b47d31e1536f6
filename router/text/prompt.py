"""Renders a chat as its prompt."""

import bisect
import functools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from router.api.errors import ApiError
from router.text.chat import Chat, ChatMessage, ChatTool
from router.text.chat_template import MAX_RENDER_S, TemplateError
from router.text.control_tokens import new_mark
from router.text.effort import template_variables
from router.text.history.messages import template_messages
from router.text.history.tools import printable_tool
from router.text.template_format import detect_format
from router.text.tokenizer import Tokenizer

T = TypeVar("T")

_GREETING = [ChatMessage("user", "Hi")]


def chat_prompt(chat: Chat, tokenizer: Tokenizer, room_tokens: int) -> list[int]:
    """Call it off the event loop. It raises ApiError for what this model cannot take.

    It does not depend on `tool_choice`, so a client that varies that keeps its cached prefix.
    """
    return _written(tokenizer.encode_chat, chat, tokenizer, room_tokens)


def chat_text(chat: Chat, tokenizer: Tokenizer, room_tokens: int) -> str:
    """As `chat_prompt`, but without the cost of tokenising."""
    return _written(tokenizer.render_chat, chat, tokenizer, room_tokens)


def _written(write: Callable[..., T], chat: Chat, tokenizer: Tokenizer, room_tokens: int) -> T:
    template_format = detect_format(tokenizer, bool(chat.tools))
    # Before they are parsed, since the bound on a body's values does not look inside strings.
    arguments = (call.arguments for message in chat.messages for call in message.tool_calls)
    tokenizer.refuse_huge("".join(arguments), room_tokens, "messages")
    encode_chat = functools.partial(
        write,
        template_kwargs=template_variables(chat, tokenizer),
        room_tokens=room_tokens,
        add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
    )

    def encode(messages: Sequence[ChatMessage], tools: Sequence[ChatTool], end_mark: str = "") -> T:
        history = template_messages(messages, tools, template_format)
        offered = [tool.for_template for tool in tools if template_format.lists_tools]
        try:
            return encode_chat(history, tools=offered, end_mark=end_mark)
        except TemplateError:
            # Only now, so that tools which the template takes keep transformers' tokens. The same
            # tools fail in every turn, so the prefix holds.
            if offered and (printable := list(map(printable_tool, tools))) != offered:
                with suppress(TemplateError):
                    return encode_chat(history, tools=printable, end_mark=end_mark)
            raise

    try:
        if not chat.continue_final_message:
            return encode(chat.messages, chat.tools)
        end_mark = new_mark()
        return encode(_with_end_mark(chat.messages, end_mark), chat.tools, end_mark)
    except TemplateError as error:
        cause = str(error)
    param, detail = _culprit(chat, cause, encode)
    raise ApiError(400, f"{param}{detail}: The chat template failed: {cause}", param)


def _with_end_mark(messages: Sequence[ChatMessage], end_mark: str) -> list[ChatMessage]:
    *earlier, final = messages
    if final.tool_calls or final.role in ("tool", "function"):
        param = final.param or f"messages[{len(earlier)}]"
        cause = "A final message can be continued only if it is text, not a tool call or a result."
        raise ApiError(400, f"{param}: {cause}", param)
    # The space shows whether the template trims the text.
    return [*earlier, final._replace(content=f"{final.content}{end_mark} ")]


def _culprit(
    chat: Chat, cause: str, encode: Callable[[Sequence[ChatMessage], Sequence[ChatTool]], object]
) -> tuple[str, str]:
    """The field at fault and its name or role, from the shortest chat that fails alike."""
    deadline_s = time.thread_time() + MAX_RENDER_S

    def fails(messages: Sequence[ChatMessage], tools: Sequence[ChatTool]) -> bool:
        if time.thread_time() > deadline_s:
            raise TimeoutError
        try:
            encode(messages, tools)
        except TemplateError as error:
            return str(error) == cause
        return False

    messages, tools = chat.messages, chat.tools
    whole = next((m.param.partition("[")[0] for m in reversed(messages) if m.param), "messages")
    try:
        if fails(_GREETING, []):
            return "chat_template_kwargs" if chat.template_kwargs else whole, ""
        if tools and fails(_GREETING, tools):
            at = _first(len(tools), lambda i: fails(_GREETING, tools[: i + 1]))
            return tools[at].param or f"tools[{at}]", f" ({tools[at].name})"
        at = _first(len(messages), lambda i: fails(messages[: i + 1], tools))
    except (TimeoutError, ApiError):
        return whole, ""
    return messages[at].param or f"messages[{at}]", f" ({messages[at].role})"


def _first(count: int, holds: Callable[[int], bool]) -> int:
    """It is known to hold for the last."""
    return bisect.bisect_left(range(count - 1), True, key=holds)
