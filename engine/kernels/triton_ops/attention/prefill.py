"""Attention for a batch in which some row has more than one token.

As many programs as the GPU runs at once take the plan's items from a counter, so none idles while
there is work. The launches depend on no row's length.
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
    merge,
    normalise,
    product_cap,
    score_block,
    score_scale,
    start_at_sink,
)
from engine.kernels.triton_ops.attention.prefill_plan import PrefillPlan, plan
from engine.kernels.triton_ops.attention.splits import (
    MERGED_HEADS,
    merge_parts,
    parts_in,
    split_of,
    split_start,
    store_part,
    window_start,
)
from engine.kernels.triton_ops.attention.tiling import block_dim, prefill_tiling
from engine.kernels.triton_ops.search import row_of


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
    rows, heads = len(batch.context_tokens), queries.shape[1] // head_dim
    group, tiling = heads // kv_heads, prefill_tiling(gpu, queries.dtype, head_dim)
    programs = gpu.multiprocessors  # each takes all the registers of one
    biased = (None, None) if key_bias is None else (key_bias, key_bias.stride(0))
    room_parts, *parts = parts_in(workspace, heads, head_dim)
    planned = plan(
        batch, window_tokens, kv_heads, group, tiling.queries, programs, room_parts, chunked
    )
    shared = (out, *parts, planned.parts, planned.first_parts, batch.row_starts, rows)
    sizes = {"HEAD_DIM": head_dim, "BLOCK_DIM": block_dim(head_dim), "enable_fp_fusion": False}
    _prefill_kernel[(programs,)](
        *shared, planned.item_ends, planned.taken_items, queries, sinks, score_scale(head_dim),
        product_cap(softcap, head_dim), window_tokens,
        readable(pool, gpu), pool.stride(0), pool.stride(1), layer, *biased,
        batch.context_tokens, batch.page_tables, batch.page_tables.stride(0), **sizes,
        KV_HEADS=kv_heads, GROUP=group, PAGE_SIZE=page_size, BLOCK_QUERIES=tiling.queries,
        BLOCK_KEYS=tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages, CHUNKED=chunked,
    )  # fmt: skip
    merge_rows(out, parts, planned, batch, heads, head_dim, gpu)


def merge_rows(
    out: Tensor,
    parts: list[Tensor],
    planned: PrefillPlan,
    batch: Batch,
    heads: int,
    head_dim: int,
    gpu: Architecture,
) -> None:
    """Writes the output of the rows that have several parts."""
    rows, head_tiles = len(batch.context_tokens), triton.cdiv(heads, MERGED_HEADS)
    merging = min(len(out), triton.cdiv(16 * gpu.multiprocessors, head_tiles))
    _prefill_merge_kernel[(head_tiles, merging)](
        out, *parts, planned.parts, planned.first_parts, batch.row_starts, rows,
        HEADS=heads, HEAD_DIM=head_dim, BLOCK_HEADS=MERGED_HEADS, BLOCK_DIM=block_dim(head_dim),
        enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit
def _fold_keys(
    peak, total, queries, positions, first_position, last_position, scale, cap, window_tokens,
    first_page, page_stride, page_table, head_bias, start, end,
    PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    CHUNKED: tl.constexpr,
):  # fmt: skip
    """Merges in each split from `start` to `end`, and reads no key outside them.

    It is one loop over blocks, since each new loop would wait for its first keys.
    """
    weighted = tl.zeros(queries.shape, tl.float32)
    split = split_of(start, window_tokens)
    split_peak = tl.full(peak.shape, NO_PEAK, tl.float32)
    split_total = tl.zeros(peak.shape, tl.float32)
    split_weighted = tl.zeros(queries.shape, tl.float32)
    all_see_from = window_start(last_position, window_tokens, CHUNKED)
    for block_start in range(start // BLOCK_KEYS * BLOCK_KEYS, end, BLOCK_KEYS):
        if block_start == split_start(split + 1, window_tokens):
            peak, total, weighted = merge(
                peak, total, weighted, split_peak, split_total, split_weighted
            )
            split += 1
            split_peak = tl.full(peak.shape, NO_PEAK, tl.float32)
            split_total = tl.zeros(peak.shape, tl.float32)
            split_weighted = tl.zeros(queries.shape, tl.float32)
        tokens = block_start + tl.arange(0, BLOCK_KEYS)
        keys, values = load_block(
            first_page, page_stride, page_table, head_bias, tokens,
            (tokens >= start) & (tokens < end), queries.dtype,
            PAGE_SIZE, HEAD_DIM, queries.shape[1],
        )  # fmt: skip
        scores = score_block(queries, keys, cap)
        if (block_start < all_see_from) | (block_start + BLOCK_KEYS > first_position + 1):
            behind = positions[:, None] - tokens[None, :]
            visible = behind >= 0
            if window_tokens is not None:
                if CHUNKED:
                    visible = visible & (behind <= (positions % window_tokens)[:, None])
                else:
                    visible = visible & (behind < window_tokens)
            scores = tl.where(visible, scores, float("-inf"))
        split_peak, split_total, split_weighted = fold_block(
            split_peak, split_total, split_weighted, scores, scale, values
        )
    return merge(peak, total, weighted, split_peak, split_total, split_weighted)


@triton.jit(
    do_not_specialize=[
        *("row_starts", "rows", "window_tokens", "layer"),
        *("context_tokens", "page_tables", "table_stride"),
    ]
)
def _prefill_kernel(
    out, part_values, part_scales, row_parts, first_parts, row_starts, rows,
    item_ends, taken_items, queries, sinks, scale, cap, window_tokens,
    pool, page_stride, head_stride, layer, key_bias, bias_stride,
    context_tokens, page_tables, table_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    CHUNKED: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    items = tl.load(item_ends + rows - 1)
    item = tl.program_id(0)
    while item < items:
        row = row_of(item, item_ends, rows)
        row_start = tl.load(row_starts + row)
        row_tokens = tl.load(row_starts + row + 1) - row_start
        context = tl.load(context_tokens + row)
        parts = tl.load(row_parts + row)
        # Started last, the longest items would finish alone. So the first part goes first, and
        # then all is backwards: later splits are larger, and later tiles see more keys.
        tiles = tl.cdiv(row_tokens * GROUP, BLOCK_QUERIES)
        from_end = tl.load(item_ends + row) - 1 - item
        kv_head = from_end % KV_HEADS
        first_query = from_end // KV_HEADS % tiles * BLOCK_QUERIES
        part = (from_end // KV_HEADS // tiles + 1) % parts

        listed = first_query + tl.arange(0, BLOCK_QUERIES)
        tokens, heads = listed // GROUP, kv_head * GROUP + listed % GROUP
        real = tokens < row_tokens
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        offsets = ((row_start + tokens).to(tl.int64) * HEADS + heads)[:, None] * HEAD_DIM + dims
        inside = real[:, None] & (dims < HEAD_DIM)
        tile_queries = tl.load(queries + offsets, mask=inside, other=0.0)

        cached_tokens = context - row_tokens
        first_position = cached_tokens + first_query // GROUP
        last_token = tl.minimum((first_query + BLOCK_QUERIES - 1) // GROUP, row_tokens - 1)
        last_position = cached_tokens + last_token
        last_split = split_of(tl.maximum(context - 1, 0), window_tokens) - (parts - 1 - part)
        part_start = tl.where(part == 0, 0, split_start(last_split, window_tokens))
        start = tl.maximum(part_start, window_start(first_position, window_tokens, CHUNKED))
        end = tl.minimum(split_start(last_split + 1, window_tokens), last_position + 1)

        first_page = pool + kv_head.to(tl.int64) * head_stride
        first_page += layer.to(tl.int64) * (2 * PAGE_SIZE * HEAD_DIM)
        head_bias = None
        if key_bias is not None:
            head_bias = key_bias + kv_head.to(tl.int64) * bias_stride
        peak, total = start_at_sink(sinks, heads, tl.where(part == 0, heads, HEADS) < HEADS)
        peak, total, weighted = _fold_keys(
            peak, total, tile_queries, cached_tokens + tl.minimum(tokens, last_token),
            first_position, last_position, scale, cap, window_tokens,
            first_page, page_stride, page_tables + row.to(tl.int64) * table_stride, head_bias,
            start, end, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, CHUNKED,
        )  # fmt: skip
        if parts == 1:
            attended = normalise(total, weighted).to(out.dtype.element_ty)
            tl.store(out + offsets, attended, mask=inside)
        else:
            places = (tl.load(first_parts + row) + tokens * parts + part) * HEADS + heads
            store_part(part_values, part_scales, places, real, peak, total, weighted, HEAD_DIM)
        item = tl.num_programs(0) + tl.atomic_add(taken_items, 1, sem="relaxed")


@triton.jit(do_not_specialize=["row_starts", "rows"])
def _prefill_merge_kernel(
    out, part_values, part_scales, row_parts, first_parts, row_starts, rows,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    heads = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    # The first part has the sink already.
    peak, total = start_at_sink(None, heads, None)
    for token in range(tl.program_id(1), tl.load(row_starts + rows), tl.num_programs(1)):
        row = row_of(token, row_starts + 1, rows)
        parts = tl.load(row_parts + row)
        if parts > 1:
            first_part = tl.load(first_parts + row) + (token - tl.load(row_starts + row)) * parts
            merge_parts(
                out + tl.cast(token, tl.int64) * (HEADS * HEAD_DIM), part_values, part_scales,
                first_part, parts, heads, peak, total, HEADS, HEAD_DIM, BLOCK_DIM,
            )  # fmt: skip
