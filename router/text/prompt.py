"""Renders a chat as its prompt."""

import bisect
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from router.api.errors import ApiError
from router.text.chat import EFFORTS, Chat, ChatMessage, ChatTool
from router.text.chat_template import MAX_RENDER_S, TemplateError
from router.text.history import regularized, template_messages, template_tools
from router.text.template_format import (
    TemplateFormat,
    detect_format,
)
from router.text.tokenizer import Tokenizer

_GREETING = [ChatMessage("user", "Hi")]


def chat_prompt(chat: Chat, tokenizer: Tokenizer, room_tokens: int) -> list[int]:
    """Call it off the event loop. It raises ApiError for what this model cannot take.

    It does not depend on `tool_choice`, so a client that varies that keeps its cached prefix.
    """
    template_format = detect_format(tokenizer)
    if chat.tools and chat.tool_mode != "none":
        _check_calls_are_possible(chat, template_format)
    # Before they are parsed, since the bound on a body's values does not look inside strings.
    arguments = (call.arguments for message in chat.messages for call in message.tool_calls)
    tokenizer.refuse_huge("".join(arguments), room_tokens, "messages")
    kwargs = _template_kwargs(chat, template_format)

    def encode(messages: Sequence[ChatMessage], tools: Sequence[ChatTool]) -> list[int]:
        history = template_messages(messages, template_format)
        offered = template_tools(tools, template_format)
        options = kwargs, room_tokens, chat.add_generation_prompt, offered
        try:
            return tokenizer.encode_chat(history, *options)
        except TemplateError:
            # Only now, so that a history which the template takes keeps transformers' tokens.
            if (regular := regularized(history)) != history:
                with suppress(TemplateError):
                    return tokenizer.encode_chat(regular, *options)
            raise

    try:
        return encode(chat.messages, chat.tools)
    except TemplateError as error:
        cause = str(error)
    param, detail = _culprit(chat, cause, encode)
    raise ApiError(400, f"{param}{detail}: The chat template failed: {cause}", param)


def _check_calls_are_possible(chat: Chat, template_format: TemplateFormat) -> None:
    if template_format.format is None:
        message = (
            "tools: This model's chat template has no format for calls, or none of Qwen's JSON, "
            "Llama 3's and Harmony; --chat-template can supply one."
        )
        raise ApiError(400, message, "tools")
    if template_format.reads_calls:
        return
    for index, earlier in enumerate(chat.messages):
        if earlier.tool_calls:
            param = f"messages[{index}].tool_calls"
            cause = "This model's chat template shows no calls; --chat-template can supply one"
            raise ApiError(400, f"{param}: {cause} that does.", param)


def _template_kwargs(chat: Chat, template_format: TemplateFormat) -> dict[str, Any]:
    """The effort is a hint, so a template gets the nearest thing that it takes."""
    kwargs, effort = dict(chat.template_kwargs), chat.reasoning_effort
    if effort is None:
        return kwargs
    if template_format.efforts:
        rank = EFFORTS.index
        nearest = min(
            template_format.efforts, key=lambda e: (abs(rank(e) - rank(effort)), -rank(e))
        )
        kwargs["reasoning_effort"] = nearest
    if template_format.reads_enable_thinking:
        kwargs.setdefault("enable_thinking", effort != "none")
    return kwargs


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
    try:
        if fails(_GREETING, []):
            return "chat_template_kwargs" if chat.template_kwargs else "messages", ""
        if tools and fails(_GREETING, tools):
            at = _first(len(tools), lambda i: fails(_GREETING, tools[: i + 1]))
            return f"tools[{at}]", f" ({tools[at].name})"
        at = _first(len(messages), lambda i: fails(messages[: i + 1], tools))
    except (TimeoutError, ApiError):
        return "messages", ""
    return f"messages[{at}]", f" ({messages[at].role})"


def _first(count: int, holds: Callable[[int], bool]) -> int:
    """It is known to hold for the last."""
    return bisect.bisect_left(range(count - 1), True, key=holds)
