"""Decides which conversation a prompt belongs to, and whether it has changed an earlier part.

A client's id only narrows the search, since one id may cover many conversations. In this order, a
prompt belongs to the conversation:

1. one of whose prompts it begins with. Unless that is the latest, the prompt has changed.
2. whose latest prompt's last pages it has, at any place. So something before them has changed.
3. under its id that shares the most with it, if that is more than any two of them would share.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from router.changes.evidence import (
    PromptRecord,
    begins_last_message,
    common_pages,
    has_ending,
    has_equal_turns,
    has_grown,
    is_branch,
)
from router.changes.outline import Anchor, FieldLengths, PromptOutline
from wire.keys import KEY_BYTES

# About 32 MB of keys and lengths, and 60 MB of marks, when both are full.
MAX_KEPT_BYTES = 32 << 20
MAX_MARKS = 1 << 17
# Of one mark. An id with more conversations than this is an application's.
_MAX_CANDIDATES = 8
# Most texts without an id continue nothing, so only their last thousand tokens are searched.
_TEXT_ANCHORS = 64


@dataclass(eq=False, slots=True)
class _TrackedConversation:
    id: bytes
    latest: PromptRecord | None = None  # None once it is forgotten
    turns: int = 0


@dataclass(eq=False, slots=True)
class _MarkedTurn:
    conversation: _TrackedConversation
    number: int
    is_fork: bool = False  # it was sent twice, so it may be the start of several conversations

    @property
    def record(self) -> PromptRecord | None:
        """Only a conversation's latest turn has one."""
        return self.conversation.latest if self.number == self.conversation.turns else None


_Candidate = tuple[_MarkedTurn, PromptRecord]


class Departure(NamedTuple):
    token: int  # the first of the first page that differs
    previous_tokens: int  # in the previous prompt's whole pages
    previous_lengths: FieldLengths


class PromptComparison(NamedTuple):
    # It stays the same over a conversation's turns, also where they change.
    conversation_id: bytes
    departure: Departure | None
    named_id: bytes
    record: PromptRecord
    previous: _MarkedTurn | None


