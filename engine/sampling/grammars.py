"""Holds output to a grammar, by llguidance. The router writes the grammars, in its Lark dialect."""

import copy
import random
import re
import threading
import time
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from engine.cores import usable_cores
from engine.sampling.grammar_lookahead import GrammarLookahead
from engine.scheduler.base import RequestRejected
from wire.generation import stated_end_token_ids

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Bits = npt.NDArray[np.uint8]  # one for each token, the lowest first

UNENFORCEABLE = "The constraint cannot be enforced"

# A tokenizer may know a few more tokens than its model, and llguidance wants room for them.
_SPARE_TOKENS = 1024
_MOST_CAUSE_CHARS = 500
_MOST_MASK_THREADS = 8
_MOST_ROW_ITEMS = 4100  # of the parser: four for each optional property that may come next
# Every request in a step waits for its masks. llguidance bounds each one, but at many times what an
# ordinary one takes, so a grammar has this much processor time for each, and a reserve for peaks.
_MASK_S = 0.02
_MASK_RESERVE_S = 1.0


def bits_of(token_ids: Collection[int], vocab_size: int) -> Bits:
    flags = np.zeros(vocab_size, np.bool_)
    flags[list(token_ids)] = True
    return np.packbits(flags, bitorder="little")


class Grammar:
    """One request's place in its grammar. One thread at a time may use it."""

    def __init__(self, matcher: "LLMatcher", own_ends: Bits) -> None:
        self._matcher = matcher
        self._not_own_ends = ~own_ends
        self._stops = np.zeros_like(own_ends)
        self._allowed: Bits | None = None
        self._overtime_s = 0.0
        self._failed = threading.Event()  # for any copy of its compilation
        self.lookahead = GrammarLookahead(None)

    def copy(self) -> "Grammar":
        """Its place is its own, but llguidance gives all copies one lexer."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def fork(self, stop_ids: Collection[int], output_ids: Sequence[int]) -> "Grammar":
        """A request's own, from one that has been compiled and is never advanced."""
        own = self.copy()
        own._stops = bits_of(stop_ids, 8 * len(self._stops))
        own.advance(output_ids)
        own.compute_mask()
        own.lookahead = self.lookahead.fork(stop_ids, output_ids)
        return own

    @property
    def is_spoilt(self) -> bool:
        """Some copy has failed, perhaps in the lexer. Then every later fork would fail too."""
        return self._failed.is_set() or self.lookahead.is_spoilt

    @property
    def needs_mask(self) -> bool:
        return self._allowed is None

    @property
    def allowed(self) -> Bits:
        """For the next token. Its mask must have been computed since the last `advance`."""
        assert self._allowed is not None
        return self._allowed

    @property
    def is_complete(self) -> bool:
        """Nothing but the end could follow."""
        return self._matcher.is_stopped()

    def advance(self, token_ids: Sequence[int]) -> None:
        """Raises RequestRejected if the grammar is wrong, or proves too complex."""
        self._allowed = None
        if token_ids:
            self._matcher.consume_tokens(list(token_ids))
        self._check()

    def compute_mask(self) -> None:
        """Raises RequestRejected, as `advance` does."""
        self._take_mask(np.frombuffer(self._matcher.compute_bitmask(), np.uint8))

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def compute_timed_mask(self) -> None:
        """Also raises RequestRejected if its masks keep being slow."""
        began_s = time.thread_time()
        self.compute_mask()
        self._overtime_s = max(0, self._overtime_s + time.thread_time() - began_s - _MASK_S)
        if self._overtime_s > _MASK_RESERVE_S:
            limit = f"{1000 * _MASK_S:.0f} ms a token"
            raise RequestRejected(f"{UNENFORCEABLE}: it keeps taking more than {limit}")

    def _take_mask(self, mask: Bits) -> None:
        self._check()
        # Which tokens end it is the request's choice.
        self._allowed = mask[: len(self._stops)] & self._not_own_ends
        if self._matcher.is_accepting():
            self._allowed |= self._stops

    def _check(self) -> None:
        if self._matcher.is_error():
            self._failed.set()
            raise RequestRejected(f"{UNENFORCEABLE}: {_cause_of(self._matcher.get_error())}")


