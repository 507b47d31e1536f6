"""Lets a parser read text that is still arriving as if it were all there."""

import functools
import re
from collections.abc import Generator, Iterable
from typing import NamedTuple, TypeVar

import regex  # `re` cannot tell that more text might complete a match

T = TypeVar("T")
Waits = Generator[None, None, T]  # yields whenever it needs more text

_SPACES = re.compile(r"\s*")
# Every repetition is bounded, so a marker that is waiting for more is cheap to try again.
_GAP = r"\s{0,32}"
_FIELDS = {
    "$name": rf"{_GAP}(?P<name>[A-Za-z0-9_.-]{{1,160}}+)",
    "$key": r'(?P<key>[^<>"\n/][^<>"\n]{0,255})',
    "$index": r"\d{0,9}",
    "$id": r"\w{1,64}",
    "$type": r"(?P<type>\w{1,16})",
    "$is_string": r"(?P<is_string>\w{1,16})",
    '"': '"?',
}
_MARKER_PARTS = re.compile(r"\$[a-z_]+|\s+|(?<=[>a-z])(?=<)|.")


class Marker(NamedTuple):
    """A marker of formats.py, as the parser reads it: without the white space at its ends."""

    lead: str  # what it always begins with
    pattern: regex.Pattern[str]
    is_open_ended: bool  # more text could lengthen a match


_FEW_SPACES = Marker("", regex.compile(_GAP), is_open_ended=True)


@functools.cache
def marker(text: str) -> Marker:
    text = text.strip()
    pattern = "".join(
        _FIELDS.get(part) or (regex.escape(part) if part.strip() else _GAP)
        for part in _MARKER_PARTS.findall(text)
    )
    lead = text.partition("$")[0].removesuffix('"')
    return Marker(lead, regex.compile(pattern), text.endswith("$name"))


def up_to(markers: Iterable[str], spaces_too: bool = False) -> re.Pattern[str]:
    """Matches one character, and those after it with which none of these could begin."""
    firsts = "".join(re.escape(text[:1]) for text in markers) + r"\s" * spaces_too
    return re.compile(f".[^{firsts}]*" if firsts else ".+", re.DOTALL)


class Cursor:
    """Reading takes linear time, as long as no text is gone back over again and again."""

    def __init__(self, whole_text: str | None = None) -> None:
        self.has_ended = whole_text is not None
        self.is_cut = False  # it has ended by a limit, and not by its writer's choice
        self._text, self._at = whole_text or "", 0
        self._read: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def place(self) -> int:
        return len(self._read)

    def since(self, place: int) -> str:
        return "".join(self._read[place:])

    def go_back(self, place: int) -> None:
        text = self.since(place)
        del self._read[place:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def forget(self) -> None:
        """No earlier place will be used again."""
        self._read.clear()

    def peek(self) -> Waits[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def has_stopped(self) -> Waits[bool]:
        """Whether its writer chose to end it here."""
        return not (yield from self.peek()) and not self.is_cut

    def sees(self, literal: str) -> Waits[bool]:
        while (
            (ahead := self._text[self._at : self._at + len(literal)]) != literal
            and literal.startswith(ahead)
            and not self.has_ended
        ):
            yield
        return bool(literal) and ahead == literal

    def take(self, *literals: str) -> Waits[str]:
        """The first of these that comes next, or else nothing."""
        for literal in literals:
            if (yield from self.sees(literal)):
                return self._cut(len(literal))
        return ""

    def take_marker(self, *markers: Marker) -> Waits[dict[str, str] | None]:
        """The fields of the first of these that comes next."""
        for _, pattern, is_open_ended in markers:
            while match := pattern.match(self._text, self._at, partial=not self.has_ended):
                may_grow = is_open_ended and match.end() == len(self._text) and not self.has_ended
                if not (match.partial or may_grow):
                    self._cut(match.end() - self._at)
                    return match.groupdict()
                yield
        return None

    def sees_marker(self, *markers: Marker) -> Waits[dict[str, str] | None]:
        place = self.place()
        fields = yield from self.take_marker(*markers)
        self.go_back(place)
        return fields

    def spaces(self) -> Waits[str]:
        return self.run(_SPACES)

    def few_spaces(self) -> Waits[None]:
        """For looking ahead, since what is gone back over is read again in one step."""
        yield from self.take_marker(_FEW_SPACES)

    def run(self, characters: re.Pattern[str]) -> Waits[str]:
        parts = [self.arrived(characters)]
        while self._at == len(self._text) and not self.has_ended:
            yield
            parts.append(self.arrived(characters))
        return "".join(parts)

    def arrived(self, pattern: re.Pattern[str]) -> str:
        """What it matches of the text that is there, without waiting for more."""
        match = pattern.match(self._text, self._at)
        return self._cut(match.end() - self._at) if match else ""

    def _cut(self, chars: int) -> str:
        if taken := self._text[self._at : self._at + chars]:
            self._at += chars
            self._read.append(taken)
        return taken
