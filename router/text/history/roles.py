"""Gives a history the order of roles that its template shows.

What becomes of a message depends only on those before it, so a later turn does not change it.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from router.text.chat import ChatMessage
from router.text.template_format import RoleRules, TemplateFormat

INSTRUCTION_ROLES = ("system", "developer")
# Claude Code begins its system prompt with this line, and changes it with each request.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n*")
_STAND_IN_USER = ChatMessage("user", "Continue.")


def with_known_roles(
    messages: Sequence[ChatMessage], template_format: TemplateFormat
) -> Iterator[ChatMessage]:
    for message in messages:
        if message.role == "function":
            message = message._replace(role="tool")
        if message.role == "developer" and not template_format.reads_developer:
            message = message._replace(role="system")
        if message.role in INSTRUCTION_ROLES and (line := _BILLING_LINE.match(message.content)):
            message = message._replace(content=message.content[line.end() :])
            if not message.content:
                continue
        yield message


def in_shown_order(messages: Iterable[ChatMessage], rules: RoleRules) -> list[ChatMessage]:
    turns: list[list[ChatMessage]] = []  # each becomes one message, with the role of its first
    for message in messages:
        if _is_refused_as_empty(message, rules):
            continue
        last = turns[-1][0].role if turns else None
        if last in INSTRUCTION_ROLES and message.role in INSTRUCTION_ROLES:
            joins = "system" not in rules.system_follows or not rules.shows_system
        elif last and message.role in INSTRUCTION_ROLES and not _stays_system(turns, rules):
            # A user's turn of its own would make many templates drop the reasoning before it.
            message, joins = _quoted(message, "system_message"), last != "assistant"
        elif (last, message.role) == ("tool", "user") and not rules.takes_user_after_result:
            message, joins = _quoted(message, "user_message"), True
        else:
            joins = last == message.role and last in rules.merged_roles
        if joins:
            turns[-1].append(message)
        else:
            turns.append([message])
    return _with_user(list(map(_merged, turns)), rules)


def _is_refused_as_empty(message: ChatMessage, rules: RoleRules) -> bool:
    if message.role != "assistant" or message.content or message.tool_calls:
        return False
    return not (rules.takes_reasoning_alone if message.reasoning else rules.takes_empty_answer)


def _stays_system(turns: list[list[ChatMessage]], rules: RoleRules) -> bool:
    may_be_later = turns[0][0].role in INSTRUCTION_ROLES or not rules.later_system_needs_first
    return may_be_later and turns[-1][0].role in rules.system_follows


def _quoted(message: ChatMessage, tag: str) -> ChatMessage:
    return ChatMessage("user", f"<{tag}>\n{message.content}\n</{tag}>")


def _merged(turn: list[ChatMessage]) -> ChatMessage:
    if len(turn) == 1:
        return turn[0]
    return turn[0]._replace(
        content="\n\n".join(message.content for message in turn if message.content),
        reasoning="\n\n".join(message.reasoning for message in turn if message.reasoning),
        tool_calls=[call for message in turn for call in message.tool_calls],
    )


def _with_user(messages: list[ChatMessage], rules: RoleRules) -> list[ChatMessage]:
    opening = list(itertools.takewhile(lambda m: m.role in INSTRUCTION_ROLES, messages))
    rest = messages[len(opening) :]
    if rest and rest[0].role == "user":
        return messages
    if opening and not rules.shows_system:
        return messages  # its instructions become the first user's message
    takes_answer = rules.takes_answer_after_system if opening else rules.takes_answer_first
    has_user = any(message.role == "user" for message in rest)
    if not messages or (rest and not takes_answer) or (rules.needs_user and not has_user):
        return [*opening, _STAND_IN_USER, *rest]
    return messages
