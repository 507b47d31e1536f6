"""Mamba-2's kernels for GPUs. The states and all between the kernels are float32.

As in delta.py, programs share a head's matrix by columns, and each keeps its part in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.batch import Batch
from engine.kernels.mamba import MambaWeights
from engine.kernels.recurrent import state_pages_of
from engine.kernels.triton_ops.recurrent import (
    VARYING,
    conv_inputs,
    if_page,
    save_history,
    state_at,
)
from engine.kernels.triton_ops.search import row_of

_BLOCK_CHANNELS = 256
# So few that one warp holds them, and sums over their rows without waiting for another.
_BLOCK_COLUMNS = 16


class TritonMamba:
    """No launch waits for the device or depends on a tensor's values, so a graph can hold all."""

    def mix(
        self, projected: Tensor, weights: MambaWeights, batch: Batch, pool: Tensor, layer: int
    ) -> Tensor:
        group, groups = weights.group, len(weights.conv)
        state_pages = state_pages_of(batch, groups, group.floats, pool, layer)
        projected = projected.contiguous()
        tokens, rows = len(projected), len(state_pages)
        states = (pool, pool.stride(0), pool.stride(1), layer, batch.row_starts, state_pages)
        sizes = {"GROUPS": groups, "STRIDE": group.projected_channels, "CHANNELS": group.channels}

        convolved = pool.new_empty(tokens, groups, group.channels)
        _mamba_convolve_kernel[(tokens, groups, triton.cdiv(group.channels, _BLOCK_CHANNELS))](
            convolved, projected, weights.conv, weights.conv_bias, rows, *states, **sizes,
            FLOATS=group.floats, CONV_TOKENS=group.conv_tokens,
            BLOCK_TAPS=triton.next_power_of_2(group.conv_tokens), BLOCK_CHANNELS=_BLOCK_CHANNELS,
            num_warps=1, enable_fp_fusion=True,
        )  # fmt: skip
        save_history(projected, weights.conv, group.projected_channels, batch, pool, layer)

        reads = pool.new_empty(tokens, groups * group.value_channels)
        grid = (rows, groups * group.heads, triton.cdiv(group.head_dim, _BLOCK_COLUMNS))
        # With fusion, the compiler might round a row's first token differently from the others.
        _mamba_scan_kernel[grid](
            reads, convolved, projected, weights.decay_rate, weights.step_bias, weights.skip,
            *states, **sizes, FLOATS=group.floats, HEADS=group.heads, HEAD_DIM=group.head_dim,
            STATE_DIM=group.state_dim, BLOCK_STATE=triton.next_power_of_2(group.state_dim),
            BLOCK_COLUMNS=_BLOCK_COLUMNS, num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip

        out = projected.new_empty(reads.shape)
        _mamba_gate_kernel[(tokens, groups)](
            out, reads, projected, weights.norm, weights.norm_eps, **sizes,
            SIZE=group.value_channels, BLOCK=triton.next_power_of_2(group.value_channels),
            enable_fp_fusion=True,
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=[*VARYING, "rows"])
def _mamba_convolve_kernel(
    convolved, projected, conv, conv_bias, rows,
    pool, page_stride, group_stride, layer, row_starts, state_pages,
    GROUPS: tl.constexpr, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, FLOATS: tl.constexpr,
    CONV_TOKENS: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Writes a block of one token's x, B and C for one group."""
    token, group = tl.program_id(0), tl.program_id(1)
    row = tl.minimum(row_of(token, row_starts + 1, rows), rows - 1)  # padding is in none
    row_start = tl.load(row_starts + row)
    source = tl.load(state_pages + 2 * row)
    history_end = state_at(pool, page_stride, group_stride, layer, source, group, FLOATS) + FLOATS
    row_inputs = projected + (row_start.to(tl.int64) * GROUPS + group) * STRIDE
    taps = tl.arange(0, BLOCK_TAPS)[:, None]
    channels = tl.program_id(2) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    inside = channels < CHANNELS
    tapped = (taps < CONV_TOKENS) & inside[None, :]
    indices = token - row_start + taps + (1 - CONV_TOKENS)
    inputs = conv_inputs(
        row_inputs, history_end, source, indices, channels[None, :], tapped,
        GROUPS * STRIDE, CHANNELS,
    )  # fmt: skip
    weights_at = conv + (group * CONV_TOKENS + taps) * CHANNELS + channels[None, :]
    total = tl.sum(inputs * tl.load(weights_at, mask=tapped, other=0.0), 0)
    total += tl.load(conv_bias + group * CHANNELS + channels, mask=inside, other=0.0)
    out = convolved + (token.to(tl.int64) * GROUPS + group) * CHANNELS + channels
    tl.store(out, total * tl.sigmoid(total), mask=inside)


@triton.jit(do_not_specialize=VARYING)
def _mamba_scan_kernel(
    reads, convolved, projected, decay_rate, step_bias, skip,
    pool, page_stride, group_stride, layer, row_starts, state_pages,
    GROUPS: tl.constexpr, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, FLOATS: tl.constexpr,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    BLOCK_STATE: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    row_start, row_end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    group, member = head // HEADS, head % HEADS
    source, target = tl.load(state_pages + 2 * row), tl.load(state_pages + 2 * row + 1)
    dims = tl.arange(0, BLOCK_STATE)
    columns = tl.program_id(2) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    offsets = (member * STATE_DIM + dims[:, None]) * HEAD_DIM + columns[None, :]
    inside = (dims[:, None] < STATE_DIM) & (columns[None, :] < HEAD_DIM)
    source_at = state_at(pool, page_stride, group_stride, layer, source, group, FLOATS) + offsets
    matrix = tl.load(source_at, mask=if_page(source, inside), other=0.0)
    rate, bias = tl.load(decay_rate + head), tl.load(step_bias + head)
    skipped = tl.load(skip + head)

    for index in tl.range(row_start, row_end, num_stages=3):
        place = tl.cast(index, tl.int64) * GROUPS + group
        x_at = convolved + place * CHANNELS
        x = tl.load(x_at + member * HEAD_DIM + columns, mask=columns < HEAD_DIM, other=0.0)
        b_at = x_at + HEADS * HEAD_DIM + dims
        b = tl.load(b_at, mask=dims < STATE_DIM, other=0.0)[:, None]
        c = tl.load(b_at + STATE_DIM, mask=dims < STATE_DIM, other=0.0)[:, None]
        logit = tl.load(projected + (place + 1) * STRIDE - HEADS + member).to(tl.float32) + bias
        step = tl.maximum(logit, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(logit)))
        matrix = matrix * tl.exp(-rate * step) + b * (step * x)[None, :]
        read_at = reads + (place * HEADS + member) * HEAD_DIM + columns
        tl.store(read_at, tl.sum(c * matrix, 0) + skipped * x, mask=columns < HEAD_DIM)

    target_at = state_at(pool, page_stride, group_stride, layer, target, group, FLOATS) + offsets
    tl.store(target_at, matrix, mask=if_page(target, inside))


@triton.jit
def _mamba_gate_kernel(
    out, reads, projected, norm, eps,
    GROUPS: tl.constexpr, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    group, columns = tl.program_id(1), tl.arange(0, BLOCK)
    place, inside = tl.program_id(0).to(tl.int64) * GROUPS + group, columns < SIZE
    gates = tl.load(projected + place * STRIDE + CHANNELS + columns, mask=inside, other=0.0)
    gates = gates.to(tl.float32)
    gated = tl.load(reads + place * SIZE + columns, mask=inside, other=0.0)
    gated *= gates * tl.sigmoid(gates)
    weights = tl.load(norm + group * SIZE + columns, mask=inside, other=0.0)
    normed = gated * tl.rsqrt(tl.sum(gated * gated, 0) / SIZE + eps) * weights
    tl.store(out + place * SIZE + columns, normed.to(out.dtype.element_ty), mask=inside)
