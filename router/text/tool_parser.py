"""Parses the formats whose markers are text: `<think>`, Qwen's tool calls and Llama 3's.

Arguments stay as the model wrote them, since a round trip would change numbers such as 1e999.
"""

import json
import re
from collections.abc import Collection
from typing import Any, NoReturn

from router.output_parsing.whole_call_format import (
    CALL,
    END_CALL,
    END_THINK,
    PYTHON_TAG,
    THINK,
    Thinking,
    ToolCallFormat,
)
from router.text.cursor import Cursor, Waits
from router.text.detokenizer import Detokenizer
from router.text.tokenizer import Tokenizer
from router.text.whole_calls import ParsedOutput, ParsedToolCall

_ARGUMENT_KEYS = frozenset({"arguments", "parameters"})  # models of either format write both
_BEFORE_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*(?=\{)')


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# As floats, since Python refuses an integer of thousands of digits.
_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_int=float)


def _object(text: str) -> dict[str, Any] | None:
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def checked_call(name: object, arguments: str, names: Collection[str]) -> ParsedToolCall | None:
    if isinstance(name, str) and name in names and _object(arguments) is not None:
        return ParsedToolCall(name, arguments.strip())
    return None


def json_call(text: str, names: Collection[str], *, is_marked: bool) -> ParsedToolCall | None:
    """From one object that holds the name and the arguments, and nothing that would be lost."""
    members = _object(text)
    if members is None or members.pop("type", "function") != "function":
        return None
    name = members.pop("name", None)
    if not members:  # with no marker, a name alone is as likely an answer
        return checked_call(name, "{}", names) if is_marked else None
    before = _BEFORE_ARGUMENTS.search(text)
    if len(members) > 1 or not members.keys() <= _ARGUMENT_KEYS or not before:
        return None
    try:
        arguments, end = _DECODER.raw_decode(text, before.end())
    except (ValueError, RecursionError):
        return None
    # The pattern may have found a key that lies deeper.
    is_member = arguments in members.values()
    return checked_call(name, text[before.end() : end], names) if is_member else None


class ToolCallParser:
    """Spaces around reasoning and calls are layout, and are dropped. All other text is kept."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        call_format: ToolCallFormat | None,
        thinking: Thinking,
        names: Collection[str],
    ) -> None:
        markers = [] if thinking is Thinking.NO else [THINK, END_THINK]
        markers += [CALL, END_CALL] if call_format is ToolCallFormat.QWEN else []
        added = tokenizer.added_token_ids
        spelled_ids = {added[marker] for marker in markers if marker in added}
        self._detokenizer = Detokenizer(tokenizer, continues_text=False, spelled_ids=spelled_ids)
        self._names = names
        self._text = Cursor()
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ParsedToolCall] = []
        self._parser = self._read(call_format if names else None, thinking)

    def add(self, token_id: int) -> ParsedOutput:
        return self._advance(self._detokenizer.add(token_id))

    def rest(self) -> ParsedOutput:
        self._text.has_ended = True
        return self._advance(self._detokenizer.rest())

    def _advance(self, text: str) -> ParsedOutput:
        self._text.unread += text
        next(self._parser, None)
        parsed = ParsedOutput("".join(self._content), "".join(self._reasoning), self._calls)
        self._content, self._reasoning, self._calls = [], [], []
        return parsed

    def _read(self, call_format: ToolCallFormat | None, thinking: Thinking) -> Waits[None]:
        text = self._text
        gap = yield from text.spaces()
        if thinking is not Thinking.NO and (
            (yield from text.take(THINK)) or thinking is Thinking.BEGUN
        ):
            yield from self._read_reasoning()
            gap = ""
        if call_format is ToolCallFormat.QWEN:
            yield from self._read_tagged_calls(gap)
        elif call_format is ToolCallFormat.LLAMA:
            yield from self._read_bare_calls(gap)
        else:
            self._content.append(gap)
        while (yield from text.peek()):
            self._content.append(text.everything())

    def _read_reasoning(self) -> Waits[None]:
        text, gap = self._text, ""
        yield from text.spaces()
        while (yield from text.peek()) and not (yield from text.take(END_THINK)):
            self._reasoning.append(gap + text.word())
            gap = yield from text.spaces()
        yield from text.spaces()

    def _read_tagged_calls(self, gap: str) -> Waits[None]:
        text, call = self._text, None
        while (yield from text.peek()):
            if (yield from text.take(CALL)):
                inside = (yield from text.spaces()) + (yield from text.json_object())
                inside += yield from text.spaces()
                end = yield from text.take(END_CALL)
                call = json_call(inside, self._names, is_marked=True) if end else None
                written = CALL + inside + end
            else:
                call, written = None, text.word()
            if call:
                self._calls.append(call)
            else:
                self._content.append(gap + written)
            gap = yield from text.spaces()
        self._content.append("" if call else gap)

    def _read_bare_calls(self, gap: str) -> Waits[None]:
        """Only at the start, since JSON after prose is as likely an example as a call."""
        text = self._text
        gap += (yield from text.take(PYTHON_TAG)) + (yield from text.spaces())
        while call := json_call(
            written := (yield from text.json_object()), self._names, is_marked=False
        ):
            self._calls.append(call)
            gap = (yield from text.spaces()) + (yield from text.take(";"))
            gap += yield from text.spaces()
            if not (yield from text.peek()):
                return
        self._content.append(gap + written)
