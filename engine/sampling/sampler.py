"""Draws tokens by Gumbel-max.

A token's noise depends on the seed, the position and the token's id alone. So any worker, in any
batch, makes the same draw from the same logits. Other rounding, as on another kind of processor,
moves it only where two candidates all but tie.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from engine.batch import Scoring
from engine.sampling.logits_processor import LogitsAdjustment, adjusted_logits
from wire.sampling import SampledToken, SamplingParams

Draws = Sequence[
    tuple[SamplingParams, int]
]  # each row's settings, and the position of its new token
_Floats = npt.NDArray[np.float32]
_Ids = npt.NDArray[np.int64]

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Noise spans less than this, so a token this far below the best one cannot be drawn.
NOISE_SPAN = 41.0
# Below this, dividing would overflow, and the draw is greedy in all but name.
_LOWEST_TEMPERATURE = 1e-6
# Noise is above -3.61, and below 5.55 unless its first 8 bits are set. So a token that is this far
# below the best one can be drawn only with those bits.
_LONG_SHOT_GAP = 9.25
_LONG_SHOT_BITS = np.uint64(0xFF << 56)


def sample(
    logits: torch.Tensor, draws: Draws, adjustments: Sequence[LogitsAdjustment | None] = ()
) -> list[SampledToken]:
    """Draws from each row of `logits`, given its settings and the position of the new token."""
    scores = adjusted_logits(logits, adjustments, lambda on_host: on_host).numpy()
    return [
        _describe(row, _draw(own_scores, sampling, position), sampling.top_logprobs)
        for row, own_scores, (sampling, position) in zip(logits.numpy(), scores, draws, strict=True)
    ]


def score(logits: torch.Tensor, scoring: Scoring) -> list[SampledToken]:
    return [
        dataclasses.replace(
            _describe(row, token_id, scoring.top_logprobs),
            rank=int(np.count_nonzero(row >= row[token_id])),
        )
        for row, token_id in zip(logits.numpy(), scoring.token_ids, strict=True)
    ]


def is_greedy(sampling: SamplingParams) -> bool:
    return sampling.temperature < _LOWEST_TEMPERATURE


def noise_stream(seed: int, position: int) -> npt.NDArray[np.uint64]:
    """The one number from which the noise of all a draw's tokens follows."""
    return _mix(_mix(np.array([seed], np.uint64)) + np.array([position + 1], np.uint64) * GOLDEN)


def gumbel_noise(seed: int, position: int, token_ids: _Ids) -> npt.NDArray[np.float64]:
    bits = _mix(noise_stream(seed, position) + (token_ids + 1).astype(np.uint64) * GOLDEN)
    uniform = ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52  # never 0 or 1
    noise: npt.NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


def _mix(x: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64's output function. It overwrites `x`."""
    x = _mix_first_bits(x)
    return x ^ (x >> np.uint64(31))


def _mix_first_bits(x: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """Its first 31 bits are those of `_mix`."""
    x ^= (shifted := x >> np.uint64(30))
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= np.right_shift(x, np.uint64(27), out=shifted)
    x *= np.uint64(0x94D049BB133111EB)
    return x


@functools.cache
def _token_offsets(vocab_size: int) -> npt.NDArray[np.uint64]:
    return np.arange(1, vocab_size + 1, dtype=np.uint64) * GOLDEN


def _draw(logits: _Floats, sampling: SamplingParams, position: int) -> int:
    if is_greedy(sampling):
        return int(logits.argmax())
    scores = (logits - logits.max()) / np.float32(sampling.temperature)
    lowest = lowest_kept(scores, sampling)
    # Not `>=`: should the model yield NaN, there must still be a candidate.
    candidates = np.flatnonzero(~(scores < max(lowest, -_LONG_SHOT_GAP)))
    if lowest < -_LONG_SHOT_GAP:  # which spares most of the vocabulary its two logarithms
        bits = _mix_first_bits(noise_stream(sampling.seed, position) + _token_offsets(len(scores)))
        lucky = np.flatnonzero(bits >= _LONG_SHOT_BITS)
        candidates = np.sort(np.concatenate([candidates, lucky[scores[lucky] >= lowest]]))
    noise = gumbel_noise(sampling.seed, position, candidates)
    return int(candidates[(scores[candidates] + noise).argmax()])


def lowest_kept(scores: _Floats, sampling: SamplingParams) -> float:
    """The score at which top-k, then top-p, then min-p cut off. The best score is 0."""
    lowest = -NOISE_SPAN
    if 0 < sampling.top_k < len(scores):
        lowest = max(lowest, float(np.partition(scores, -sampling.top_k)[-sampling.top_k]))
        scores = scores[~(scores < lowest)]
    if sampling.top_p < 1:
        lowest = max(lowest, _nucleus_end(scores, sampling.top_p))
    if sampling.min_p > 0:
        lowest = max(lowest, math.log(sampling.min_p))
    return lowest


def _nucleus_end(scores: _Floats, top_p: float) -> float:
    total = float(np.exp(np.maximum(scores, np.float32(-NOISE_SPAN))).sum(dtype=np.float64))
    # All the tokens below this weigh less than top-p leaves out, so they need no sorting.
    least = math.log((1 - top_p) * total / len(scores))
    ranked = np.sort(scores[~(scores < least)])[::-1]
    mass = np.exp(ranked).cumsum(dtype=np.float64)
    return float(ranked[np.searchsorted(mass[:-1], top_p * total)])


def _describe(logits: _Floats, token_id: int, top_logprobs: int | None) -> SampledToken:
    if top_logprobs is None:
        return SampledToken(token_id)
    logprobs = torch.from_numpy(logits).log_softmax(0)
    top = logprobs.topk(min(top_logprobs, len(logits)))
    return SampledToken(
        token_id, float(logprobs[token_id]), tuple(top.indices.tolist()), tuple(top.values.tolist())
    )
