"""Where keys are cut into splits, and how a split's sums get from one kernel to the next.

Splits grow with the position, eight to each doubling, which bounds their number: 16 reach 4k
tokens, 56 reach 128k, and 80 a million. In a layer with a window they all have the least size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.triton_ops.attention.online_softmax import NO_PEAK, merge, normalise

_LEAST_TOKENS = tl.constexpr(256)
_PER_DOUBLING_LOG2 = tl.constexpr(3)
_PER_DOUBLING = tl.constexpr(2**_PER_DOUBLING_LOG2.value)
_WORKSPACE_BYTES = 256 << 20
# Their loads are under way together.
_MERGED_AT_ONCE = tl.constexpr(8)
MERGED_HEADS = 4


def most_splits(context_tokens: int, window_tokens: int | None) -> int:
    """That one query can see."""
    least, per_doubling = _LEAST_TOKENS.value, _PER_DOUBLING.value
    if window_tokens is not None:
        return int(triton.cdiv(min(window_tokens, context_tokens), least) + 1)
    units = (context_tokens - 1) // least
    doublings = (units // (2 * per_doubling)).bit_length()
    return int(per_doubling * doublings + (units >> doublings) + 1)


def new_workspace(device: torch.device) -> Tensor:
    """Holds parts. A part is one token's sums over some of its keys, for every head."""
    return torch.empty(_WORKSPACE_BYTES // 4, dtype=torch.float32, device=device)


def parts_in(workspace: Tensor, heads: int, head_dim: int) -> tuple[int, Tensor, Tensor]:
    """How many parts fit, their [weighted values], and their [peak, total], each by head."""
    parts = len(workspace) // (heads * (head_dim + 2)) // 4 * 4  # which keeps both aligned
    return parts, workspace, workspace[parts * heads * head_dim :]


@triton.jit
def split_of(key, window_tokens):
    split = key // _LEAST_TOKENS
    if window_tokens is None:
        # A float's exponent is the logarithm, rounded down.
        exponent = (split.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        doublings = tl.maximum(exponent - _PER_DOUBLING_LOG2, 0)
        split = _PER_DOUBLING * doublings + (split >> doublings)
    return split


@triton.jit
def split_start(split, window_tokens):
    units = split
    if window_tokens is None:
        doublings = tl.maximum(split // _PER_DOUBLING - 1, 0)
        units = (split - _PER_DOUBLING * doublings) << doublings
    return units * _LEAST_TOKENS


@triton.jit
def window_start(position, window_tokens, CHUNKED: tl.constexpr):
    """The first key that the query at `position` sees."""
    start = position * 0
    if window_tokens is not None:
        if CHUNKED:
            start = tl.maximum(position, 0) // window_tokens * window_tokens
        else:
            start = tl.maximum(position + 1 - window_tokens, 0)
    return start


@triton.jit
def store_part(
    part_values, part_scales, places, real, peak, total, weighted, HEAD_DIM: tl.constexpr
):
    """A query's place is its part times the number of heads, plus its head."""
    dims = tl.arange(0, weighted.shape[1])[None, :]
    tl.store(part_scales + 2 * places, peak, mask=real)
    tl.store(part_scales + 2 * places + 1, total, mask=real)
    inside = real[:, None] & (dims < HEAD_DIM)
    tl.store(part_values + places[:, None] * HEAD_DIM + dims, weighted, mask=inside)


@triton.jit
def merge_parts(
    token_out, part_values, part_scales, first_part, parts, heads, peak, total,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Goes on from `peak` and `total` through a token's parts, and writes its output."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    weighted = tl.zeros([heads.shape[0], BLOCK_DIM], tl.float32)
    first = tl.full([], 0, tl.int32)
    while first < parts:
        for step in tl.static_range(_MERGED_AT_ONCE):
            places = (first_part + first + step) * HEADS + heads
            real = tl.where(first + step < parts, heads, HEADS) < HEADS
            values_at = part_values + places[:, None] * HEAD_DIM + dims
            peak, total, weighted = merge(
                peak,
                total,
                weighted,
                tl.load(part_scales + 2 * places, mask=real, other=NO_PEAK),
                tl.load(part_scales + 2 * places + 1, mask=real, other=0.0),
                tl.load(values_at, mask=real[:, None] & (dims < HEAD_DIM), other=0.0),
            )
        first += _MERGED_AT_ONCE
    tl.store(
        token_out + heads[:, None] * HEAD_DIM + dims,
        normalise(total, weighted).to(token_out.dtype.element_ty),
        mask=(heads < HEADS)[:, None] & (dims < HEAD_DIM),
    )
