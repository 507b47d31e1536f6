"""Biases, penalties and grammars: what changes a request's logits before a draw.

All of it follows from the request and its tokens so far, so any worker can take over at any token.
"""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.sampling.grammars import Bits, Grammar, bits_of
from wire import relay_pb2 as pb

Upload = Callable[[Tensor], Tensor]  # copies a host tensor to the device, without blocking

# Not minus infinity: where a grammar allows only the end, it wins over min_tokens.
_TOO_EARLY = -1e9


class LogitsAdjustment(NamedTuple):
    """For one draw, applied in this order. It is valid until the request's next token."""

    repeated: Bits | None
    repetition_penalty: float
    shifts: dict[int, float]
    allowed: Bits | None


class LogitsProcessor:
    """Tracks one request's tokens, and gives the adjustment for its next draw."""

    def __init__(self, submit: pb.Submit, vocab_size: int, grammar: Grammar | None) -> None:
        """`grammar` has seen the earlier attempts' output."""
        asked, prompt_tokens = submit.steering, len(submit.prompt) - submit.output_tokens
        self._grammar = grammar
        self._presence_penalty = asked.presence_penalty
        self._frequency_penalty = asked.frequency_penalty
        self._repetition_penalty = asked.repetition_penalty
        self._repeated = bits_of(submit.prompt, vocab_size) if asked.repetition_penalty else None
        self._bias = dict(asked.logit_bias)
        self._shifts = dict(self._bias)
        self._counts: Counter[int] = Counter()
        self._first_end_position = prompt_tokens + asked.min_tokens
        self._no_end = dict.fromkeys(submit.stop_token_ids, _TOO_EARLY)
        for token_id in submit.prompt[prompt_tokens:]:
            self._count(token_id)

    @property
    def needs_last_token(self) -> bool:
        penalties = self._presence_penalty, self._frequency_penalty, self._repetition_penalty
        return any(penalties) or self._grammar is not None

    def at(self, position: int) -> LogitsAdjustment:
        return self._at(position, self._grammar.allowed if self._grammar else None)

    def along(self, draft_ids: Sequence[int], position: int) -> list[LogitsAdjustment]:
        """For the draw after each token of a draft that starts at `position`.

        A grammar may end it early. The request's own place does not move.
        """
        masks: Sequence[Bits | None] = [None] * len(draft_ids)
        if self._grammar:
            masks = self._grammar.lookahead.masks_along(draft_ids, self._grammar.allowed)
        ahead, adjustments = copy.copy(self), []
        ahead._counts = self._counts.copy()
        for token_id, allowed in zip(draft_ids, masks, strict=False):
            ahead._repeated, ahead._shifts = copy.copy(ahead._repeated), dict(ahead._shifts)
            ahead._penalise(token_id)
            position += 1
            adjustments.append(ahead._at(position, allowed))
        return adjustments

    def add(self, token_id: int) -> None:
        """May raise RequestRejected."""
        self._penalise(token_id)
        if self._grammar:
            # Within a draft. llguidance's limits run from mask to mask, so none may be skipped.
            if self._grammar.needs_mask:
                self._grammar.compute_timed_mask()
            self._grammar.advance([token_id])
            self._grammar.lookahead.advance(token_id)

    def _at(self, position: int, allowed: Bits | None) -> LogitsAdjustment:
        is_early = position < self._first_end_position
        shifts = self._shifts | self._no_end if is_early else self._shifts
        return LogitsAdjustment(self._repeated, self._repetition_penalty, shifts, allowed)

    def _penalise(self, token_id: int) -> None:
        self._count(token_id)
        if self._repeated is not None:
            self._repeated[token_id // 8] |= 1 << token_id % 8

    def _count(self, token_id: int) -> None:
        if self._presence_penalty or self._frequency_penalty:
            self._counts[token_id] += 1
            penalty = self._presence_penalty + self._frequency_penalty * self._counts[token_id]
            self._shifts[token_id] = self._bias.get(token_id, 0.0) - penalty


def adjusted_logits(
    logits: Tensor, adjustments: Sequence[LogitsAdjustment | None], upload: Upload
) -> Tensor:
    """Leaves `logits` as they are. On a GPU it takes a fixed number of kernels, and never waits."""
    by_row = {row: adjustment for row, adjustment in enumerate(adjustments) if adjustment}
    if not by_row:
        return logits
    scores, vocab = logits.to(torch.float32, copy=True), logits.shape[1]

    def expand(bits: dict[int, Bits]) -> tuple[Tensor, Tensor]:
        packed = upload(torch.from_numpy(np.stack(list(bits.values()))))
        places = torch.arange(8, dtype=torch.uint8, device=logits.device)
        flags = (packed[:, :, None] >> places).bitwise_and_(1).flatten(1)[:, :vocab]
        return upload(torch.tensor(list(bits))), flags.bool()

    if repeated := {row: s.repeated for row, s in by_row.items() if s.repeated is not None}:
        rows, flags = expand(repeated)
        penalties = upload(torch.tensor([[by_row[row].repetition_penalty] for row in repeated]))
        old = scores.index_select(0, rows)
        lowered = torch.where(old > 0, old / penalties, old * penalties)
        scores.index_copy_(0, rows, torch.where(flags, lowered, old))
    if shifts := {row: s.shifts for row, s in by_row.items() if s.shifts}:
        scores.view(-1).index_add_(0, *map(upload, flat_shifts(shifts, vocab)))
    if allowed := {row: s.allowed for row, s in by_row.items() if s.allowed is not None}:
        rows, flags = expand(allowed)
        scores.index_copy_(0, rows, scores.index_select(0, rows).masked_fill_(~flags, -torch.inf))
    return scores


def flat_shifts(by_row: Mapping[int, dict[int, float]], vocab_size: int) -> tuple[Tensor, Tensor]:
    """The places of shifts among rows that are laid end to end, and their amounts."""
    places = [row * vocab_size + np.fromiter(s, np.int64, len(s)) for row, s in by_row.items()]
    amounts = [np.fromiter(s.values(), np.float32, len(s)) for s in by_row.values()]
    return torch.from_numpy(np.concatenate(places)), torch.from_numpy(np.concatenate(amounts))