class ChangeTracker:
    """Any thread may `compare`. Only the router's event loop may `note`."""

    def __init__(self, max_kept_bytes: int = MAX_KEPT_BYTES, max_marks: int = MAX_MARKS) -> None:
        self._max_kept_bytes = max_kept_bytes
        self._max_marks = max_marks
        self._kept_bytes = 0
        # In both, the oldest is first. A mark is a hash or an id, and lists its latest turn first.
        self._conversations: OrderedDict[_TrackedConversation, int] = OrderedDict()
        self._marks: OrderedDict[int | bytes, tuple[_MarkedTurn, ...]] = OrderedDict()

    def compare(
        self, outline: PromptOutline, named_id: bytes, is_session: bool
    ) -> PromptComparison | None:
        """`named_id` is the client's, or empty. None if the prompt is too short to be followed."""
        if (last := next(outline.anchors(), None)) is None:
            return None
        start = outline.before_last_message(last) if outline.lengths.messages else None
        record = PromptRecord(
            b"".join(outline.keys),
            outline.lengths,
            last,
            start.end_token if start else 0,
            start if outline.has_answer else None,
        )
        previous, departure = self._by_content(outline, record, named_id)
        if previous is None and named_id:
            previous, departure = self._by_id(outline, record, named_id, is_session)
        if previous:
            conversation_id = previous.conversation.id
        else:
            opening = named_id + outline.keys[-1] + last.local_hash.to_bytes(8, signed=True)
            conversation_id = hashlib.blake2b(opening, digest_size=KEY_BYTES).digest()
        return PromptComparison(conversation_id, departure, named_id, record, previous)

    def note(self, comparison: PromptComparison) -> None:
        """Call it once the prompt has been computed, so that a refused try leaves no trace."""
        _, departure, named_id, record, previous = comparison
        if previous and (latest := previous.record) and not departure:
            if latest.last == record.last:
                previous.is_fork = True
                self._conversations.move_to_end(previous.conversation)
                return
            conversation = previous.conversation
            # One message that has grown may also be another question about the same document.
            previous.is_fork |= len(latest.lengths.messages) == len(record.lengths.messages) > 0
        else:
            conversation = _TrackedConversation(comparison.conversation_id)
            if previous and departure:
                conversation.turns = previous.conversation.turns
                self._forget(previous.conversation)
        self._forget(conversation)
        conversation.turns += 1
        conversation.latest = record
        self._conversations[conversation] = record.size_bytes
        self._kept_bytes += record.size_bytes
        turn = _MarkedTurn(conversation, conversation.turns)
        turn.is_fork = record.last.prefix_hash in self._marks
        self._mark(record.last.prefix_hash, turn, ())
        shared: list[int | bytes] = [record.last.local_hash, named_id]
        if record.before_last:
            shared.append(~record.before_last.prefix_hash)
        for mark in filter(None, shared):
            self._mark(mark, turn, self._latest(mark)[:_MAX_CANDIDATES])
        while self._kept_bytes > self._max_kept_bytes:
            self._forget(next(iter(self._conversations)))

    def _by_content(
        self, outline: PromptOutline, record: PromptRecord, named_id: bytes
    ) -> tuple[_MarkedTurn | None, Departure | None]:
        is_chat = bool(record.lengths.messages)
        if is_chat and not outline.has_answer:  # it can only be a first turn, or one sent again
            anchors: Iterable[Anchor] = [record.last]
        else:
            anchors = islice(outline.anchors(), None if is_chat or named_id else _TEXT_ANCHORS)
        resembled: list[_Candidate] = []
        for anchor in anchors:
            for turn in self._marks.get(anchor.prefix_hash, ()):
                if turn.number == turn.conversation.turns:
                    return turn, None
                if anchor == record.last:  # the client has gone back to that turn
                    return turn, None
                if latest := turn.conversation.latest:
                    if named_id and is_branch(record, latest, True, outline.page_size):
                        return turn, None
                    rivals = _rivals(
                        record, turn, latest, resembled, bool(named_id), outline.page_size
                    )
                    return _closest(rivals, record, outline.page_size)
            for turn in self._marks.get(anchor.local_hash, ()):
                latest = turn.record
                if latest and has_ending(record, anchor, latest, named_id, outline.page_size):
                    resembled.append((turn, latest))
            resembled += _with_fewer_messages(self._marks.get(~anchor.prefix_hash, ()), record)
        return _closest(resembled, record, outline.page_size)

    def _by_id(
        self, outline: PromptOutline, new: PromptRecord, named_id: bytes, is_session: bool
    ) -> tuple[_MarkedTurn | None, Departure | None]:
        named = [(turn, old) for turn in self._marks.get(named_id, ()) if (old := turn.record)]
        for turn, old in named:
            if has_grown(new, old, outline.page_size):
                return turn, None
        if new.lengths.messages and not outline.has_answer:  # a sub-agent's first turn, or a title
            return None, None
        if is_session:
            related = [
                (turn, old)
                for turn, old in named
                if (common_pages(new.keys, old.keys) or has_equal_turns(new, old))
                and not is_branch(new, old, True, outline.page_size)
            ]
        else:
            fewer = _with_fewer_messages((turn for turn, _ in named), new)
            related = [
                (turn, old)
                for turn, old in fewer
                if has_equal_turns(new, old) or begins_last_message(new, old, outline.page_size)
            ]
        is_crowded = len(named) > _MAX_CANDIDATES and not is_session
        return _closest([] if is_crowded else related, new, outline.page_size)

    def _latest(self, mark: int | bytes) -> list[_MarkedTurn]:
        return [turn for turn in self._marks.get(mark, ()) if turn.record]

    def _mark(self, mark: int | bytes, turn: _MarkedTurn, others: Iterable[_MarkedTurn]) -> None:
        self._marks[mark] = (turn, *others)
        self._marks.move_to_end(mark)
        if len(self._marks) > self._max_marks:
            self._marks.popitem(last=False)

    def _forget(self, conversation: _TrackedConversation) -> None:
        self._kept_bytes -= self._conversations.pop(conversation, 0)
        conversation.latest = None


def _rivals(
    new: PromptRecord,
    begun: _MarkedTurn,
    latest: PromptRecord,
    resembled: list[_Candidate],
    is_named: bool,
    page_size: int,
) -> list[_Candidate]:
    """What a prompt may be a change of, if it begins with an earlier turn than the latest."""
    if begun.is_fork:  # two users who began alike may also go on alike, after different answers
        messages = len(new.lengths.messages)
        return [
            (turn, old)
            for turn, old in resembled
            if turn.number > begun.number + 1 or len(old.lengths.messages) < messages
        ]
    # A text's first turn may be no more than the instructions that many others begin with.
    is_turn = bool(new.lengths.messages) or begun.number > 1
    if not is_turn or is_branch(new, latest, is_named, page_size):
        return resembled
    return [*resembled, (_MarkedTurn(begun.conversation, begun.conversation.turns), latest)]


def _with_fewer_messages(turns: Iterable[_MarkedTurn], new: PromptRecord) -> list[_Candidate]:
    most = len(new.lengths.messages) - 1
    return [(t, old) for t in turns if (old := t.record) and len(old.lengths.messages) <= most]


def _closest(
    candidates: list[_Candidate], new: PromptRecord, page_size: int
) -> tuple[_MarkedTurn | None, Departure | None]:
    if not candidates:
        return None, None
    turn, old = max(candidates, key=lambda pair: common_pages(new.keys, pair[1].keys))
    token, old_pages = common_pages(new.keys, old.keys) * page_size, len(old.keys) // KEY_BYTES
    # Past either's last whole page, nothing could have hit.
    if token >= min(old.last.end_token, old_pages * page_size, new.last.end_token):
        return turn, None
    return turn, Departure(token, old_pages * page_size, old.lengths)
