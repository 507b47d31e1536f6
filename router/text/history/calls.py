"""Pairs a history's calls with their results, in the order and with the ids expected."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from string import Template
from typing import NamedTuple

from router.text.chat import ChatMessage, ChatToolCall
from router.text.template_format import TemplateFormat

RESULT_START, RESULT_END = "<tool_response>", "</tool_response>"
_NO_RESULT = "[this call has no result]"
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class _Turn(NamedTuple):
    message: ChatMessage
    results: list[ChatMessage]  # of its calls
    instructions: list[ChatMessage]  # among and after those


def with_paired_calls(
    messages: Sequence[ChatMessage], template_format: TemplateFormat
) -> Iterator[ChatMessage]:
    rules, indices = template_format.calls, itertools.count()
    turns = _turns(messages)
    for turn in turns:
        message, results, instructions = turn
        if message.role == "tool":
            yield message if rules.takes_stray_result else _as_user_text([message])
            continue
        if not message.tool_calls:
            yield message
            continue
        placed = list(zip(_places(message.tool_calls, results), results, strict=True))
        if not rules.takes_unanswered_call and (instructions or turn is not turns[-1]):
            unanswered = set(range(len(message.tool_calls))).difference(at for at, _ in placed)
            placed += [(at, ChatMessage("tool", _NO_RESULT)) for at in sorted(unanswered)]
        if not rules.matches_results_by_id:
            placed.sort(key=lambda pair: pair[0])
        calls = [_with_id(call, next(indices), template_format) for call in message.tool_calls]
        yield from _exchange(message._replace(tool_calls=calls), placed, template_format)
        yield from instructions


def _turns(messages: Sequence[ChatMessage]) -> list[_Turn]:
    turns: list[_Turn] = []
    for message in messages:
        if not (turns and turns[-1].message.tool_calls) or message.role in ("user", "assistant"):
            turns.append(_Turn(message, [], []))
        elif message.role == "tool":
            turns[-1].results.append(message)
        else:
            turns[-1].instructions.append(message)
    return turns


def _places(calls: Sequence[ChatToolCall], results: Sequence[ChatMessage]) -> list[int]:
    """Of each result's call: by id, or else the first that has no result, or else the last."""
    by_id: dict[str | None, int] = {call.id: at for at, call in enumerate(calls)}
    if len(by_id) < len(calls):
        by_id = {}
    known = [by_id.get(result.tool_call_id) for result in results]
    free = iter(sorted(set(range(len(calls))).difference(known)))
    return [next(free, len(calls) - 1) if at is None else at for at in known]


def _with_id(call: ChatToolCall, index: int, template_format: TemplateFormat) -> ChatToolCall:
    if form := template_format.call_format.call_id:
        return call._replace(id=Template(form).substitute(name=call.name, index=index))
    call_id = call.id or f"call_{index}"
    if template_format.calls.needs_short_ids and not _SHORT_ID.fullmatch(call_id):
        call_id = hashlib.sha256(call_id.encode()).hexdigest()[:9]
    return call._replace(id=call_id)


def _exchange(
    message: ChatMessage, placed: list[tuple[int, ChatMessage]], template_format: TemplateFormat
) -> Iterator[ChatMessage]:
    rules, calls = template_format.calls, message.tool_calls
    if message.content and rules.text_place == "own_message":
        yield message._replace(tool_calls=())
        message = ChatMessage("assistant", "")
    elif message.content and rules.text_place == "reasoning":
        both = "\n".join(filter(None, (message.reasoning, message.content)))
        message = message._replace(content="", reasoning=both)
    is_one_a_turn = template_format.call_format.separator is None
    groups = [[call] for call in calls] if is_one_a_turn else [list(calls)]
    answers: list[list[ChatMessage]] = [[] for _ in groups]
    for at, result in placed:
        name = result.name or (calls[at].name if rules.needs_result_name else None)
        answers[at * is_one_a_turn].append(result._replace(tool_call_id=calls[at].id, name=name))
    for group, results in zip(groups, answers, strict=True):
        yield message._replace(tool_calls=group)
        yield from results if rules.reads_results or not results else [_as_user_text(results)]
        message = ChatMessage("assistant", "")


def _as_user_text(results: Sequence[ChatMessage]) -> ChatMessage:
    texts = (f"{RESULT_START}\n{result.content}\n{RESULT_END}" for result in results)
    return ChatMessage("user", "\n".join(texts))
