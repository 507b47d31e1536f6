"""Turns a chat's messages into those that its template gets."""

import json
from collections.abc import Iterator, Sequence
from string import Template

from router.api.errors import ApiError
from router.api.json_body import Json, json_object
from router.output_parsing.formats import BUILT_IN
from router.text.chat import ChatMessage, ChatTool, ChatToolCall
from router.text.control_tokens import ComposedText, Markup
from router.text.history.calls import with_paired_calls
from router.text.history.roles import INSTRUCTION_ROLES, in_shown_order, with_known_roles
from router.text.history.tools import tool_list
from router.text.template_format import CallRules, TemplateFormat, text_part, thinking_part


def template_messages(
    messages: Sequence[ChatMessage], tools: Sequence[ChatTool], template_format: TemplateFormat
) -> list[Json]:
    """They list the tools, if the template does not."""
    known = list(with_known_roles(messages, template_format))
    listed = tool_list(tools, template_format) if tools and not template_format.lists_tools else []
    if listed and not (known and known[0].role in INSTRUCTION_ROLES):
        known.insert(0, ChatMessage("system", ""))
    ordered = in_shown_order(with_paired_calls(known, template_format), template_format.roles)
    if ordered[0].role in INSTRUCTION_ROLES:
        ordered[:2] = _opening(ordered[0], listed, ordered[1:2], template_format.roles.shows_system)
    return [_message(message, template_format) for message in ordered]


def _opening(
    system: ChatMessage, listed: list[str], following: list[ChatMessage], shows_system: bool
) -> list[ChatMessage]:
    pieces = [system.content, "\n\n" * bool(system.content and listed), *listed]
    if not shows_system:
        system = system._replace(role="user")
        if following and following[0].role == "user":
            system, following = following[0], []
            pieces += ["\n\n" * any(pieces), system.content]
    return [system._replace(content=ComposedText(*pieces)), *following]


def _message(message: ChatMessage, template_format: TemplateFormat) -> Json:
    text, reasoning, calls = message.content, message.reasoning, message.tool_calls
    if calls and template_format.call_format is BUILT_IN:
        text, calls = ComposedText(text, "\n" * bool(text), *_written(calls)), ()
    content: str | list[Json] = [text_part(text)] if template_format.needs_content_parts else text
    if reasoning and template_format.needs_thinking_part:
        content, reasoning = [thinking_part(reasoning), text_part(text)], ""
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        # transformers copies this one to `reasoning_content` and `thinking`.
        "reasoning": reasoning,
        "tool_calls": [_call(call, template_format.calls) for call in calls],
    }
    # Templates ask whether a key is there, so an empty one is left out.
    present = {name: value for name, value in optional.items() if value}
    return {"role": message.role, "content": content} | present


def _written(calls: Sequence[ChatToolCall]) -> Iterator[str]:
    """As a model writes them in the built-in format."""
    for index, call in enumerate(calls):
        yield Markup(BUILT_IN.separator if index else BUILT_IN.calls_start)
        name = json.dumps(call.name, ensure_ascii=False)[1:-1]
        yield Template(BUILT_IN.call_start).substitute(name=name) + _arguments_text(call)
        yield BUILT_IN.call_end
    yield Markup(BUILT_IN.calls_end)


def _arguments_text(call: ChatToolCall) -> str:
    text = call.arguments.strip()
    return "{}" if text in ("", "null") else text


def _call(call: ChatToolCall, rules: CallRules) -> Json:
    text = _arguments_text(call)
    arguments: Json | str = text
    if rules.reads_parsed_arguments or not rules.reads_text_arguments:
        try:
            arguments = json_object(text.encode())
        except ApiError:
            # The model should see what it wrote, since the result that follows may complain of it.
            arguments = text if rules.reads_text_arguments else {"arguments": text}
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
