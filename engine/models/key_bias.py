"""Keeps a large bias of keys out of an FP8 pool.

In some of Qwen2.5's layers the keys are mostly their bias, and rounding the sum to FP8 would lose
the part that tells tokens apart. RoPE is linear, so the pool can hold that part alone. Attention
then adds the bias as RoPE turns it at each position, from a table that all requests share.
"""

import torch
from torch import Tensor

from engine.kernels.fp8_kv import spread
from engine.kernels.plain import rotate
from engine.models.rope import Rope, Rotary

# About twice the size of whole keys in models without a bias. Stored pages depend on it.
_LARGE_RMS = 4.0


def is_large(bias: Tensor) -> bool:
    """Takes [KV head, dim] of the whole model, so that workers of any number of ranks agree."""
    # Sums of float64 on the host, or devices might differ at the limit.
    return bool(bias.cpu().double().square().mean(1).max() > _LARGE_RMS**2)


def bias_table(bias: Tensor, rope: Rope, positions: int, dtype: torch.dtype) -> Tensor:
    """From [KV head, dim] to the `key_bias` that attention takes."""
    heads, dim = bias.shape
    rotation = Rotary(rope, dim, bias.device).at(torch.arange(positions, device=bias.device))
    table = bias.new_empty(heads, positions, dim, dtype=dtype)
    for head in range(heads):  # which bounds the temporaries
        table[head] = spread(rotate(bias[head], rotation))[:, 0]
    return table
