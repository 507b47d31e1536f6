"""Tokenises a prompt of which only some tokens are kept, without encoding all the rest."""

from itertools import takewhile
from typing import NamedTuple, Self

from router.api.errors import too_long
from router.api.limits import RequestLimits
from router.api.request import Truncation
from router.text.chat import Chat, ChatMessage
from router.text.prompt import chat_prompt
from router.text.tokenizer import MOST_TOKENS_PER_CUT, SLICE_CHARS, Tokenizer

# For what is encoded beside the kept tokens: tools, system messages and every message's markers.
_SPARE_TOKENS = 1 << 18
_PLACEHOLDER = "."


class Truncator(NamedTuple):
    tokenizer: Tokenizer
    kept_tokens: int
    keeps_end: bool

    @classmethod
    def of(
        cls, asked: Truncation, output_tokens: int, tokenizer: Tokenizer, limits: RequestLimits
    ) -> Self:
        size_tokens = min(limits.max_model_len, limits.decode_pool_tokens)
        # Output that could fit beside no prompt is refused or cut later.
        room_tokens = size_tokens - (output_tokens if output_tokens < size_tokens else 1)
        room_tokens = min(room_tokens, limits.prefill_pool_tokens or room_tokens)
        kept_tokens = min(asked.kept_tokens or room_tokens, limits.max_model_len)
        return cls(tokenizer, kept_tokens, asked.side == "left")

    def prompt(self, given: str | list[int], add_special_tokens: bool) -> str | list[int]:
        """A text that needs no cut stays one. Tokens that the tokenizer adds to it are kept."""
        if not isinstance(given, str):
            return self._kept(given, self.kept_tokens)
        needed, _ = self._needed(given)
        self.tokenizer.refuse_huge(needed, self._room_tokens, "prompt")
        backend = self.tokenizer.backend
        (encoding,) = backend.encode_batch_fast([needed], add_special_tokens=add_special_tokens)
        token_ids, are_added = encoding.ids, encoding.special_tokens_mask
        if len(token_ids) <= self.kept_tokens:
            return given
        before, after = (sum(takewhile(bool, flags)) for flags in (are_added, reversed(are_added)))
        if before + after >= self.kept_tokens:
            return self._kept(token_ids, self.kept_tokens)
        end = len(token_ids) - after
        own = self._kept(token_ids[before:end], self.kept_tokens - before - after)
        return [*token_ids[:before], *own, *token_ids[end:]]

    def chat(self, chat: Chat) -> list[int]:
        """Messages that cannot reach the kept tokens keep their places, but not their text."""
        messages = list(chat.messages)
        lacking_tokens = 2 * self.kept_tokens  # since a template may trim a text
        encoded_tokens = 0
        for at in self._from_kept_side(range(len(messages))):
            message = messages[at]
            if message.role in ("system", "developer"):  # a template may move it
                content, tokens = self._needed(message.content)
            elif lacking_tokens <= 0:
                messages[at] = _emptied(message)
                continue
            else:
                content, tokens = self._needed(message.content)
                lacking_tokens -= 0 if _may_be_dropped(message) else tokens
            messages[at] = message._replace(content=content)
            encoded_tokens += tokens
            if encoded_tokens > self._room_tokens:
                cause = f"Before it is cut, a chat may have {self._room_tokens} tokens"
                raise too_long(f"{cause} in system messages and near its kept end.", "messages")
        token_ids = chat_prompt(chat._replace(messages=messages), self.tokenizer, self._room_tokens)
        return self._kept(token_ids, self.kept_tokens)

    @property
    def _room_tokens(self) -> int:
        return 4 * self.kept_tokens + _SPARE_TOKENS

    def _needed(self, text: str) -> tuple[str, int]:
        """Enough of `text` to give the kept tokens, and how many it has at least."""
        tokens = 0
        for start in self._from_kept_side(range(0, len(text), SLICE_CHARS)):
            end = start + SLICE_CHARS
            sliced = self.tokenizer.tokenize(text[start:end], SLICE_CHARS, False)
            tokens += len(sliced) - (MOST_TOKENS_PER_CUT if len(text) > SLICE_CHARS else 0)
            if tokens >= self.kept_tokens:
                return text[start:] if self.keeps_end else text[:end], tokens
        return text, tokens

    def _from_kept_side(self, items: range) -> range:
        return items[::-1] if self.keeps_end else items

    def _kept(self, token_ids: list[int], count: int) -> list[int]:
        return token_ids[-count:] if self.keeps_end else token_ids[:count]


def _may_be_dropped(message: ChatMessage) -> bool:
    """Templates leave out the reasoning in an earlier answer's text, and text beside calls."""
    return message.role == "assistant" and ("<" in message.content or bool(message.tool_calls))


def _emptied(message: ChatMessage) -> ChatMessage:
    calls = [call._replace(arguments="{}") for call in message.tool_calls]
    return message._replace(
        content=message.content and _PLACEHOLDER, reasoning="", tool_calls=calls
    )
