"""Names the message or tool that a changed page of a prompt belongs to.

A template may put them anywhere, so the chat is rendered once more, with a mark in each.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from router.api.errors import ApiError
from router.changes.outline import FieldLengths
from router.text.chat import Chat, ChatMessage, ChatTool
from router.text.control_tokens import new_mark
from router.text.prompt import chat_text
from router.text.tokenizer import REPLACEMENT_MARK, Tokenizer

_START, _END, _REASONING = "012"
_INDEX_DIGITS = 5
_BILLING_OR_SPACE = re.compile(r"(?:x-anthropic-billing-header:.*)?\s*")


class _FieldMark(NamedTuple):
    offset: int  # in the text without marks
    field: int  # its place among the messages and then the tools
    kind: str


def changed_field(
    chat: Chat,
    token_ids: Sequence[int],
    page: range,
    previous: FieldLengths,
    tokenizer: Tokenizer,
    room_tokens: int,
) -> str | None:
    """`page` is the changed page's tokens. None if the template cannot show where they are."""
    try:
        text, marks = _marked_text(chat, tokenizer, room_tokens)
    except ApiError:
        return None
    if not marks:
        return None
    start, end = _span_of(page, token_ids, text, tokenizer)
    fields = _fields_within(marks, start, end)
    # The page may have the end of one field and the start of the next. Its hash cannot say which
    # has changed, but most changes alter a length, and a template may have dropped its reasoning.
    lengths = FieldLengths.of(chat)
    shown = {mark.field for mark in marks if mark.kind == _REASONING}
    messages = chat.messages

    def has_other_length(field: int) -> bool:
        part, at = (0, field) if field < len(messages) else (1, field - len(messages))
        if at >= len(previous[part]):  # every turn adds messages
            return field >= len(messages)
        return previous[part][at] != lengths[part][at]

    def has_lost_reasoning(field: int) -> bool:
        return field < len(messages) and bool(messages[field].reasoning) and field not in shown

    # A tool's mark is on its name, and the page may end in what the template writes before that.
    following = [m.field for m in marks if m.offset >= end and m.field not in fields][:1]
    next_tool = [field for field in following if field >= len(messages) <= fields[-1]]
    resized = filter(has_other_length, fields + next_tool)
    field = [*resized, *filter(has_lost_reasoning, fields), *fields][0]
    if field < len(messages):
        return messages[field].param or f"messages[{field}]"
    return chat.tools[field - len(messages)].param or f"tools[{field - len(messages)}]"


def _marked_text(
    chat: Chat, tokenizer: Tokenizer, room_tokens: int
) -> tuple[str, list[_FieldMark]]:
    prefix = new_mark()

    def marks_of(field: int) -> list[str]:
        return [f"{prefix}{field:0{_INDEX_DIGITS}}{kind}" for kind in (_START, _END, _REASONING)]

    messages = [_marked_message(m, *marks_of(at)) for at, m in enumerate(chat.messages)]
    tools = [_marked_tool(t, marks_of(at)[0]) for at, t in enumerate(chat.tools, len(messages))]
    marked = chat_text(chat._replace(messages=messages, tools=tools), tokenizer, room_tokens)
    parts = re.split(rf"{prefix}(\d{{{_INDEX_DIGITS}}})(\d)", marked)
    marks: dict[tuple[int, str], _FieldMark] = {}
    offset = 0
    for before, field, kind in zip(parts[:-1:3], parts[1::3], parts[2::3], strict=True):
        offset += len(before)
        # A result may repeat the name of its call.
        marks.setdefault((int(field), kind), _FieldMark(offset, int(field), kind))
    return "".join(parts[::3]), list(marks.values())


def _marked_message(message: ChatMessage, start: str, end: str, reasoning: str) -> ChatMessage:
    """One with calls has no end: it lasts until the next field."""
    calls = [call._replace(name=start + call.name) for call in message.tool_calls]
    return message._replace(
        content=_between(start, message.content, "" if calls else end),
        reasoning=_between(reasoning, message.reasoning, ""),
        tool_calls=calls,
    )


def _marked_tool(tool: ChatTool, start: str) -> ChatTool:
    """Some templates write the description first."""
    name, description = start + tool.name, _between(start, tool.description, "")
    own = {"name": name, "description": description} if description else {"name": name}
    for_template = tool.for_template | {"function": tool.for_template["function"] | own}
    return tool._replace(name=name, description=description, for_template=for_template)


def _between(start: str, text: str, end: str) -> str:
    """The marks go inside what the router or a template may trim."""
    skipped = _BILLING_OR_SPACE.match(text)
    first, last = skipped.end() if skipped else 0, len(text.rstrip())
    return f"{text[:first]}{start}{text[first:last]}{end}{text[last:]}" if first < last else text


def _span_of(
    page: range, token_ids: Sequence[int], text: str, tokenizer: Tokenizer
) -> tuple[int, int]:
    """Decoding need not give the same text back, so the page is looked for near its offset."""
    offset = len(tokenizer.beginning(token_ids[: page.start]))
    own = tokenizer.continuation(token_ids[page.start : page.stop]).strip(REPLACEMENT_MARK)
    places = text.find(own, offset), text.rfind(own, 0, offset + len(own))
    start = min((at for at in places if at >= 0), key=lambda at: abs(at - offset), default=offset)
    return start, start + len(own)


def _fields_within(marks: Sequence[_FieldMark], start: int, end: int) -> list[int]:
    """In the prompt's order. Markers between two fields count towards the second."""
    before = [mark for mark in marks if mark.offset <= start]
    within = [mark for mark in marks if start < mark.offset < end]
    fields = [mark.field for mark in before[-1:] if mark.kind != _END]
    fields += [mark.field for mark in within]
    passed = before + within
    if not passed or passed[-1].kind == _END:
        fields += [mark.field for mark in marks[len(passed) :][:1]]
    return fields or [marks[-1].field]
