"""Gives the masks for the draws after draft tokens, without moving the request's own matcher."""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from engine.scheduler.base import RequestRejected

if TYPE_CHECKING:
    from engine.sampling.grammars import Bits, Grammar

# Masks for a draft are extra work, so its end is dropped once they have taken this long.
_DRAFT_MASKS_S = 0.005
# One look that takes longer is the request's last.
_SLOW_LOOK_S = 0.02


class GrammarLookahead:
    """Needs a compilation of its own.

    Copies of a matcher share its lexer, which never recovers from running into a limit. A wrong
    guess can lead there, and that must cost no more than the later drafts.
    """

    def __init__(self, grammar: "Grammar | None") -> None:
        self._grammar = grammar  # None once it has failed or proved slow

    def __bool__(self) -> bool:
        return self._grammar is not None

    @property
    def is_spoilt(self) -> bool:
        return self._grammar is not None and self._grammar.is_spoilt

    def fork(self, stop_ids: Collection[int], output_ids: Sequence[int]) -> "GrammarLookahead":
        try:
            return GrammarLookahead(self._grammar and self._grammar.fork(stop_ids, output_ids))
        except RequestRejected:
            return GrammarLookahead(None)

    def advance(self, token_id: int) -> None:
        if self._grammar:
            with self._guarded():
                self._grammar.advance([token_id])

    def forced_tokens(self) -> list[int]:
        """The next tokens, for as long as only one is allowed."""
        if self._grammar:
            with self._guarded():
                return self._grammar.copy().forced_tokens()
        return []

    def masks_along(self, token_ids: Sequence[int], allowed: "Bits") -> list["Bits"]:
        """What is allowed after each, up to the first that is forbidden or would end the answer.

        `allowed` is the mask for the first.
        """
        masks: list[Bits] = []
        if self._grammar:
            with self._guarded():
                ahead, until_s = self._grammar.copy(), time.thread_time() + _DRAFT_MASKS_S
                for token_id in token_ids:
                    if (
                        not allowed[token_id // 8] >> token_id % 8 & 1
                        or time.thread_time() > until_s
                    ):
                        break
                    ahead.advance([token_id])
                    if ahead.is_complete:
                        break
                    ahead.compute_mask()
                    masks.append(allowed := ahead.allowed)
        return masks

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        began_s = time.thread_time()
        try:
            yield
        except RequestRejected:
            self._grammar = None
        if time.thread_time() - began_s > _SLOW_LOOK_S:
            self._grammar = None
