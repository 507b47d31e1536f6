"""What is compared of a prompt: hashes that each cover whole pages, and its fields' lengths.

Page keys are chained, so they say where two prompts part, but nothing of what follows. To recognise
a conversation beyond that, a prompt is also hashed at its *anchors*. These are tokens that stay put
when the text before them changes, and in a chat they are those that begin and end messages.
"""

import functools
from array import array
from collections.abc import Iterator, Sequence, Set
from itertools import chain, compress, islice
from typing import Any, NamedTuple

from router.text.chat import Chat, ChatMessage
from router.text.tokenizer import Tokenizer
from wire.keys import PageKey, pages_for

# From the prompt's end. The previous turn is rarely more than a few messages back.
MAX_ANCHORS = 256
_LEAST_HASHED_TOKENS = 16
# Where no tokens mark messages, one pair of tokens in about so many is an anchor.
_ANCHOR_STRIDE = 16
# The most that a template's markers around one message take up.
_MARKER_TOKENS = 4
_ROOM_TOKENS = 1 << 16  # for a probe of the template


class FieldLengths(NamedTuple):
    """In characters. Those of a text completion are empty."""

    messages: Sequence[int] = ()
    tools: Sequence[int] = ()

    @classmethod
    def of(cls, chat: Chat) -> "FieldLengths":
        tools = (len(t.name) + len(t.description) + len(t.parameters) for t in chat.tools)
        return cls(array("I", map(_message_chars, chat.messages)), array("I", tools))


class Anchor(NamedTuple):
    end_token: int
    local_hash: int  # of the pages' worth of tokens that end there
    prefix_hash: int  # of all the prompt up to there


class PromptOutline:
    """It has the prompt's tokens, so it is kept only while they are compared."""

    def __init__(
        self,
        scope: bytes,
        token_ids: list[int],
        keys: Sequence[PageKey],
        page_size: int,
        chat: Chat | None,
        tokenizer: Tokenizer,
    ) -> None:
        """Only prompts with equal `scope` have a hash in common."""
        self.keys = keys
        self.page_size = page_size
        self.lengths = FieldLengths.of(chat) if chat else FieldLengths()
        self.has_answer = bool(chat and any(m.role == "assistant" for m in chat.messages))
        self._scope = scope
        self._token_ids = token_ids
        self._hashed_tokens = page_size * pages_for(_LEAST_HASHED_TOKENS, page_size)
        # A template may rewrite its generation prompt, and a last token may merge with more text.
        opening_tokens = 1
        if chat:
            openings = _generation_prompts(tokenizer)
            # Its first token stays, and is all that ends a message in some templates.
            opening_tokens = next((len(o) - 1 for o in openings if token_ids[-len(o) :] == o), 0)
        self._end_token = len(token_ids) - opening_tokens
        self._markers = _message_markers(tokenizer) if chat else frozenset()

    def anchors(self) -> Iterator[Anchor]:
        """The last first. They are hashed as they are asked for."""
        token_ids, span = self._token_ids, self._hashed_tokens
        for end in islice(self._anchor_ends(), MAX_ANCHORS):
            local_hash = hash((self._scope, *token_ids[end - span : end]))
            yield Anchor(end, local_hash, hash((local_hash, self.keys[end // self.page_size - 1])))

    def before_last_message(self, last: Anchor) -> Anchor | None:
        return next(
            (a for a in self.anchors() if a.end_token < last.end_token - _MARKER_TOKENS), None
        )

    def _anchor_ends(self) -> Iterator[int]:
        ids, ends = self._token_ids, range(self._end_token, self._hashed_tokens - 1, -1)
        if self._markers:
            backwards = islice(reversed(ids), len(ids) - self._end_token, None)
            return compress(ends, map(self._markers.__contains__, backwards))
        near = ends[: MAX_ANCHORS * _ANCHOR_STRIDE]
        pairs = (end for end in near if not hash((ids[end - 1], ids[end - 2])) % _ANCHOR_STRIDE)
        # A short or repetitive prompt may have no such pair.
        return chain([first], pairs) if (first := next(pairs, 0)) else iter(near[:1])


def _message_chars(message: ChatMessage) -> int:
    calls = sum(len(call.arguments) for call in message.tool_calls) if message.tool_calls else 0
    return len(message.content) + len(message.reasoning) + calls


@functools.lru_cache(maxsize=4)
def _generation_prompts(tokenizer: Tokenizer) -> list[list[int]]:
    """What the template adds after a user's message, thinking or not. The longest is first."""
    greeting = [{"role": "user", "content": "?"}]
    added = []
    for thinks in (True, False):
        switches: dict[str, Any] = dict.fromkeys(("enable_thinking", "thinking"), thinks)
        bare, opened = (
            tokenizer.tokenize(
                tokenizer.try_template(greeting, (), adds, **switches), _ROOM_TOKENS, False
            )
            for adds in (False, True)
        )
        added.append(opened[len(bare) :])
    return sorted(filter(None, added), key=len, reverse=True)


@functools.lru_cache(maxsize=2)
def _message_markers(tokenizer: Tokenizer) -> Set[int]:
    """The added tokens that the template writes after its start token. It may have none."""
    turns = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
    written = tokenizer.tokenize(tokenizer.try_template(turns), _ROOM_TOKENS, False)
    added = set(tokenizer.added_token_ids.values()).intersection(written[1:])
    return added and tokenizer.special_token_ids | added
