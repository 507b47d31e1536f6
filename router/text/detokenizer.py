"""Turns one request's tokens into the text that its client may see, a token at a time."""

from collections.abc import Collection, Sequence

from router.text.tokenizer import REPLACEMENT_MARK, Tokenizer

# Pending tokens are decoded again with each further one, and bytes that are not UTF-8 stay pending.
MOST_PENDING_TOKENS = 64
_LONGEST_CHARACTER_BYTES = 4


class Detokenizer:
    """Yields whole characters only. Special tokens, and ids without a token, have no text."""

    def __init__(
        self, tokenizer: Tokenizer, continues_text: bool, spelled_ids: Collection[int] = ()
    ) -> None:
        """`spelled_ids` have their text even if they are special."""
        self._spelled_ids = spelled_ids
        self._tokenizer = tokenizer
        self._is_at_start = not continues_text
        self._pending_ids: list[int] = []
        self._sent_chars = 0  # of their text

    def add(self, token_id: int) -> str:
        tokenizer = self._tokenizer
        if token_id in tokenizer.special_token_ids and token_id not in self._spelled_ids:
            return ""
        text = tokenizer.token_text(token_id)
        if text and (self._pending_ids or self._is_at_start or text[-1] == REPLACEMENT_MARK):
            return self._add_in_context(token_id)
        return text

    def rest(self) -> str:
        """What remains when the output ends, with a replacement mark for a cut character."""
        return self._tokenizer.continuation(self._pending_ids)[self._sent_chars :]

    def _add_in_context(self, token_id: int) -> str:
        pending_ids, tokenizer = self._pending_ids, self._tokenizer
        pending_ids.append(token_id)
        text = tokenizer.beginning(pending_ids) if self._is_at_start else self.rest()
        if text and text[-1] != REPLACEMENT_MARK:
            # No context is kept: one bad byte would change a whole run of SentencePiece's bytes.
            self._pending_ids, self._sent_chars, self._is_at_start = [], 0, False
            return text
        if len(pending_ids) < MOST_PENDING_TOKENS:
            return ""
        # Only the last mark may yet become a character.
        del pending_ids[:-_LONGEST_CHARACTER_BYTES]
        self._sent_chars, self._is_at_start = len(tokenizer.continuation(pending_ids)) - 1, False
        return text[:-1]


class StopFilter:
    """Ends text at the first stop string, and holds back what may yet become one."""

    def __init__(self, stops: Sequence[str], includes_stop: bool = False) -> None:
        self._includes_stop = includes_stop
        self.is_active = bool(stops)
        self.matched: str | None = None
        self._held = ""
        self._stops = stops

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.release() + text
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            if self._includes_stop:
                found = [(start + len(stop), stop) for start, stop in found]
            end, self.matched = min(found)
            return text[:end]
        safe_chars = 0
        while not any(stop.startswith(text[safe_chars:]) for stop in self._stops):
            safe_chars += 1
        self._held = text[safe_chars:]
        return text[:safe_chars]

    def release(self) -> str:
        """What it has held back."""
        held, self._held = self._held, ""
        return held
