"""The gated delta net's kernels for GPUs. The states and all between the kernels are float32.

A column of a value head's matrix depends on no other column, so programs share a matrix by columns
and each keeps its part in registers for the whole row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.batch import Batch
from engine.kernels.delta import UNIT_EPS, DeltaWeights
from engine.kernels.recurrent import state_pages_of
from engine.kernels.triton_ops.attention.tiling import block_dim
from engine.kernels.triton_ops.recurrent import (
    VARYING,
    conv_inputs,
    if_page,
    save_history,
    state_at,
)
from engine.kernels.triton_ops.search import row_of

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_BLOCK_TOKENS_LOG2 = tl.constexpr(4)
_BLOCK_TOKENS = tl.constexpr(2**_BLOCK_TOKENS_LOG2.value)
# So few that one warp holds them, and sums over their keys without waiting for another.
_BLOCK_COLUMNS = 16


class TritonDelta:
    """No launch waits for the device or depends on a tensor's values, so a graph can hold all."""

    def __init__(self, *, deterministic: bool = True) -> None:
        """Blocks of tokens run on tensor cores, but round differently from a decode step."""
        self._in_blocks = not deterministic

    def mix(
        self, projected: Tensor, weights: DeltaWeights, batch: Batch, pool: Tensor, layer: int
    ) -> Tensor:
        head = weights.head
        state_pages = state_pages_of(batch, len(weights.conv), head.floats, pool, layer)
        projected = projected.contiguous()
        (tokens, width), heads, rows = projected.shape, len(weights.conv), len(state_pages)
        states = (pool, pool.stride(0), pool.stride(1), layer, batch.row_starts, state_pages)
        sizes = {
            "WIDTH": width,
            "HEADS": heads,
            "GROUP": head.group,
            "KEY_DIM": head.key_dim,
            "VALUE_DIM": head.value_dim,
            "FLOATS": head.floats,
            "enable_fp_fusion": True,
        }
        block_keys = block_dim(head.key_dim)

        qkv = pool.new_empty(tokens, heads, head.channels)
        _delta_convolve_kernel[(tokens, heads)](
            qkv, projected, weights.conv, rows, *states, **sizes,
            CONV_TOKENS=head.conv_tokens, BLOCK_TAPS=triton.next_power_of_2(head.conv_tokens),
            BLOCK_KEYS=block_keys, BLOCK_VALUES=triton.next_power_of_2(head.value_channels),
            num_warps=1,
        )  # fmt: skip
        save_history(
            projected, weights.conv, head.channels + head.value_channels, batch, pool, layer
        )

        reads = pool.new_empty(tokens, heads * head.value_channels)
        operands = (reads, qkv, projected, weights.decay_rate, weights.step_bias, *states)
        value_heads = heads * head.group
        grid = (rows, value_heads, triton.cdiv(head.value_dim, _BLOCK_COLUMNS))
        sizes |= {"BLOCK_KEYS": block_keys, "BLOCK_COLUMNS": _BLOCK_COLUMNS}
        if self._in_blocks and batch.most_row_tokens > 1:
            # tf32 is no coarser than 16-bit activations, and the sums stay in float32.
            precision = "ieee" if projected.dtype == torch.float32 else "tf32"
            _delta_chunk_kernel[grid](*operands, **sizes, PRECISION=precision, num_stages=2)
        if not self._in_blocks or batch.single_token_rows:
            # Or the compiler might fuse a row's first token differently from the others.
            sizes["enable_fp_fusion"] = False
            _delta_token_kernel[grid](*operands, **sizes, ALL_ROWS=not self._in_blocks, num_warps=1)

        out = projected.new_empty(reads.shape)
        _delta_gate_kernel[(tokens, value_heads)](
            out, reads, projected, weights.norm, weights.norm_eps,
            WIDTH=width, HEADS=heads, GROUP=head.group, KEY_DIM=head.key_dim,
            VALUE_DIM=head.value_dim, BLOCK=triton.next_power_of_2(head.value_dim),
            num_warps=1, enable_fp_fusion=True,
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=[*VARYING, "rows"])
def _delta_convolve_kernel(
    qkv, projected, conv, rows,
    pool, page_stride, head_stride, layer, row_starts, state_pages,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, FLOATS: tl.constexpr, CONV_TOKENS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_VALUES: tl.constexpr,
):  # fmt: skip
    """Writes one token's query, key and values for one key head, as the delta rule takes them."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    token, head = tl.program_id(0), tl.program_id(1)
    row = tl.minimum(row_of(token, row_starts + 1, rows), rows - 1)  # padding is in none
    row_start = tl.load(row_starts + row)
    source = tl.load(state_pages + 2 * row)
    history_end = state_at(pool, page_stride, head_stride, layer, source, head, FLOATS) + FLOATS
    row_inputs = projected + row_start.to(tl.int64) * WIDTH
    row_inputs += head * (CHANNELS + GROUP * VALUE_DIM)
    out = qkv + (token.to(tl.int64) * HEADS + head) * CHANNELS
    taps = tl.arange(0, BLOCK_TAPS)[:, None]
    indices = token - row_start + taps + (1 - CONV_TOKENS)
    weights_at = conv + (head * CONV_TOKENS + taps) * CHANNELS

    # The query, the key, the values.
    for part in tl.static_range(3):
        if part < 2:
            channels = part * KEY_DIM + tl.arange(0, BLOCK_KEYS)
            inside = channels < (part + 1) * KEY_DIM
        else:
            channels = 2 * KEY_DIM + tl.arange(0, BLOCK_VALUES)
            inside = channels < CHANNELS
        tapped = (taps < CONV_TOKENS) & inside[None, :]
        inputs = conv_inputs(
            row_inputs, history_end, source, indices, channels[None, :], tapped, WIDTH, CHANNELS
        )
        total = tl.sum(inputs * tl.load(weights_at + channels[None, :], mask=tapped, other=0.0), 0)
        total *= tl.sigmoid(total)
        if part < 2:
            total *= tl.rsqrt(tl.sum(total * total, 0) + _UNIT_EPS)
        if part == 0:
            total *= KEY_DIM**-0.5
        tl.store(out + channels, total, mask=inside)


@triton.jit
def _matrix_part(
    member, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """This program's key dims and columns, and their offsets in a state, with a mask."""
    dims = tl.arange(0, BLOCK_KEYS)
    columns = tl.program_id(2) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    offsets = (member * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    return dims, columns, offsets, (dims[:, None] < KEY_DIM) & (columns[None, :] < VALUE_DIM)


@triton.jit
def _strength_and_log_decay(
    projected, tokens, real, decay_rate, step_bias, value_head,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """A token that is not `real` gets zeros, which leave a matrix as it is."""
    b_at = projected + (tokens + 1) * WIDTH - 2 * HEADS * GROUP
    b_at += value_head // GROUP * (2 * GROUP) + value_head % GROUP
    b = tl.load(b_at, mask=real, other=0.0).to(tl.float32)
    a = tl.load(b_at + GROUP, mask=real, other=0.0).to(tl.float32) + tl.load(step_bias + value_head)
    softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
    log_decay = -tl.load(decay_rate + value_head) * softplus
    return tl.where(real, tl.sigmoid(b), 0.0), tl.where(real, log_decay, 0.0)


@triton.jit(do_not_specialize=VARYING)
def _delta_token_kernel(
    reads, qkv, projected, decay_rate, step_bias,
    pool, page_stride, head_stride, layer, row_starts, state_pages,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, FLOATS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, ALL_ROWS: tl.constexpr,
):  # fmt: skip
    """The delta rule token by token, for ALL_ROWS or for those of one token."""
    row, value_head = tl.program_id(0), tl.program_id(1)
    row_start, row_end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    if row_end == row_start if ALL_ROWS else row_end - row_start != 1:
        return
    head, member = value_head // GROUP, value_head % GROUP
    source, target = tl.load(state_pages + 2 * row), tl.load(state_pages + 2 * row + 1)
    dims, columns, offsets, inside = _matrix_part(
        member, KEY_DIM, VALUE_DIM, BLOCK_KEYS, BLOCK_COLUMNS
    )
    source_at = state_at(pool, page_stride, head_stride, layer, source, head, FLOATS) + offsets
    matrix = tl.load(source_at, mask=if_page(source, inside), other=0.0)

    for index in tl.range(row_start, row_end, num_stages=3):
        token = tl.cast(index, tl.int64)
        query_at = qkv + (token * HEADS + head) * (2 * KEY_DIM + GROUP * VALUE_DIM)
        query = tl.load(query_at + dims, mask=dims < KEY_DIM, other=0.0)[:, None]
        key = tl.load(query_at + KEY_DIM + dims, mask=dims < KEY_DIM, other=0.0)[:, None]
        value_at = query_at + 2 * KEY_DIM + member * VALUE_DIM + columns
        value = tl.load(value_at, mask=columns < VALUE_DIM, other=0.0)
        strength, log_decay = _strength_and_log_decay(
            projected, token, target >= 0, decay_rate, step_bias, value_head, WIDTH, HEADS, GROUP
        )
        matrix *= tl.exp(log_decay)
        matrix += key * (strength * (value - tl.sum(key * matrix, 0)))[None, :]
        read_at = reads + (token * (HEADS * GROUP) + value_head) * VALUE_DIM + columns
        tl.store(read_at, tl.sum(query * matrix, 0), mask=columns < VALUE_DIM)

    target_at = state_at(pool, page_stride, head_stride, layer, target, head, FLOATS) + offsets
    tl.store(target_at, matrix, mask=if_page(target, inside))


@triton.jit
def _unit_lower_inverse(lower, PRECISION: tl.constexpr):
    """The inverse of the identity plus what is below the diagonal of `lower`.

    Each round joins pairs of inverted blocks on the diagonal. A power series would be no longer,
    but with equal keys its terms grow large and cancel.
    """
    i, j = tl.arange(0, _BLOCK_TOKENS)[:, None], tl.arange(0, _BLOCK_TOKENS)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i > j) & ((i ^ j) == 1), lower, 0.0)
    for level in tl.static_range(1, _BLOCK_TOKENS_LOG2):
        corners = tl.where((i > j) & ((i ^ j) >> level == 1), lower, 0.0)
        joined = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(joined, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=VARYING)
