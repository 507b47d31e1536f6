"""Attention for a batch in which every row has one token.

Too few rows would leave most of the GPU idle, so a row's splits run side by side, and a second
kernel merges them. They are counted on the device, because contexts grow between a graph's replays.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.batch import Batch
from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.attention.fp8 import readable
from engine.kernels.triton_ops.attention.online_softmax import (
    NO_PEAK,
    fold_block,
    load_block,
    product_cap,
    score_block,
    score_scale,
    start_at_sink,
)
from engine.kernels.triton_ops.attention.splits import (
    MERGED_HEADS,
    merge_parts,
    most_splits,
    parts_in,
    split_of,
    split_start,
    store_part,
    window_start,
)
from engine.kernels.triton_ops.attention.tiling import block_dim, decode_tiling

# Several waves, so that a long row or a part-filled last wave costs little.
_PROGRAMS_PER_MULTIPROCESSOR = 16
_FEWEST_ROW_PROGRAMS = 4  # or one long row would set the time of a large batch
_VARYING = ["window_tokens", "context_tokens", "first_row", "row_parts"]


def attend(
    out: Tensor,
    queries: Tensor,
    batch: Batch,
    pool: Tensor,
    layer: int,
    window_tokens: int | None,
    sinks: Tensor | None,
    workspace: Tensor,
    gpu: Architecture,
    softcap: float | None = None,
    chunked: bool = False,
    key_bias: Tensor | None = None,
) -> None:
    _, kv_heads, _, _, page_size, head_dim = pool.shape
    all_rows, heads = len(queries), queries.shape[1] // head_dim
    group, tiling = heads // kv_heads, decode_tiling(gpu, queries.dtype, head_dim)
    head_tiles = kv_heads * triton.cdiv(group, tiling.queries)
    row_parts = most_splits(batch.page_tables.shape[1] * page_size, window_tokens)
    biased = (None, None) if key_bias is None else (key_bias, key_bias.stride(0))
    room_parts, *parts = parts_in(workspace, heads, head_dim)
    most_rows = room_parts // row_parts
    for first_row in range(0, all_rows, most_rows):
        rows = min(most_rows, all_rows - first_row)
        wanted = triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, rows * head_tiles)
        row_programs = min(max(wanted, _FEWEST_ROW_PROGRAMS), row_parts)
        shared = (*parts, window_tokens, batch.context_tokens, first_row, row_parts)
        sizes = {"HEAD_DIM": head_dim, "BLOCK_DIM": block_dim(head_dim), "enable_fp_fusion": False}
        _decode_kernel[(head_tiles, row_programs, rows)](
            *shared, queries, score_scale(head_dim), product_cap(softcap, head_dim),
            readable(pool, gpu), pool.stride(0), pool.stride(1), layer, *biased,
            batch.page_tables, batch.page_tables.stride(0), **sizes, CHUNKED=chunked,
            KV_HEADS=kv_heads, GROUP=group, PAGE_SIZE=page_size, BLOCK_HEADS=tiling.queries,
            BLOCK_KEYS=tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        _decode_merge_kernel[(triton.cdiv(heads, MERGED_HEADS), rows)](
            *shared, out, sinks, **sizes, CHUNKED=chunked, HEADS=heads, BLOCK_HEADS=MERGED_HEADS
        )


@triton.jit
def _seen_splits(context, window_tokens, CHUNKED: tl.constexpr):
    """A row's first split, and how many it has. Padding has none."""
    first_split = split_of(window_start(context - 1, window_tokens, CHUNKED), window_tokens)
    splits = split_of(tl.maximum(context - 1, 0), window_tokens) + 1 - first_split
    return first_split, tl.where(context > 0, splits, 0)


@triton.jit(do_not_specialize=[*_VARYING, "layer", "page_tables", "table_stride"])
def _decode_kernel(
    part_values, part_scales, window_tokens, context_tokens, first_row, row_parts,
    queries, scale, cap, pool, page_stride, head_stride, layer, key_bias, bias_stride,
    page_tables, table_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    CHUNKED: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    row = (first_row + tl.program_id(2)).to(tl.int64)
    context = tl.load(context_tokens + row)
    first_split, splits = _seen_splits(context, window_tokens, CHUNKED)
    if tl.program_id(1) >= splits:
        return

    kv_head = tl.program_id(0) % KV_HEADS
    members = tl.program_id(0) // KV_HEADS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    heads, real = kv_head * GROUP + members, members < GROUP
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    queries_at = queries + (row * HEADS + heads)[:, None] * HEAD_DIM + dims
    tile_queries = tl.load(queries_at, mask=real[:, None] & (dims < HEAD_DIM), other=0.0)
    first_page = pool + kv_head.to(tl.int64) * head_stride
    first_page += layer.to(tl.int64) * (2 * PAGE_SIZE * HEAD_DIM)
    head_bias = None
    if key_bias is not None:
        head_bias = key_bias + kv_head.to(tl.int64) * bias_stride
    page_table = page_tables + row * table_stride
    first_seen = window_start(context - 1, window_tokens, CHUNKED)

    for part in range(tl.program_id(1), splits, tl.num_programs(1)):
        start = tl.maximum(split_start(first_split + part, window_tokens), first_seen)
        end = tl.minimum(split_start(first_split + part + 1, window_tokens), context)
        peak = tl.full([BLOCK_HEADS], NO_PEAK, tl.float32)
        total = tl.zeros([BLOCK_HEADS], tl.float32)
        weighted = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
        for block_start in range(start // BLOCK_KEYS * BLOCK_KEYS, end, BLOCK_KEYS):
            tokens = block_start + tl.arange(0, BLOCK_KEYS)
            seen = (tokens >= start) & (tokens < end)
            keys, values = load_block(
                first_page, page_stride, page_table, head_bias, tokens, seen, tile_queries.dtype,
                PAGE_SIZE, HEAD_DIM, BLOCK_DIM,
            )  # fmt: skip
            scores = tl.where(seen[None, :], score_block(tile_queries, keys, cap), float("-inf"))
            peak, total, weighted = fold_block(peak, total, weighted, scores, scale, values)
        places = (tl.program_id(2) * row_parts + part) * HEADS + heads
        store_part(part_values, part_scales, places, real, peak, total, weighted, HEAD_DIM)


@triton.jit(do_not_specialize=_VARYING)
def _decode_merge_kernel(
    part_values, part_scales, window_tokens, context_tokens, first_row, row_parts, out, sinks,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    CHUNKED: tl.constexpr,
):  # fmt: skip
    row = (first_row + tl.program_id(1)).to(tl.int64)
    _, splits = _seen_splits(tl.load(context_tokens + row), window_tokens, CHUNKED)
    heads = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    peak, total = start_at_sink(sinks, heads, heads < HEADS)
    merge_parts(
        out + row * (HEADS * HEAD_DIM), part_values, part_scales, tl.program_id(1) * row_parts,
        splits, heads, peak, total, HEADS, HEAD_DIM, BLOCK_DIM,
    )  # fmt: skip
