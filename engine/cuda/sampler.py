"""Makes the draws of `engine.sampling.sampler` on the device, without waiting for it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.batch import Scoring
from engine.cuda import triton_sampler
from engine.sampling.logits_processor import LogitsAdjustment, Upload
from engine.sampling.sampler import Draws, is_greedy
from wire.sampling import SampledToken, SamplingParams


class Sampler(Protocol):
    """The module `triton_sampler` or `plain_sampler`."""

    def draw(
        self,
        logits: Tensor,
        draws: Draws,
        adjustments: Sequence[LogitsAdjustment | None],
        upload: Upload,
    ) -> Tensor:
        """A token id for each row. It is in the vocabulary whatever the logits hold."""

    def describe(
        self, logits: Tensor, token_ids: Tensor, rows: Tensor, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each of `rows`: its token's logprob, and the ids and logprobs of its `count` best.

        Of tokens that tie, the lower id comes first.
        """


class Drawn(NamedTuple):
    """All but `token_ids` are for the rows that want logprobs. k is the most that one wants."""

    token_ids: Tensor  # [rows] int64
    logprobs: Tensor  # [wanting rows] float32
    top_ids: Tensor  # [wanting rows, k] int64
    top_logprobs: Tensor  # [wanting rows, k] float32
    ranks: Tensor  # [rows] int32 for a prompt's tokens, and otherwise empty


def sample_on_device(
    logits: Tensor,
    draws: Draws,
    upload: Upload,
    adjustments: Sequence[LogitsAdjustment | None] = (),
    sampler: Sampler = triton_sampler,
) -> Drawn:
    """Draws from each row of `logits`, given its settings and the position of the new token."""
    if not any(adjustments) and all(is_greedy(sampling) for sampling, _ in draws):
        token_ids = logits.argmax(1)
    else:
        token_ids = sampler.draw(logits, draws, adjustments, upload)
    return _describe(token_ids, logits, draws, upload, sampler)


def score_on_device(
    logits: Tensor, scoring: Scoring, upload: Upload, sampler: Sampler = triton_sampler
) -> tuple[Drawn, Draws]:
    """As if those tokens had been drawn."""
    draws = [(SamplingParams(top_logprobs=scoring.top_logprobs), 0)] * len(logits)
    token_ids = upload(torch.tensor(scoring.token_ids))
    ranks = (logits >= logits.gather(1, token_ids[:, None])).sum(1, dtype=torch.int32)
    return _describe(token_ids, logits, draws, upload, sampler)._replace(ranks=ranks), draws


def tokens_of(drawn_on_host: Drawn, draws: Draws) -> list[SampledToken]:
    token_ids, *others, ranks = (tensor.tolist() for tensor in drawn_on_host)
    described, tokens = zip(*others, strict=True), []
    for token_id, (sampling, _) in zip(token_ids, draws, strict=True):
        if (count := sampling.top_logprobs) is None:
            tokens.append(SampledToken(token_id))
        else:
            logprob, top_ids, top_logprobs = next(described)
            top = tuple(top_ids[:count]), tuple(top_logprobs[:count])
            tokens.append(SampledToken(token_id, logprob, *top, ranks[len(tokens)] if ranks else 0))
    return tokens


def _describe(
    token_ids: Tensor, logits: Tensor, draws: Draws, upload: Upload, sampler: Sampler
) -> Drawn:
    wanted = {row: s.top_logprobs for row, (s, _) in enumerate(draws) if s.top_logprobs is not None}
    nothing = token_ids[:0]
    if not wanted:
        return Drawn(token_ids, nothing, nothing, nothing, nothing)
    rows, count = upload(torch.tensor(list(wanted))), min(max(wanted.values()), logits.shape[1])
    return Drawn(token_ids, *sampler.describe(logits, token_ids, rows, count), nothing)
