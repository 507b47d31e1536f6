"""What an FP8 pool holds. Every back end follows this, and stored pages depend on it.

Elements are e4m3 with a scale of 1. A scale would not make them finer, since each has its own
exponent. What costs accuracy is that a few elements of a head are far larger than the rest, in
queries and keys alike, so that their rounding decides a score. `spread` evens them out.

Heads with a norm are left as they are. Its weights can make an element large in the keys and small
in the queries, where its rounding does no harm until it is spread.
"""

import math

import torch
from torch import Tensor

DTYPE = torch.float8_e4m3fn
LARGEST = 448.0


def saturate(x: Tensor) -> Tensor:
    """torch would round what is too large to NaN."""
    return torch.where(x.abs() < LARGEST, x, torch.full_like(x, LARGEST).copysign(x))


def spread_stages(head_dim: int) -> int:
    return head_dim.bit_length() - 1


def spread_scale(head_dim: int) -> float:
    return math.sqrt(0.5 ** spread_stages(head_dim))


def spread(heads: Tensor) -> Tensor:
    """An orthogonal map of the last dimension, so it changes no product of a query and a key.

    For a power of two it is the Hadamard transform. In this form it takes any even size.
    """
    head_dim = heads.shape[-1]
    for _ in range(spread_stages(head_dim)):
        low, high = heads.chunk(2, dim=-1)
        heads = torch.stack([low + high, low - high], dim=-1).flatten(-2)
    return heads * spread_scale(head_dim)
