"""Finds where an unquoted argument ends, though it may hold markers and its own may be wrong."""

from collections.abc import Callable
from typing import NamedTuple

import regex

from router.output_parsing.cursor import Cursor, Marker, Waits, marker, up_to
from router.output_parsing.formats import CallFormat, TagSyntax

_MISSPELLED_END = Marker("</", regex.compile(r"</(?P<tag>[\w.-]{1,128}+)/?>?"), is_open_ended=True)
_MOST_PROSE_CHARS = 512  # that are looked through after a call's last markers


class CallContext(NamedTuple):
    format: CallFormat
    has_grammar: bool  # which keeps markers out of values, and puts each in its place
    # They read nothing.
    is_at_opener: Callable[[], Waits[bool]]
    is_at_call_end: Callable[[], Waits[bool]]


class ValueEnd:
    """For one value. Ask it once at each place where a marker or a line could begin."""

    def __init__(
        self,
        text: Cursor,
        syntax: TagSyntax,
        call: CallContext,
        key: str,
        is_awaited: Callable[[str], bool],
    ) -> None:
        """`is_awaited` tells the keys that the schema has, and that have not been written."""
        self._text = text
        self._call = call
        self._key = key
        self._is_awaited = is_awaited
        self._is_exact = call.has_grammar or syntax.nests
        self._starts, self._end = list(map(marker, syntax.starts)), marker(syntax.end)
        self._tag = self._end.lead.strip("</>")
        own = call.format
        self._closers = own.closers
        self._example = marker(own.calls_start * (not own.is_call_start_an_opener) + own.call_start)
        # Of what the value holds: calls that it shows, and elements with its end marker's tag.
        self._open_examples = 0
        self._has_example = self._has_tag = False

    def take(self, before: str) -> Waits[bool]:
        """`before` precedes the end marker where it is written well."""
        text = self._text
        place = text.place()
        is_in_place = bool((yield from text.take(before))) or not before
        if (yield from text.take_marker(self._end)) is not None:
            if self._is_exact or (yield from self._fits(is_alone=is_in_place and bool(before))):
                return True
        elif not (self._is_exact or self._has_example):
            if is_in_place:
                yield from self._skip_misspelled_end()
            if (yield from self._is_end_missing(is_in_place)):
                return True
        text.go_back(place)
        if not self._is_exact:
            yield from self._note_markers()
            text.go_back(place)
        return False

    def _fits(self, is_alone: bool) -> Waits[bool]:
        """Whether what follows an end marker shows that it is the value's own."""
        text = self._text
        yield from text.few_spaces()
        if self._open_examples:  # unless that call is never closed
            return (yield from self._takes_closers()) > 0 and (yield from text.has_stopped())
        if is_alone and not self._has_tag:  # it may be written twice
            yield from text.take_marker(self._end)
            yield from text.few_spaces()
        if (yield from text.sees_marker(*self._starts)) or not (yield from text.peek()):
            return True
        return (yield from self._call.is_at_call_end())

    def _skip_misspelled_end(self) -> Waits[None]:
        text = self._text
        place = text.place()
        fields = yield from text.take_marker(_MISSPELLED_END)
        if fields and (fields["tag"] == self._key or fields["tag"].startswith(self._tag)):
            yield from text.few_spaces()
        else:
            text.go_back(place)

    def _is_end_missing(self, is_in_place: bool) -> Waits[bool]:
        """It is if the next argument begins, or if the call ends and the end marker never comes."""
        text = self._text
        following = is_in_place and (yield from text.sees_marker(*self._starts))
        if following:
            return self._is_awaited(following["key"])
        place = text.place()
        closers = yield from self._takes_closers()
        may_have_prose = is_in_place and closers == len(self._closers)
        is_missing = closers > 0 and (yield from self._ends_turn(may_have_prose))
        text.go_back(place)
        return is_missing

    def _ends_turn(self, may_have_prose: bool) -> Waits[bool]:
        text, plain = self._text, up_to([self._end.lead], spaces_too=True)
        left_chars, is_on_new_line = _MOST_PROSE_CHARS * may_have_prose, True
        while not (yield from text.has_stopped()):
            if is_on_new_line and (yield from self._call.is_at_opener()):
                break
            if (yield from text.sees_marker(self._end)) is not None:
                return False
            part = text.arrived(plain) if not (yield from text.take("\n")) else "\n"
            left_chars, is_on_new_line = left_chars - len(part), part == "\n"
            if left_chars < 0 or not part:
                return False
        return True

    def _takes_closers(self) -> Waits[int]:
        count = 0
        for closer in self._closers:
            if (yield from self._text.take(closer)):
                count += 1
                yield from self._text.few_spaces()
        return count

    def _note_markers(self) -> Waits[None]:
        text = self._text
        self._has_tag |= yield from text.sees(f"<{self._tag}")
        if self._open_examples and (yield from text.sees(self._closers[0])):
            self._open_examples -= 1
        elif (yield from text.take_marker(self._example)):
            yield from text.few_spaces()
            if (yield from text.sees_marker(*self._starts)) or (yield from self._takes_closers()):
                self._open_examples += 1
                self._has_example = True
