"""Gumbel-max with the noise of `engine.sampler.gumbel_noise`, which is never written to memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.sampler import GOLDEN

_GOLDEN = tl.constexpr(int(GOLDEN))
_BLOCK_TOKENS = 1024


def gumbel_argmax(scores: Tensor, lowest: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Each row's best token by score plus noise, among those whose score is not below `lowest`.

    `scores` is [rows, vocabulary] float32. `seeds` holds unsigned bits as int64.
    """
    rows, vocab = scores.shape
    blocks = triton.cdiv(vocab, _BLOCK_TOKENS)
    best_scores = scores.new_empty(rows, blocks, dtype=torch.float64)
    best_ids = scores.new_empty(rows, blocks, dtype=torch.int64)
    _gumbel_kernel[(blocks, rows)](
        best_scores,
        best_ids,
        scores.contiguous(),
        lowest,
        seeds,
        positions,
        vocab,
        BLOCK_TOKENS=_BLOCK_TOKENS,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return best_ids.gather(1, best_scores.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit(do_not_specialize=["lowest", "seeds", "positions"])
def _gumbel_kernel(
    best_scores, best_ids, scores, lowest, seeds, positions, vocab, BLOCK_TOKENS: tl.constexpr
):
    block = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    token_ids = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    inside = token_ids < vocab
    score = tl.load(scores + row * vocab + token_ids, mask=inside, other=float("-inf"))

    seed = tl.load(seeds + row).to(tl.uint64, bitcast=True)
    stream = _mix(_mix(seed) + (tl.load(positions + row) + 1).to(tl.uint64) * _GOLDEN)
    bits = _mix(stream + (token_ids + 1).to(tl.uint64) * _GOLDEN)
    uniform = ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52
    noisy = score.to(tl.float64) - tl.log(-tl.log(uniform))

    noisy = tl.where(score < tl.load(lowest + row), float("-inf"), noisy)
    # The first NaN wins, as it does on a CPU. Left as it is, it would compare as nothing does.
    noisy = tl.where(score != score, float("inf"), noisy)
    best = tl.max(noisy, 0)
    target = row * tl.num_programs(0) + block
    tl.store(best_scores + target, best)
    tl.store(best_ids + target, tl.min(tl.where(noisy == best, token_ids, vocab - 1), 0))
