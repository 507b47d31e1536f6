"""Attention for the rows that have one token.

Too few rows would leave most of the GPU idle, so each context is cut into splits that run side by
side, and a second kernel combines them. The count of splits follows from the batch's shape. Their
length is worked out on the device, because contexts grow between the replays of a graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.batch import Batch
from engine.kernels.triton_ops.online_softmax import (
    LOG2_E,
    NO_PEAK,
    PIPELINE_STAGES,
    block_dim,
    fold_keys,
    score_scale,
)

# The fewest rows that tensor cores multiply. A larger group of query heads takes several tiles.
_BLOCK_HEADS = 16
# Several waves on the largest GPUs, so that a long row or a part-filled last wave costs little.
_WANTED_PROGRAMS = 2048
_FEWEST_SPLITS = 4  # or one long row would set the time of a large batch
_MOST_SPLITS = 32
_KEY_BLOCK_BYTES = 16 << 10


def attend(
    out: Tensor,
    queries: Tensor,
    batch: Batch,
    pool: Tensor,
    layer: int,
    window_tokens: int | None,
    sinks: Tensor | None,
) -> None:
    _, kv_heads, _, _, page_size, head_dim = pool.shape
    rows, heads = batch.context_tokens.shape[0], queries.shape[1] // head_dim
    group, dim = heads // kv_heads, block_dim(head_dim)
    head_tiles = kv_heads * triton.cdiv(group, _BLOCK_HEADS)
    splits = min(
        max(triton.cdiv(_WANTED_PROGRAMS, rows * head_tiles), _FEWEST_SPLITS), _MOST_SPLITS
    )
    peaks = queries.new_empty(rows, heads, splits, dtype=torch.float32)
    totals = torch.empty_like(peaks)
    weighted = peaks.new_empty(rows, heads, splits, head_dim)
    _split_kernel[(head_tiles, splits, rows)](
        peaks,
        totals,
        weighted,
        queries,
        score_scale(head_dim),
        window_tokens,
        pool,
        pool.stride(0),
        pool.stride(1),
        layer,
        batch.row_starts,
        batch.context_tokens,
        batch.page_tables,
        batch.page_tables.stride(0),
        KV_HEADS=kv_heads,
        GROUP=group,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        BLOCK_HEADS=_BLOCK_HEADS,
        BLOCK_KEYS=min(_KEY_BLOCK_BYTES // (dim * pool.itemsize), 64),
        BLOCK_DIM=dim,
        num_warps=4,
        num_stages=PIPELINE_STAGES,
        enable_fp_fusion=True,
    )
    _combine_kernel[(heads, rows)](
        out,
        peaks,
        totals,
        weighted,
        sinks,
        batch.row_starts,
        splits,
        HEADS=heads,
        HEAD_DIM=head_dim,
        BLOCK_SPLITS=_MOST_SPLITS,
        BLOCK_DIM=dim,
        enable_fp_fusion=True,
    )


@triton.jit(
    do_not_specialize=[
        "window_tokens",
        "layer",
        "row_starts",
        "context_tokens",
        "page_tables",
        "table_stride",
    ]
)
def _split_kernel(
    split_peaks,
    split_totals,
    split_weighted,
    queries,
    scale,
    window_tokens,
    pool,
    page_stride,
    head_stride,
    layer,
    row_starts,
    context_tokens,
    page_tables,
    table_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    row = tl.program_id(2).to(tl.int64)
    token = tl.load(row_starts + row)
    context = tl.load(context_tokens + row)
    if tl.load(row_starts + row + 1) - token != 1:
        return

    kv_head = tl.program_id(0) % KV_HEADS
    members = tl.program_id(0) // KV_HEADS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    in_group = members < GROUP
    heads = kv_head * GROUP + members
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = in_group[:, None] & (dims < HEAD_DIM)
    head_starts = (token.to(tl.int64) * (KV_HEADS * GROUP) + heads) * HEAD_DIM
    tile_queries = tl.load(queries + head_starts[:, None] + dims, mask=inside, other=0.0)

    split = tl.program_id(1)
    splits = tl.num_programs(1)
    first_seen = 0
    if window_tokens is not None:
        first_seen = tl.maximum(context - window_tokens, 0)
    split_tokens = tl.cdiv(context - first_seen, splits * BLOCK_KEYS) * BLOCK_KEYS
    start = first_seen + split * split_tokens
    end = tl.minimum(start + split_tokens, context)

    peak = tl.full([BLOCK_HEADS], NO_PEAK, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    weighted = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    positions = tl.zeros([BLOCK_HEADS], tl.int32) + (context - 1)
    first_page = pool + kv_head.to(tl.int64) * head_stride
    first_page += layer.to(tl.int64) * (2 * PAGE_SIZE * HEAD_DIM)
    peak, total, weighted = fold_keys(
        peak, total, weighted, tile_queries, positions, scale, None,
        first_page, page_stride, page_tables + row * table_stride, start, end,
        True, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, BLOCK_DIM,
    )  # fmt: skip

    # A split past the end of the context stores its initial state, which weighs nothing.
    parts = (row * (KV_HEADS * GROUP) + heads) * splits + split
    tl.store(split_peaks + parts, peak, mask=in_group)
    tl.store(split_totals + parts, total, mask=in_group)
    tl.store(split_weighted + parts[:, None] * HEAD_DIM + dims, weighted, mask=inside)


@triton.jit(do_not_specialize=["row_starts", "splits"])
def _combine_kernel(
    out,
    split_peaks,
    split_totals,
    split_weighted,
    sinks,
    row_starts,
    splits,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    head = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    token = tl.load(row_starts + row)
    if tl.load(row_starts + row + 1) - token != 1:
        return

    used = tl.arange(0, BLOCK_SPLITS) < splits
    parts = (row * HEADS + head) * splits + tl.arange(0, BLOCK_SPLITS)
    dims = tl.arange(0, BLOCK_DIM)
    peaks = tl.load(split_peaks + parts, mask=used, other=NO_PEAK)
    totals = tl.load(split_totals + parts, mask=used, other=0.0)
    weighted = tl.load(
        split_weighted + parts[:, None] * HEAD_DIM + dims[None, :],
        mask=used[:, None] & (dims[None, :] < HEAD_DIM),
        other=0.0,
    )

    peak = tl.max(peaks, 0)
    total = 0.0
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    decays = tl.exp2(peaks - peak)
    total += tl.sum(totals * decays, 0)
    # A padding row has no keys, and comes out as zeros.
    attended = tl.sum(weighted * decays[:, None], 0) / tl.where(total == 0, 1.0, total)
    target = out + (token.to(tl.int64) * HEADS + head) * HEAD_DIM + dims
    tl.store(target, attended.to(out.dtype.element_ty), mask=dims < HEAD_DIM)
