"""Attention for the rows that have more than one token.

A row's queries for one KV head are listed token by token, a group of heads each, and cut into
tiles. So the whole group shares each block of keys, whatever its size.
"""

from typing import NamedTuple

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


class _Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int


def _tiling(dtype: torch.dtype, head_dim: int) -> _Tiling:
    """Sized for the registers, and for the 99 KB of shared memory that sm_86 and sm_89 have."""
    if dtype == torch.float32:
        return _Tiling(32, 16, 8)
    return _Tiling(128, 64, 8) if head_dim <= 128 else _Tiling(64, 16, 4)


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
    tokens, rows = queries.shape[0], batch.context_tokens.shape[0]
    group = queries.shape[1] // (kv_heads * head_dim)
    tiling = _tiling(queries.dtype, head_dim)
    tiles = tokens * group // tiling.queries + rows
    _prefill_kernel[(tiles * kv_heads,)](
        out,
        queries,
        sinks,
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
        rows,
        KV_HEADS=kv_heads,
        GROUP=group,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        BLOCK_QUERIES=tiling.queries,
        BLOCK_KEYS=tiling.keys,
        BLOCK_DIM=block_dim(head_dim),
        num_warps=tiling.warps,
        num_stages=PIPELINE_STAGES,
        enable_fp_fusion=True,
    )


@triton.jit
def _first_tile(row_starts, row, GROUP: tl.constexpr, BLOCK_QUERIES: tl.constexpr):
    """Numbers tiles across the batch without a running sum, at the cost of a spare one a row."""
    return tl.load(row_starts + row) * GROUP // BLOCK_QUERIES + row


@triton.jit
def _row_of(tile, row_starts, rows, GROUP: tl.constexpr, BLOCK_QUERIES: tl.constexpr):
    low = tl.full([], 0, tl.int32)
    high = rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = _first_tile(row_starts, middle, GROUP, BLOCK_QUERIES) <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit(
    do_not_specialize=[
        "window_tokens",
        "layer",
        "row_starts",
        "context_tokens",
        "page_tables",
        "table_stride",
        "rows",
    ]
)
def _prefill_kernel(
    out,
    queries,
    sinks,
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
    rows,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    # Backwards: a row's last tiles see the most keys, and started last they would finish alone.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = program // KV_HEADS
    kv_head = program % KV_HEADS
    row = _row_of(tile, row_starts, rows, GROUP, BLOCK_QUERIES)
    row_start = tl.load(row_starts + row)
    row_tokens = tl.load(row_starts + row + 1) - row_start
    first_query = (tile - _first_tile(row_starts, row, GROUP, BLOCK_QUERIES)) * BLOCK_QUERIES
    if (row_tokens == 1) | (first_query >= row_tokens * GROUP):
        return

    listed = first_query + tl.arange(0, BLOCK_QUERIES)
    tokens = listed // GROUP
    heads = kv_head * GROUP + listed % GROUP
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    head_starts = ((row_start + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads) * HEAD_DIM
    inside = (tokens < row_tokens)[:, None] & (dims < HEAD_DIM)
    tile_queries = tl.load(queries + head_starts[:, None] + dims, mask=inside, other=0.0)

    cached_tokens = tl.load(context_tokens + row) - row_tokens
    first_position = cached_tokens + first_query // GROUP
    end = cached_tokens + tl.minimum((first_query + BLOCK_QUERIES - 1) // GROUP + 1, row_tokens)
    positions = tl.minimum(cached_tokens + tokens, end - 1)

    if sinks is not None:
        peak = tl.maximum(tl.load(sinks + heads) * LOG2_E, NO_PEAK)
        total = tl.full([BLOCK_QUERIES], 1.0, tl.float32)
    else:
        peak = tl.full([BLOCK_QUERIES], NO_PEAK, tl.float32)
        total = tl.zeros([BLOCK_QUERIES], tl.float32)
    weighted = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)

    first_page = pool + kv_head.to(tl.int64) * head_stride
    first_page += layer.to(tl.int64) * (2 * PAGE_SIZE * HEAD_DIM)
    page_table = page_tables + row.to(tl.int64) * table_stride

    # Every query sees the keys from `open_start` to `open_end`, so those need no mask.
    open_start = 0
    if window_tokens is not None:
        start = tl.maximum(first_position + 1 - window_tokens, 0)
        edge_blocks = tl.cdiv(tl.maximum(end - window_tokens, 0) - start, BLOCK_KEYS)
        open_start = tl.minimum(start + edge_blocks * BLOCK_KEYS, end)
        peak, total, weighted = fold_keys(
            peak, total, weighted, tile_queries, positions, scale, window_tokens,
            first_page, page_stride, page_table, start, open_start,
            True, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, BLOCK_DIM,
        )  # fmt: skip
    open_blocks = tl.maximum(first_position + 1 - open_start, 0) // BLOCK_KEYS
    open_end = open_start + open_blocks * BLOCK_KEYS
    peak, total, weighted = fold_keys(
        peak, total, weighted, tile_queries, positions, scale, window_tokens,
        first_page, page_stride, page_table, open_start, open_end,
        False, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, BLOCK_DIM,
    )  # fmt: skip
    peak, total, weighted = fold_keys(
        peak, total, weighted, tile_queries, positions, scale, window_tokens,
        first_page, page_stride, page_table, open_end, end,
        True, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, BLOCK_DIM,
    )  # fmt: skip

    attended = (weighted / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + head_starts[:, None] + dims, attended, mask=inside)
