"""Recognises a prompt as the next turn of an earlier one.

Keys are chained, so one key stands for a whole prefix, and a prompt leaves marks on only a few.
They are placed where a binary search looks: it finds a whole earlier prompt exactly, and a part of
one to within half of the rest.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from wire.keys import PageKey

# About 50 MB when full. A prompt of 2,000 pages leaves some 20.
MAX_MARKS = 1 << 18

TurnT = TypeVar("TurnT")


class PrefixHistory(NamedTuple):
    """The predecessor is the last request to have the longest prefix of this one's prompt.

    It is the turn before, or for a conversation's first, whoever last used its system prompt.
    """

    turns: int = 0  # earlier requests of its conversation
    known_pages: int = 0  # of its prompt, that the predecessor had too
    idle_s: float = 0.0  # since the predecessor arrived
    shared_pages: int = 0  # of the known ones, that were known before its conversation began


class _SeenPrompt(NamedTuple, Generic[TurnT]):
    prefix_history: PrefixHistory
    pages: int
    arrived_s: float
    turn: TurnT

    def is_continued(self, known_pages: int) -> bool:
        """Whether a prompt that starts with so many of this one's pages is its next turn."""
        if known_pages <= self.prefix_history.shared_pages:
            return False
        # A chat template may rewrite a prompt's last tokens once they have been answered.
        return known_pages >= min(
            self.pages, max(self.pages - 1, self.prefix_history.known_pages + 1)
        )


class ConversationTracker(Generic[TurnT]):
    def __init__(self, max_marks: int = MAX_MARKS) -> None:
        self._max_marks = max_marks
        self._marks: OrderedDict[PageKey, _SeenPrompt[TurnT]] = OrderedDict()  # the oldest first

    def note(
        self, keys: Sequence[PageKey], prefix_history: PrefixHistory, turn: TurnT, now_s: float
    ) -> None:
        """Call once per request, with what `trace_back` has just said of it."""
        prompt = _SeenPrompt(prefix_history, len(keys), now_s, turn)
        # Marking the known prefix again keeps a system prompt's last use up to date.
        for pages in sorted(_steps_to(len(keys), 3) | _steps_to(prefix_history.known_pages, 1)):
            self._marks[keys[pages - 1]] = prompt
            self._marks.move_to_end(keys[pages - 1])
        while len(self._marks) > self._max_marks:
            self._marks.popitem(last=False)

    def trace_back(
        self, keys: Sequence[PageKey], now_s: float
    ) -> tuple[PrefixHistory, TurnT | None]:
        """Of a prompt's whole pages: their past, and what was noted with their predecessor."""
        known_pages = 0
        for bit in reversed(range(len(keys).bit_length())):
            pages = known_pages + (1 << bit)
            if pages <= len(keys) and keys[pages - 1] in self._marks:
                known_pages = pages
        if not known_pages:
            return PrefixHistory(), None
        before = self._marks[keys[known_pages - 1]]
        continued = before.is_continued(known_pages)
        return PrefixHistory(
            turns=before.prefix_history.turns + 1 if continued else 0,
            known_pages=known_pages,
            idle_s=now_s - before.arrived_s,
            shared_pages=before.prefix_history.shared_pages if continued else known_pages,
        ), before.turn


def _steps_to(pages: int, multiples: int) -> set[int]:
    """Of each power of two, the last few multiples up to `pages`."""
    return {
        ((pages >> bit) - back) << bit
        for bit in range(pages.bit_length())
        for back in range(min(multiples, pages >> bit))
    }
