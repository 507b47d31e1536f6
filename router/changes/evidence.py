"""What is kept of a prompt, and the signs that two prompts are turns of one conversation."""

from bisect import bisect_left
from operator import eq, ne
from typing import NamedTuple

from router.changes.outline import Anchor, FieldLengths
from wire.keys import KEY_BYTES

_TURN_BYTES = 512
_LENGTH_BYTES = 4
# A title request can end as the chat that it is for, but their sizes are far apart.
_LEAST_SIZE_RATIO = 0.75


class PromptRecord(NamedTuple):
    keys: bytes  # joined
    lengths: FieldLengths
    last: Anchor
    last_message_token: int  # about where it begins. In a text, 0
    before_last: Anchor | None  # the same place, if it has an answer before that

    @property
    def size_bytes(self) -> int:
        return _TURN_BYTES + len(self.keys) + _LENGTH_BYTES * sum(map(len, self.lengths))


def has_ending(
    new: PromptRecord, anchor: Anchor, old: PromptRecord, named_id: bytes, page_size: int
) -> bool:
    """Whether `old` ends at `anchor` for being the same conversation, and not just alike."""
    new_messages, old_messages = new.lengths.messages, old.lengths.messages
    if anchor != new.last:
        if not old_messages:
            return not new_messages and len(new.keys) > len(old.keys)
        places = [at for at, chars in enumerate(new_messages[:-1]) if chars == old_messages[-1]]
        if old.before_last is None:  # its one message may be what was edited
            return bool(places or named_id) or begins_last_message(new, old, page_size)
        # Many chats have the same follow-up, but not after the same question or answer.
        backs = [back for back in (1, 2) if back < len(old_messages)]
        is_alike = (new_messages[at - b] == old_messages[-1 - b] for at in places for b in backs)
        return any(at <= 1 for at in places) or any(is_alike)  # or all before it has been dropped
    sizes = sorted((len(new.keys), len(old.keys)))
    if len(new_messages) != len(old_messages) or sizes[0] < _LEAST_SIZE_RATIO * sizes[1]:
        return False
    if not (new.before_last and old.before_last):
        return bool(named_id)  # without one, many users may have sent that one message
    if new_messages[-1] != old_messages[-1] or _replaces_last_message(new, old, page_size):
        return False
    if sum(map(ne, new_messages, old_messages)) > max(1, len(new_messages) // 4):
        return False
    # Likewise, the answer before it must end alike, unless that is what has changed.
    unequal_tokens = old.before_last.end_token - common_pages(new.keys, old.keys) * page_size
    is_edited = new_messages[-2] != old_messages[-2] or unequal_tokens <= 2 * page_size
    return is_edited or new.before_last.local_hash == old.before_last.local_hash


def has_grown(new: PromptRecord, old: PromptRecord, page_size: int) -> bool:
    """Whether it only adds to the end of that prompt's last message, as a scratchpad does."""
    if new.lengths.messages[:-1] != old.lengths.messages[:-1] or len(new.keys) <= len(old.keys):
        return False
    is_near_end = (common_pages(new.keys, old.keys) + 2) * page_size > old.last.end_token
    return is_near_end and begins_last_message(new, old, page_size)


def has_equal_turns(new: PromptRecord, old: PromptRecord) -> bool:
    """Most of them, by length. The first message is left out, since many conversations share it."""
    equal = sum(map(eq, new.lengths.messages[1:], old.lengths.messages[1:]))
    return equal > 0 and 2 * equal >= len(old.lengths.messages) - 1


def is_branch(new: PromptRecord, old: PromptRecord, is_named: bool, page_size: int) -> bool:
    """Another last message, such as a side request's. With an id, an edited one is a change."""
    if not _replaces_last_message(new, old, page_size):
        return False
    ends_alike = new.last.local_hash == old.last.local_hash
    return not (is_named and (ends_alike or begins_last_message(new, old, page_size)))


def begins_last_message(new: PromptRecord, old: PromptRecord, page_size: int) -> bool:
    """Whether it agrees with that prompt for a page or more of its last message."""
    return (common_pages(new.keys, old.keys) - 1) * page_size >= old.last_message_token


def _replaces_last_message(new: PromptRecord, old: PromptRecord, page_size: int) -> bool:
    """That is another question after the same examples or history, and changes no earlier part."""
    if not (new.before_last and old.before_last):
        return False
    same_pages = common_pages(new.keys, old.keys) >= old.before_last.end_token // page_size
    return same_pages and new.lengths.messages[:-1] == old.lengths.messages[:-1]


def common_pages(ours: bytes, theirs: bytes) -> int:
    def differs(start: int) -> bool:
        return ours[start : start + KEY_BYTES] != theirs[start : start + KEY_BYTES]

    return bisect_left(range(0, min(len(ours), len(theirs)), KEY_BYTES), True, key=differs)
