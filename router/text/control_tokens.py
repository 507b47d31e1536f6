"""Keeps a request's text from becoming the control tokens that open turns, calls and reasoning.

A character of the request that might be part of one is followed by a random mark before the
template sees it. A control token that covers such a character in the prompt is encoded as text.
"""

# transformers' sanitize_control_tokens does not serve: it skips keys, deletes some private-use
# characters, misses tokens that a template joins from parts, and spares no assistant's own tags.

import bisect
import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Self

import tokenizers

from router.api.errors import too_long

Span = tuple[int, int]

_DELETED_BY_TEMPLATE = re.compile(r"""replace\(\s*(["'])([^"']+)\1,\s*(?:""|'')""")
_WIDE_LETTER = "\N{FULLWIDTH LATIN CAPITAL LETTER A}"


class Markup(str):
    """Text of the router's own, whose markers are control tokens as a template's are."""


class ComposedText(str):
    """A message's text, followed by pieces that the router has added. Some may be Markup."""

    pieces: tuple[str, ...]

    def __new__(cls, *pieces: str) -> Self:
        text = super().__new__(cls, "".join(pieces))
        text.pieces = pieces
        return text


def new_mark() -> str:
    """Digits pass unchanged through `tojson`, `repr`, `upper` and `trim`."""
    return str(10**24 + secrets.randbelow(10**24))


def _any_of(texts: Collection[str]) -> str:
    """A pattern for the longest. It is a trie, since `re` would try a thousand texts in turn."""
    branches = []
    for first, group in itertools.groupby(sorted(filter(None, texts)), lambda text: text[0]):
        rests = [text[1:] for text in group]
        rest = _any_of(rests) if len(rests) > 1 else re.escape(rests[0])
        branches.append(re.escape(first) + rest)
    return f"(?:{'|'.join(branches) or '(?!)'}){'?' * ('' in texts)}"


class ControlTokens:
    """The special tokens, and the other added tokens that the template writes as markers."""

    def __init__(self, backend: Any, template_text: str, declared: Iterable[str]) -> None:
        """`template_text` is its source and what it writes, for markers that it builds."""
        self._backend = backend
        markers = set(declared)
        added = {
            id_: token
            for id_, token in backend.get_added_tokens_decoder().items()
            if token.special
            or token.content in markers
            # Some vocabularies add words and runs of white space.
            or (token.content in template_text and re.search(r"[^\w\s▁]", token.content))
        }
        self._ids = frozenset(added)
        self.texts = frozenset(token.content for token in added.values())
        self.longest_chars = max(map(len, self.texts), default=0)
        self._whole = re.compile(_any_of(self.texts))

        # A template may complete a token with the next text, or by cutting out what interrupts it.
        starts = {text[:end] for text in self.texts for end in range(1, len(text))}
        self.begun = re.compile(rf"{_any_of(starts)}(?=\s*+\Z|{self._whole.pattern})")
        self.deleted = [text for _, text in _DELETED_BY_TEMPLATE.findall(template_text)]
        self.opener = re.compile(_any_of({text[0] for text in self.texts}))
        # Or it may put its own brackets around a name or a key.
        rests = {text[cut:] for text in self.texts for cut in (1, 2) if len(text) > cut + 1}
        self.continued = re.compile(rf"\s*+{_any_of(rests)}")
        self.cores = frozenset(text[cut:-cut] for text in self.texts for cut in (1, 2)) - {""}

        normalizer = backend.normalizer
        self.has_lookalikes = (
            any(token.normalized for token in added.values())
            and normalizer is not None
            and _WIDE_LETTER not in normalizer.normalize_str(_WIDE_LETTER)
        )
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer, self._plain.pre_tokenizer = normalizer, backend.pre_tokenizer

    def spans(self, text: str) -> Iterable[Span]:
        """Where encoding `text` would give control tokens."""
        if self.has_lookalikes and self._whole.search(self._backend.normalizer.normalize_str(text)):
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
            located = zip(encoding.ids, encoding.offsets, strict=True)
            return [span for id_, span in located if id_ in self._ids]
        return map(re.Match.span, self._whole.finditer(text)) if self._whole.search(text) else ()

    def within(self, text: str) -> list[str]:
        return [text[start:end] for start, end in self.spans(text)]

    def encode(self, text: str, as_text: list[Span]) -> list[int]:
        """Part by part, as transformers does when it sanitizes."""
        edges = [0, *itertools.chain.from_iterable(as_text), len(text)]
        first, *parts = (text[start:end] for start, end in itertools.pairwise(edges))
        spelled = {part: self._spelled(part) for part in set(parts[::2])}
        between = {part: _continuing(self._backend, part) for part in set(parts[1::2])}
        token_ids = _encoded(self._backend, first)
        for marker, after in zip(parts[::2], parts[1::2], strict=True):
            token_ids += spelled[marker] + between[after]
        return token_ids

    def _spelled(self, marker: str) -> list[int]:
        token_ids = _continuing(self._plain, marker)
        if self._ids.isdisjoint(token_ids):
            return token_ids
        # The vocabulary proper has it too.
        by_character = (id_ for char in marker for id_ in _continuing(self._plain, char))
        return [id_ for id_ in by_character if id_ not in self._ids]


