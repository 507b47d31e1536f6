"""Writes a conversation's prompts, as text or token ids. It needs no tokenizer."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from bench.load.workloads import BenchTurn, PromptPart

# One for each value of a byte. After a space, each is one token in the usual vocabularies.
_VOCABULARY = """
time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work government number night point
home water room mother area money story fact month lot right study book eye job word business issue
side kind head house service friend father power hour game line end member law car city community
name president team minute idea body information back parent face others level office door health
person art history party result change morning reason research girl moment air teacher force
education foot boy age policy music market sense nation plan college interest experience effect
class control care field development role effort rate heart show leader light voice wife police mind
price report decision son view relationship town road arm difference value building action model
season society tax director position player record paper space ground form event official matter
center couple site project activity star table need court oil situation cost industry figure street
image phone data picture practice piece land product doctor wall patient worker news test movie
north love support technology step baby computer type attention film tree source organization hair
window evidence population river garden bridge winter summer island forest mountain village animal
machine letter color glass stone paint engine train ship bird horse bread fruit coffee kitchen
station ocean cloud rain wind fire metal wood flower grass sugar salt milk clock chair floor roof
map song poem dream travel answer method energy surface circle square corner valley
"""
WORDS = [f" {word}" for word in _VOCABULARY.split()]


class Writer(NamedTuple):
    seed: str  # writers of different seeds share no prefix
    chat: bool
    token_ids: range | None  # to draw from, in place of words

    def text(self, pieces: list[PromptPart]) -> str:
        return "".join(map(WORDS.__getitem__, self._noise(pieces, token_bytes=1)))

    def ids(self, pieces: list[PromptPart], among: range) -> list[int]:
        noise = np.frombuffer(self._noise(pieces, token_bytes=4), "<u4")
        return list((noise % len(among) + among.start).tolist())

    def session_key(self, session: str) -> str:
        """Another run's is another, like its prompts, and any name fits OpenAI's 64 characters."""
        return hashlib.shake_128(f"{self.seed}/session {session}".encode()).hexdigest(16)

    def _noise(self, pieces: list[PromptPart], token_bytes: int) -> bytes:
        return b"".join(
            hashlib.shake_128(f"{self.seed}/{name}".encode()).digest(tokens * token_bytes)
            for name, tokens in pieces
        )


class Dialogue:
    """One conversation so far."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._pieces: list[PromptPart] = []
        self._texts: list[str] = []  # the user's and the server's, in turn

    @property
    def tokens(self) -> int:
        """Of the prompt as planned, which a server's tokenizer and template may not keep to."""
        return sum(piece.tokens for piece in self._pieces)

    def ask(self, turn: BenchTurn) -> dict[str, Any]:
        """Returns the part of a request's body that holds the prompt, and names its session."""
        if not turn.session:
            return self._prompt(turn)
        return self._prompt(turn) | {"prompt_cache_key": self._writer.session_key(turn.session)}

    def _prompt(self, turn: BenchTurn) -> dict[str, Any]:
        if not turn.continues:
            self._pieces, self._texts = [], []
        self._pieces += turn.pieces
        if self._writer.token_ids:
            return {"prompt": self._writer.ids(self._pieces, self._writer.token_ids)}
        self._texts.append(self._writer.text(turn.pieces))
        if not self._writer.chat:
            return {"prompt": "".join(self._texts)}
        return {
            "messages": [
                {"role": "assistant" if index % 2 else "user", "content": text}
                for index, text in enumerate(self._texts)
            ]
        }

    def hear(self, turn: BenchTurn, answer: str) -> None:
        """An answer is made up where it failed, and among ids, which few servers would tell."""
        made_up = PromptPart(f"answer to {turn.pieces[-1].name}", turn.output_tokens)
        self._pieces.append(made_up)
        self._texts.append(answer or self._writer.text([made_up]))
