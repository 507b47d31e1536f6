"""Scores every key for every token, and has the best picked.

A chunk's scores on a long context would take gigabytes, so tokens take turns in the workspace.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.batch import Batch
from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.attention.fp8 import readable
from engine.kernels.triton_ops.attention.tiling import block_dim
from engine.kernels.triton_ops.latent.pages import key_offsets, load_vectors
from engine.kernels.triton_ops.latent.top_k import pick_best
from engine.kernels.triton_ops.search import row_of

# In a prompt, so many share each read of a block of keys.
_RUN_TOKENS = 16
_PROGRAMS_PER_MULTIPROCESSOR = 16
_FEWEST_RUN_PROGRAMS = 8  # or one long row would set the time of a large batch


def select(
    queries: Tensor,
    weights: Tensor,
    batch: Batch,
    cache: Tensor,
    count: int,
    workspace: Tensor,
    gpu: Architecture,
) -> Tensor:
    all_tokens, heads, dim = queries.shape
    page_size, is_wide = cache.shape[1], queries.dtype == torch.float32
    block_keys = 32 if is_wide else 128
    blocks = triton.cdiv(batch.page_tables.shape[1] * page_size, block_keys)
    most_tokens = len(workspace) // (blocks * block_keys)
    run_tokens = min(batch.most_row_tokens, _RUN_TOKENS)
    selected = queries.new_empty(all_tokens, count, dtype=torch.int32)
    for first_token in range(0, all_tokens, most_tokens):
        tokens = min(most_tokens, all_tokens - first_token)
        scores = workspace[: tokens * blocks * block_keys].view(torch.int32).view(tokens, -1)
        runs = triton.cdiv(tokens, run_tokens)
        wanted = triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, runs)
        _index_scores_kernel[(runs, min(max(wanted, _FEWEST_RUN_PROGRAMS), blocks))](
            scores, scores.stride(0), first_token, first_token + tokens, run_tokens, count,
            queries, weights, readable(cache, gpu), cache.stride(0),
            batch.row_starts, len(batch.context_tokens), batch.context_tokens,
            batch.page_tables, batch.page_tables.stride(0),
            HEADS=heads, PAGE_SIZE=page_size, DIM=dim, BLOCK_HEADS=block_dim(heads),
            BLOCK_KEYS=block_keys, BLOCK_DIM=block_dim(dim),
            num_warps=8 if is_wide else 4, num_stages=1 if is_wide else 2, enable_fp_fusion=False,
        )  # fmt: skip
        pick_best(selected, scores, batch, first_token, gpu)
    return selected


@triton.jit
def _as_ordered_integers(scores):
    """The two zeros are equal. Even a NaN has its place, so the picks are always positions."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit(
    do_not_specialize=[
        *("first_token", "end_token", "run_tokens"),
        *("row_starts", "rows", "context_tokens", "page_tables", "table_stride"),
    ]
)
def _index_scores_kernel(
    scores, score_stride, first_token, end_token, run_tokens, count,
    queries, weights, cache, page_stride,
    row_starts, rows, context_tokens, page_tables, table_stride,
    HEADS: tl.constexpr, PAGE_SIZE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """A program takes a run of the batch's tokens, row by row, through some blocks of keys."""
    dtype: tl.constexpr = queries.dtype.element_ty
    heads = tl.arange(0, BLOCK_HEADS)
    start = first_token + tl.program_id(0) * run_tokens
    run_end = tl.minimum(tl.minimum(start + run_tokens, end_token), tl.load(row_starts + rows))
    row = row_of(start, row_starts + 1, rows)
    while start < run_end:
        row_end = tl.load(row_starts + row + 1)
        end = tl.minimum(row_end, run_end)
        seen_keys = tl.load(context_tokens + row) - (row_end - end)
        # With no more than `count`, a token takes them all.
        scored_keys = tl.where(seen_keys > count, seen_keys, 0)
        page_table = page_tables + row.to(tl.int64) * table_stride
        for block in range(tl.program_id(1), tl.cdiv(scored_keys, BLOCK_KEYS), tl.num_programs(1)):
            positions = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            real = positions < scored_keys
            offsets = key_offsets(page_table, page_stride, positions, real, PAGE_SIZE, DIM)
            keys = load_vectors(cache, offsets, real, dtype, DIM, BLOCK_DIM)
            for token in range(start, end):
                vectors = tl.cast(token, tl.int64) * HEADS + heads
                own = load_vectors(queries, vectors * DIM, heads < HEADS, dtype, DIM, BLOCK_DIM)
                shares = tl.load(weights + vectors, mask=heads < HEADS, other=0.0)
                products = tl.dot(keys, tl.trans(own), input_precision="ieee")
                sums = tl.sum(tl.maximum(products, 0.0) * shares[None, :], 1)
                line = scores + (token - first_token) * score_stride
                tl.store(line + positions, _as_ordered_integers(sums))
        start = end
        row += 1
