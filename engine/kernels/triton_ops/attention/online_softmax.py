"""The arithmetic that both attention kernels share.

For each query it keeps the `peak` score so far, the `total` of 2 ** (score - peak), and the values
`weighted` by the same terms. Scores are in base 2, as the hardware's exponential is.

Its callers are compiled without fused multiply-adds, which the compiler might place differently in
each of them. Those that are wanted are written out.
"""

import math

import triton
import triton.language as tl

from engine.kernels.triton_ops.attention.fp8 import widen

_LOG2_E = tl.constexpr(math.log2(math.e))
# The peak before any key. It is finite, as -inf minus -inf would be NaN.
NO_PEAK = tl.constexpr(-1e30)


def score_scale(head_dim: int) -> float:
    return math.log2(math.e) / math.sqrt(head_dim)


def product_cap(softcap: float | None, head_dim: int) -> float | None:
    """A soft cap on scaled scores, as one on the products of queries and keys."""
    return softcap * math.sqrt(head_dim) if softcap else None


@triton.jit
def start_at_sink(sinks, heads, real):
    """The peak and the total. A sink is a key with a fixed score and a value of zeros."""
    peak = tl.full(heads.shape, NO_PEAK, tl.float32)
    total = tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + heads, mask=real, other=NO_PEAK)
        peak = tl.maximum(sink * _LOG2_E, NO_PEAK)
        total = real.to(tl.float32)
    return peak, total


@triton.jit
def load_block(
    first_page, page_stride, page_table, head_bias, tokens, real, dtype: tl.constexpr,
    PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Keys and values. `first_page` points at this head's and layer's keys in page 0."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    pages = tl.load(page_table + tokens // PAGE_SIZE, mask=real, other=0)
    offsets = pages.to(tl.int64) * page_stride + tokens % PAGE_SIZE * HEAD_DIM
    source = first_page + offsets[:, None] + dims
    readable = real[:, None] & (dims < HEAD_DIM)
    keys = widen(tl.load(source, mask=readable, other=0.0), dtype)
    if head_bias is not None:
        keys += tl.load(head_bias + tokens[:, None] * HEAD_DIM + dims, mask=readable, other=0.0)
    return keys, widen(tl.load(source + PAGE_SIZE * HEAD_DIM, mask=readable, other=0.0), dtype)


@triton.jit
def score_block(queries, keys, cap):
    """Unscaled. With a cap, a product p becomes cap * tanh(p / cap)."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if cap is not None:
        # The hardware's own tanh has only 11 good bits, and the cap would multiply its error.
        decay = tl.exp2(tl.abs(scores) * (-2 * _LOG2_E / cap))
        scores = tl.where(scores < 0, -cap, cap) * ((1 - decay) / (1 + decay))
    return scores


@triton.jit
def fold_block(peak, total, weighted, scores, scale, values):
    """A key that a query does not see has the score -inf."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    terms = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    total = total * decay + _sum_in_pairs(terms)
    weighted *= decay[:, None]
    weighted = tl.dot(terms.to(values.dtype), values, weighted, input_precision="ieee")
    return new_peak, total, weighted


@triton.jit
def merge(peak, total, weighted, split_peak, split_total, split_weighted):
    new_peak = tl.maximum(peak, split_peak)
    decay, split_decay = tl.exp2(peak - new_peak), tl.exp2(split_peak - new_peak)
    total = total * decay + split_total * split_decay
    return new_peak, total, weighted * decay[:, None] + split_weighted * split_decay[:, None]


@triton.jit
def normalise(total, weighted):
    """A padding row has no keys, and comes out as zeros."""
    return weighted * (1.0 / tl.where(total == 0, 1.0, total))[:, None]


@triton.jit
def _sum_in_pairs(terms):
    """A plain sum's order follows the tile's layout among threads, but a pair has only one order.

    Neighbours go first and then halves, since tensor cores leave those in one thread.
    """
    QUERIES: tl.constexpr = terms.shape[0]
    terms = tl.sum(tl.reshape(terms, [QUERIES, terms.shape[1] // 2, 2]), 2)
    for _ in tl.static_range(8):
        if terms.shape[1] > 1:
            terms = tl.sum(tl.reshape(terms, [QUERIES, 2, terms.shape[1] // 2]), 1)
    return tl.reshape(terms, [QUERIES])
