"""The loop that both attention kernels run over a row's pages.

For each query it keeps the `peak` score so far, the `total` of 2 ** (score - peak), and the values
`weighted` by the same terms. Scores are in base 2, as the hardware's exponential is.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# The peak before any key. It is finite, as -inf minus -inf would be NaN.
NO_PEAK = tl.constexpr(-1e30)
# Triton shares the stages between the page table's load and the loads that depend on it. With
# fewer than five, a block of keys is waited for as soon as it is asked for.
PIPELINE_STAGES = 5


def block_dim(head_dim: int) -> int:
    """A tile's sides are powers of two, and a dot sums over at least 16 elements."""
    return max(16, 1 << (head_dim - 1).bit_length())


def score_scale(head_dim: int) -> float:
    return math.log2(math.e) / math.sqrt(head_dim)


@triton.jit
def fold_keys(
    peak,
    total,
    weighted,
    queries,
    positions,
    scale,
    window_tokens,
    first_page,
    page_stride,
    page_table,
    start_token,
    end_token,
    MASKED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Adds the keys from `start_token` to `end_token`, and reads nothing outside them.

    `first_page` points at this head's and layer's keys in page 0. Unless MASKED, the range is a
    whole number of blocks and every query sees all of it.
    """
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    for block_start in range(start_token, end_token, BLOCK_KEYS):
        tokens = block_start + tl.arange(0, BLOCK_KEYS)
        if MASKED:
            in_range = tokens < end_token
            pages = tl.load(page_table + tokens // PAGE_SIZE, mask=in_range, other=0)
            readable = in_range[:, None] & (dims < HEAD_DIM)
        else:
            pages = tl.load(page_table + tokens // PAGE_SIZE)
            readable = dims < HEAD_DIM
        offsets = pages.to(tl.int64) * page_stride + tokens % PAGE_SIZE * HEAD_DIM
        source = first_page + offsets[:, None] + dims
        keys = tl.load(source, mask=readable, other=0.0)
        values = tl.load(source + PAGE_SIZE * HEAD_DIM, mask=readable, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if MASKED:
            behind = positions[:, None] - tokens[None, :]
            visible = in_range[None, :] & (behind >= 0)
            if window_tokens is not None:
                visible = visible & (behind < window_tokens)
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        terms = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(terms, 1)
        weighted = weighted * decay[:, None]
        weighted = tl.dot(terms.to(values.dtype), values, weighted, input_precision="ieee")
        peak = new_peak
    return peak, total, weighted
