"""Collects what a parser has read, and decides when a call may be shown."""

from collections.abc import Iterable
from itertools import groupby

from router.output_parsing.parser import Segment

# It keeps the arguments from being JSON, so that no client runs what is left of the call.
_MALFORMED = " <malformed> "


class MalformedCall(Exception):
    """The text is not a call after all, or it ends before the call does."""


class SegmentWriter:
    def __init__(self, streams_calls: bool) -> None:
        self.has_answered = False  # with text or a call
        self._streams_calls = streams_calls
        self._ready: list[Segment] = []
        self.begin_call()

    def write(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            if segment.text or segment.kind == "call_end":
                self._ready.append(segment)
                self.has_answered |= segment.kind != "reasoning"

    def take(self) -> list[Segment]:
        ready, self._ready = self._ready, []
        if len(ready) < 2:
            return ready
        runs = groupby(ready, lambda segment: segment.kind)
        return [Segment(kind, "".join(text for _, text in run)) for kind, run in runs]

    def begin_call(self) -> None:
        self.tool_name: str | None = None  # once it is known to be that of a callable tool
        self.has_argument = False
        self._is_shown = False
        self._held: list[str] = []

    def begin_argument(self) -> None:
        """Only now is the call likely enough to be shown, which cannot be taken back."""
        self.has_argument = True
        if self._streams_calls and self.tool_name:
            self._show()

    def write_arguments(self, text: str) -> None:
        if self._is_shown:
            self.write([Segment("arguments", text)])
        else:
            self._held.append(text)

    def end_call(self) -> None:
        """The arguments' last brace waits for this, so those of a failed call are never whole."""
        if not self.tool_name:
            raise MalformedCall
        self._show()
        self.write([Segment("arguments", "}"), Segment("call_end")])

    def fail_call(self, whole_text: str, unread_text: str, is_cut: bool) -> None:
        if not self._is_shown:
            self.write([Segment("text", whole_text)])
        elif not is_cut:
            self.write_arguments(_MALFORMED + unread_text)

    def _show(self) -> None:
        if self.tool_name and not self._is_shown:
            self._is_shown = True
            self.write([Segment("call", self.tool_name), Segment("arguments", "".join(self._held))])