def _encoded(backend: Any, text: str) -> list[int]:
    token_ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return token_ids


def _continuing(backend: Any, text: str) -> list[int]:
    """Without the space that SentencePiece puts before a whole text."""
    lead, token_ids = _encoded(backend, "\n"), _encoded(backend, f"\n{text}")
    return token_ids[len(lead) :] if token_ids[: len(lead)] == lead else _encoded(backend, text)


class Marking:
    """The marks of one request."""

    def __init__(self, control: ControlTokens, room_tokens: int, most_chars: int) -> None:
        self._control = control
        self._left_chars = self._most_chars = most_chars
        self._room_tokens = room_tokens
        self._mark = new_mark()
        self.marks = 0
        self.found_whole = False

    def marked(self, value: Any, is_name: bool = False) -> Any:
        """A copy of JSON data."""
        if isinstance(value, str):
            return self.marked_text(value, is_name=is_name)
        if isinstance(value, dict):
            return {
                self.marked_text(key): self.marked(item, key == "name")
                for key, item in value.items()
            }
        return [self.marked(item) for item in value] if isinstance(value, list) else value

    def marked_text(self, text: str, spared: Collection[str] = (), is_name: bool = False) -> str:
        if isinstance(text, ComposedText):
            own, *added = text.pieces
            rest = (p if isinstance(p, Markup) else self.marked_text(p) for p in added)
            return self.marked_text(own, spared) + "".join(rest)
        control = self._control
        # Before any search, since `re` holds the GIL.
        self._left_chars -= len(text)
        if self._left_chars < 0:
            raise too_long(f"A chat may have {self._most_chars} characters in all.", "messages")
        # Templates compare other words, such as types, so they must stay as they are.
        is_word = text.isascii() and text.isidentifier() and text not in control.texts
        if is_word and not (is_name and text in control.cores):
            return text
        places = set()
        for place in self._places(text, spared):
            places.add(place)
            self.marks += 1
            if self.marks > self._room_tokens:
                cause = f"there is room for at most {self._room_tokens} tokens"
                raise too_long(f"The prompt is far too long: {cause}.", "messages")
        if not places:
            return text
        edges = itertools.pairwise([0, *sorted(places), len(text)])
        return self._mark.join(text[start:end] for start, end in edges)

    def _places(self, text: str, spared: Collection[str]) -> Iterator[int]:
        control = self._control
        # With no whole token to interrupt it, one can have been begun only at the end.
        first = max(0, len(text.rstrip()) - control.longest_chars)
        for start, end in control.spans(text):
            first = 0
            if (marker := text[start:end].lstrip()).rstrip() not in spared:
                self.found_whole = True
                yield end - len(marker) + 1
        is_cut = any(deleted in text for deleted in control.deleted)
        pattern, first = (control.opener, 0) if is_cut else (control.begun, first)
        for match in pattern.finditer(text, first):
            if not text.startswith(tuple(spared), match.start()):
                yield match.start() + 1
        if text in control.cores:
            yield 1
        elif continued := control.continued.match(text):
            yield continued.end()

    def unmarked(self, text: str) -> str:
        return text.replace(self._mark, "")

    def forged(self, marked_prompt: str) -> list[Span]:
        """The control tokens of the unmarked prompt that the request had a part in."""
        parts = marked_prompt.split(self._mark)
        places = list(itertools.accumulate(map(len, parts[:-1])))
        return [
            (start, end)
            for start, end in self._control.spans("".join(parts))
            if bisect.bisect(places, start) < bisect.bisect(places, end)
        ]