def _delta_chunk_kernel(
    reads, qkv, projected, decay_rate, step_bias,
    pool, page_stride, head_stride, layer, row_starts, state_pages,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, FLOATS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The delta rule for the longer rows, a block of tokens at a time, as in `PlainDelta`."""
    row, value_head = tl.program_id(0), tl.program_id(1)
    row_start, row_end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    if row_end - row_start <= 1:
        return
    head, member = value_head // GROUP, value_head % GROUP
    source, target = tl.load(state_pages + 2 * row), tl.load(state_pages + 2 * row + 1)
    dims, columns, offsets, inside = _matrix_part(
        member, KEY_DIM, VALUE_DIM, BLOCK_KEYS, BLOCK_COLUMNS
    )
    source_at = state_at(pool, page_stride, head_stride, layer, source, head, FLOATS) + offsets
    matrix = tl.load(source_at, mask=if_page(source, inside), other=0.0)

    block = tl.arange(0, _BLOCK_TOKENS)
    i, j = block[:, None], block[None, :]
    for first_token in range(row_start, row_end, _BLOCK_TOKENS):
        tokens = (first_token + block).to(tl.int64)
        real = tokens < row_end
        real_keys = real[:, None] & (dims[None, :] < KEY_DIM)
        real_values = real[:, None] & (columns[None, :] < VALUE_DIM)
        queries_at = qkv + (tokens[:, None] * HEADS + head) * (2 * KEY_DIM + GROUP * VALUE_DIM)
        queries = tl.load(queries_at + dims[None, :], mask=real_keys, other=0.0)
        keys = tl.load(queries_at + KEY_DIM + dims[None, :], mask=real_keys, other=0.0)
        # First, so that the wide operands leave their registers before the rest needs them.
        overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
        recalled = tl.dot(keys, matrix, input_precision=PRECISION)
        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        read = tl.dot(queries, matrix, input_precision=PRECISION)

        strengths, log_decays = _strength_and_log_decay(
            projected, tokens, real, decay_rate, step_bias, value_head, WIDTH, HEADS, GROUP
        )
        # Each span is summed by itself. A difference of running sums would lose digits.
        later = tl.where(i > j, log_decays[:, None], 0.0)
        between = tl.where(i >= j, tl.exp(tl.cumsum(later, 0)), 0.0)
        since_start = tl.exp(tl.cumsum(log_decays, 0))[:, None]
        until_end = tl.exp(tl.sum(later, 0))[:, None]

        values_at = queries_at + 2 * KEY_DIM + member * VALUE_DIM + columns[None, :]
        errors = tl.load(values_at, mask=real_values, other=0.0) - since_start * recalled
        inverse = _unit_lower_inverse(strengths[:, None] * overlaps, PRECISION)
        writes = tl.dot(inverse * between, strengths[:, None] * errors, input_precision=PRECISION)
        read = since_start * read + tl.dot(scores * between, writes, input_precision=PRECISION)
        reads_at = reads + (tokens[:, None] * (HEADS * GROUP) + value_head) * VALUE_DIM
        tl.store(reads_at + columns[None, :], read, mask=real_values)
        matrix *= tl.exp(tl.sum(log_decays, 0))
        matrix += tl.dot(tl.trans(keys), until_end * writes, input_precision=PRECISION)

    target_at = state_at(pool, page_stride, head_stride, layer, target, head, FLOATS) + offsets
    tl.store(target_at, matrix, mask=if_page(target, inside))


@triton.jit
def _delta_gate_kernel(
    out, reads, projected, norm, eps,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    token, value_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    inside = columns < VALUE_DIM
    offsets = (token * (HEADS * GROUP) + value_head) * VALUE_DIM + columns
    read = tl.load(reads + offsets, mask=inside, other=0.0)
    # Before a value head's gates lie those of the heads before it, and the inputs up to its own.
    gate_at = projected + token * WIDTH + (value_head // GROUP + 1) * CHANNELS
    gate = tl.load(gate_at + value_head * VALUE_DIM + columns, mask=inside, other=0.0)
    gate = gate.to(tl.float32)
    normed = read * tl.rsqrt(tl.sum(read * read, 0) / VALUE_DIM + eps)
    normed *= tl.load(norm + columns, mask=inside, other=0.0)
    gated = normed * gate * tl.sigmoid(gate)
    tl.store(out + offsets, gated.to(out.dtype.element_ty), mask=inside)
