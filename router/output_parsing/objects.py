"""Reads JSON, and what models write in its place, and writes JSON as it goes.

Valid JSON stays as it was written, since a round trip would change numbers such as 1e999. It also
takes Python's and Gemma's literals, bare keys, a last comma, line breaks and stray backslashes in
strings, and brackets that are left open where the call ends. It guesses at nothing else.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from pydantic_core import from_json

from router.output_parsing.cursor import Cursor, Waits, up_to
from router.output_parsing.segments import MalformedCall

MAX_DEPTH = 128
CLOSERS = {"{": "}", "(": ")"}  # of an object

_MOST_REPAIRED_CHARS = 8192  # in one step of the event loop
_WORD = re.compile(r"[\w$.+-]*")
_BARE_KEY = re.compile(r'[^<>"\n:=,(){}]*')
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_JSON_SPACES = re.compile(r"[ \t\r\n]*")
_HEX_DIGIT = re.compile(r"[0-9a-fA-F]")
_CHARACTER = re.compile(r".", re.DOTALL)
_IN_STRING = up_to("\"'\\\n")


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _never() -> Waits[bool]:
    yield from ()
    return False


class ObjectReader:
    """Its methods raise MalformedCall."""

    def __init__(
        self,
        text: Cursor,
        write: Callable[[str], object],
        quote: str = '"',
        is_at_call_end: Callable[[], Waits[bool]] = _never,
    ) -> None:
        self._text = text
        self._write = write
        self._quote = quote
        self._is_at_call_end = is_at_call_end
        self._depth = 0

    def value(self) -> Waits[None]:
        text = self._text
        if (first := (yield from text.peek())) in CLOSERS:
            yield from self.members(self.any_value)
            self._write("}")
        elif first == "[":
            self._write((yield from text.take("[")))
            yield from self._items("]", self.value)
            self._write("]")
        elif not (yield from self._string()):
            word = yield from text.run(_WORD)
            if not (word.lower() in _CONSTANTS or _NUMBER.fullmatch(word)):
                raise MalformedCall
            self._write(_CONSTANTS.get(word.lower(), word))

    def any_value(self, key: str) -> Waits[None]:
        return self.value()

    def held_value(self) -> Waits[str]:
        """As JSON, which it does not write."""
        parts: list[str] = []
        yield from self._writing_to(parts).value()
        return "".join(parts)

    def members(self, read_value: Callable[[str], Waits[None]]) -> Waits[None]:
        """Reads an object, and writes all but its last brace."""
        text = self._text

        def member() -> Waits[None]:
            parts: list[str] = []
            if not (yield from self._writing_to(parts)._string()):
                parts = [
                    json.dumps((yield from text.run(_BARE_KEY)).strip() or None, ensure_ascii=False)
                ]
            key, gap = "".join(parts), (yield from text.run(_JSON_SPACES))
            if key == "null" or not (yield from text.take(":", "=")):
                raise MalformedCall
            self._write(f"{key}{gap}:{(yield from text.run(_JSON_SPACES))}")
            yield from read_value(json.loads(key))

        if not (opener := (yield from text.take(*CLOSERS))):
            raise MalformedCall
        self._write("{")
        yield from self._items(CLOSERS[opener], member)

    def _writing_to(self, parts: list[str]) -> "ObjectReader":
        return ObjectReader(self._text, parts.append, self._quote, self._is_at_call_end)

    def _items(self, closer: str, read_item: Callable[[], Waits[None]]) -> Waits[None]:
        text, before = self._text, ""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise MalformedCall
        gap = yield from text.run(_JSON_SPACES)
        while not (yield from text.take(closer)):
            self._write(before + gap)
            yield from read_item()
            gap = yield from text.run(_JSON_SPACES)
            if (yield from text.take(",")):
                before, gap = f"{gap},", (yield from text.run(_JSON_SPACES))
            elif not (yield from text.sees(closer)):
                if not (yield from self._is_at_call_end()):
                    raise MalformedCall
                gap = ""
                break
        self._write(gap)
        self._depth -= 1

    def _string(self) -> Waits[bool]:
        text = self._text
        if not (quote := (yield from text.take(self._quote, '"', "'"))):
            return False
        has_escapes = len(quote) == 1
        plain = _IN_STRING if has_escapes else up_to([quote])
        self._write('"')
        while not (yield from text.take(quote)):
            if not (yield from text.peek()):
                raise MalformedCall
            if has_escapes and (yield from text.take("\\")):
                self._write((yield from self._escape()))
            elif has_escapes and (yield from text.take("\n")):
                # One lost quote must not swallow the next call.
                if (yield from self._is_at_call_end()):
                    raise MalformedCall
                self._write("\\n")
            else:
                self._write(escaped(text.arrived(plain)))
        self._write('"')
        return True

    def _escape(self) -> Waits[str]:
        text = self._text
        if known := (yield from text.take(*"\"\\/bfnrt'")):
            return "'" if known == "'" else f"\\{known}"
        code = yield from text.take("u")
        while 0 < len(code) < 5 and _HEX_DIGIT.match((yield from text.peek())):
            code += text.arrived(_CHARACTER)
        return f"\\{code}" if len(code) == 5 else f"\\\\{code}"


def as_json(written: str) -> str | None:
    """Of text that is all there, and is one value."""
    with suppress(ValueError):
        from_json(written.encode(), allow_inf_nan=False)
        return written.strip()
    if len(written) > _MOST_REPAIRED_CHARS:
        return None
    text, parts = Cursor(written.strip()), list[str]()

    def read() -> Waits[None]:
        yield from ObjectReader(text, parts.append).value()
        if (yield from text.peek()):
            raise MalformedCall

    try:
        next(read(), None)
    except MalformedCall:
        return None
    return "".join(parts)