def _cause_of(error: str) -> str:
    """Without the grammar that it quotes and the place in that, which mean nothing to a client."""
    cause = re.split(r"\n\s*\d+ \| |\n<state>", error, maxsplit=1)[0]
    cause = re.sub(r"^(?:(?:at )?\d+\(\d+\): )+|\n *\^+(?=\n)", "", cause)
    cause = re.sub(r"oneOf constraints are not.*", "the branches of a oneOf may overlap", cause)
    return " ".join(cause.replace("NoExtensionBias", "no text satisfies it").split())[
        -_MOST_CAUSE_CHARS:
    ]


class Grammars:
    def __init__(self, folder: Path, vocab_size: int, *, looks_ahead: bool = False) -> None:
        """Reads the vocabulary now, since that holds the interpreter's lock for up to seconds."""
        self._looks_ahead = looks_ahead
        self._vocab_size = vocab_size
        self._lack = ""
        self._were_slow = False  # the last masks
        try:
            from llguidance import LLTokenizer

            end_ids = sorted(id_ for id_ in stated_end_token_ids(folder) if 0 <= id_ < vocab_size)
            text = (folder / "tokenizer.json").read_text("utf-8")
            self._tokenizer = LLTokenizer(text, vocab_size + _SPARE_TOKENS, end_ids or None)
        except Exception as error:  # everything but constrained output works without it
            self._lack = getattr(error, "strerror", None) or str(error)[:_MOST_CAUSE_CHARS]

    def compile(self, lark: str) -> Grammar:
        """From any thread. May take a second, without the lock. Raises RequestRejected."""
        if self._lack:
            raise RequestRejected(
                f"Constrained output needs the model's tokenizer.json: {self._lack}"
            )
        grammar = self._compile(lark)
        if self._looks_ahead:
            grammar.lookahead = GrammarLookahead(self._compile(lark))
        return grammar

    def _compile(self, lark: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        own_ends = [id_ for id_ in self._tokenizer.eos_tokens if id_ < self._vocab_size]
        limits = LLParserLimits(max_items_in_row=_MOST_ROW_ITEMS)
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        grammar = Grammar(matcher, bits_of(own_ends, self._vocab_size))
        grammar.compute_mask()  # the first is the dearest, and forks inherit its work
        return grammar

    def compute_masks(self, grammars: Sequence[Grammar]) -> dict[Grammar, RequestRejected]:
        """Side by side, without the interpreter's lock. Returns those that can go no further."""
        # Masks that are computed together cannot be timed, so suspects are taken aside.
        drawn = random.choice(grammars) if self._were_slow else None
        together = [g for g in grammars if not g._overtime_s and g is not drawn]
        began_s = time.monotonic()
        masks = dict(zip(together, self._masks_of(together), strict=True))
        self._were_slow = time.monotonic() - began_s > _MASK_S
        refusals = {}
        for grammar in grammars:
            try:
                if grammar in masks:
                    grammar._take_mask(masks[grammar])
                else:
                    grammar.compute_timed_mask()
            except RequestRejected as refusal:
                refusals[grammar] = RequestRejected(
                    str(refusal)
                )  # its traceback would keep the matcher
        return refusals

    def _masks_of(self, grammars: Sequence[Grammar]) -> Bits:
        from llguidance.numpy import fill_next_token_bitmask_par, get_bitmask_shape

        masks = np.empty(get_bitmask_shape(len(grammars), self._tokenizer.vocab_size), np.int32)
        if matchers := [(grammar._matcher, line) for line, grammar in enumerate(grammars)]:
            fill_next_token_bitmask_par(self._mask_threads, matchers, masks)
        return masks.view(np.uint8)

    @cached_property
    def _mask_threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(_MOST_MASK_THREADS, usable_cores()))
