"""Shares out the attention of a batch with prompts, on the device, so that a graph can hold it.

A row's queries for one KV head are listed token by token, a group of heads each, and cut into
tiles. So the whole group shares each block of keys, whatever its size.

An item of work takes one tile through one part of its keys. As a rule a row has one part. Where
that would leave multiprocessors idle, as a short turn on a long prefix does, its first part ends
early, and each later split is a part of its own. Merging them in order gives the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.batch import Batch
from engine.kernels.triton_ops.attention.splits import split_of, window_start
from engine.kernels.triton_ops.search import BLOCK_ROWS


class PrefillPlan(NamedTuple):
    """All are int32, and all but the last have an element for each row."""

    item_ends: Tensor  # the running sum of items
    parts: Tensor
    first_parts: Tensor  # in the workspace, where a token's parts are neighbours
    taken_items: Tensor  # 0, for programs to count on


def plan(
    batch: Batch,
    window_tokens: int | None,
    kv_heads: int,
    group: int,
    tile_queries: int,
    programs: int,
    room_parts: int,
    chunked: bool = False,
    most_keys: int | None = None,
    stretch: int = 1,
) -> PrefillPlan:
    """No query sees more than `most_keys`, and splits are `stretch` times their usual size."""
    rows = len(batch.context_tokens)
    # Padded so that each line is aligned alike, whatever the number of rows.
    shape = len(PrefillPlan._fields), triton.cdiv(rows, 4) * 4
    planned = PrefillPlan(*torch.empty(shape, dtype=torch.int32, device=batch.row_starts.device))
    _plan_kernel[(1,)](
        *planned, batch.row_starts, batch.context_tokens, rows, window_tokens, programs, room_parts,
        KV_HEADS=kv_heads, GROUP=group, BLOCK_QUERIES=tile_queries, CHUNKED=chunked,
        MOST_KEYS=most_keys, STRETCH=stretch,
    )  # fmt: skip
    return planned


@triton.jit
def _read_rows(
    lanes, row_starts, context_tokens, rows, window_tokens,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_QUERIES: tl.constexpr, CHUNKED: tl.constexpr,
    MOST_KEYS: tl.constexpr, STRETCH: tl.constexpr,
):  # fmt: skip
    """Each row's tokens, its tiles over all KV heads, and the range of keys that it sees."""
    real = lanes < rows
    tokens = tl.load(row_starts + lanes + 1, mask=real, other=0)
    tokens -= tl.load(row_starts + lanes, mask=real, other=0)
    end = tl.load(context_tokens + lanes, mask=real, other=0)
    if MOST_KEYS is not None:
        end = tl.minimum(end, MOST_KEYS)
    end = tl.cdiv(end, STRETCH)
    tiles = tl.cdiv(tokens * GROUP, BLOCK_QUERIES) * KV_HEADS
    return tokens, tiles, window_start(end - tokens, window_tokens, CHUNKED), end


@triton.jit(do_not_specialize=["row_starts", "context_tokens", "rows", "window_tokens"])
def _plan_kernel(
    item_ends, parts, first_parts, taken_items,
    row_starts, context_tokens, rows, window_tokens, programs, room_parts,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_QUERIES: tl.constexpr, CHUNKED: tl.constexpr,
    MOST_KEYS: tl.constexpr, STRETCH: tl.constexpr,
):  # fmt: skip
    all_keys = tl.full([], 0, tl.int64)
    all_tiles = tl.full([], 0, tl.int32)
    for first in range(0, rows, BLOCK_ROWS):
        lanes = first + tl.arange(0, BLOCK_ROWS)
        _, tiles, start, end = _read_rows(
            lanes, row_starts, context_tokens, rows, window_tokens,
            KV_HEADS, GROUP, BLOCK_QUERIES, CHUNKED, MOST_KEYS, STRETCH,
        )  # fmt: skip
        all_keys += tl.sum(tiles.to(tl.int64) * (end - start), 0)
        all_tiles += tl.sum(tiles, 0)
    # Half of a program's fair share, so that smaller items are left to level the programs with.
    half_share = tl.minimum(all_keys // (2 * programs), 1 << 30).to(tl.int32)
    # Tiles on a long prefix are all as long, and a last wave of a few would take as long as any.
    # So their waves must end within the fair share, and a twentieth.
    waves = tl.maximum(tl.cdiv(all_tiles, programs), 2)
    wave_share = tl.minimum(all_keys * 21 // (20 * programs * waves), half_share).to(tl.int32)

    items = tl.full([], 0, tl.int32)
    used_parts = tl.full([], 0, tl.int32)
    for first in range(0, rows, BLOCK_ROWS):
        lanes = first + tl.arange(0, BLOCK_ROWS)
        tokens, tiles, start, end = _read_rows(
            lanes, row_starts, context_tokens, rows, window_tokens,
            KV_HEADS, GROUP, BLOCK_QUERIES, CHUNKED, MOST_KEYS, STRETCH,
        )  # fmt: skip
        last = tl.maximum(end - 1, 0)
        most_keys = tl.where(end - start > 4 * tokens, wave_share, half_share)
        first_part_split = split_of(tl.minimum(start + most_keys, last), window_tokens)
        row_parts = split_of(last, window_tokens) - first_part_split + 1
        wanted = tl.where(row_parts > 1, row_parts * tokens, 0)
        wanted_end = used_parts + tl.cumsum(wanted, 0)
        row_parts = tl.where(wanted_end <= room_parts, row_parts, 1)
        tl.store(item_ends + lanes, items + tl.cumsum(tiles * row_parts, 0), mask=lanes < rows)
        tl.store(parts + lanes, row_parts, mask=lanes < rows)
        tl.store(first_parts + lanes, wanted_end - wanted, mask=lanes < rows)
        items += tl.sum(tiles * row_parts, 0)
        used_parts += tl.sum(wanted, 0)
    tl.store(taken_items, 0)
