"""Matrix products in which a token's result does not depend on the batch.

cuBLAS cuts a sum into parts when there are few tokens. Here one program owns each sum, and adds
runs of inputs in order. Tiles differ with the batch, but not the runs or the kind of instruction.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import Activation
from engine.kernels.plain import PlainMatrix
from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.tokenwise import activate

# So many tiles of tokens share each pass over the weights, while those are in L2.
_GROUP_TILES = tl.constexpr(8)
# With fewer, Hopper and Blackwell would use other instructions than they do for large tiles.
_LEAST_TILE_TOKENS = 64


class MatmulTiling(NamedTuple):
    tokens: int
    outputs: int
    runs: int  # in one stage of the pipeline
    warps: int
    stages: int


def _tilings(gpu: Architecture, dtype: torch.dtype) -> list[MatmulTiling]:
    """The small ones wait for weights, so they keep many bytes under way."""
    if dtype == torch.float32:
        return [MatmulTiling(64, 32, 1, 4, 3)]
    if gpu.has_large_shared_memory:
        return [
            MatmulTiling(128, 256, 1, 8, 4),
            MatmulTiling(128, 128, 1, 8, 5),
            MatmulTiling(128, 64, 1, 4, 6),
            MatmulTiling(64, 64, 2, 4, 5),
            MatmulTiling(64, 32, 2, 4, 7),
        ]
    large = (
        MatmulTiling(128, 256, 1, 8, 3) if gpu.capability == 80 else MatmulTiling(128, 128, 1, 8, 3)
    )
    return [large, MatmulTiling(64, 64, 1, 4, 4), MatmulTiling(64, 32, 2, 4, 4)]


@cache
def _tiling(gpu: Architecture, dtype: torch.dtype, least_tiles: int, outputs: int) -> MatmulTiling:
    """The one whose busiest multiprocessor reads least, since reading L2 is what limits it."""
    tokens = least_tiles * _LEAST_TILE_TOKENS

    def cost(tiling: MatmulTiling) -> int:
        programs = triton.cdiv(tokens, tiling.tokens) * triton.cdiv(outputs, tiling.outputs)
        return int(triton.cdiv(programs, gpu.multiprocessors) * (tiling.tokens + tiling.outputs))

    # Rows that are not aligned are stored element by element, from more registers than there are.
    widest = 128 if outputs % 16 else 256
    able = (t for t in _tilings(gpu, dtype) if t.tokens <= tokens and t.outputs <= widest)
    return min(able, key=cost)


def tokens_of_each_tiling(gpu: Architecture, weight: Tensor, most_tokens: int) -> list[int]:
    """One token, and for each tiling that a batch can get, a count that all but fills its tiles."""
    counts: dict[MatmulTiling, int] = {}
    for tiles in range(1, triton.cdiv(most_tokens, _LEAST_TILE_TOKENS) + 1):
        tiling = _tiling(gpu, weight.dtype, tiles, len(weight))
        counts.setdefault(tiling, tiles * _LEAST_TILE_TOKENS - 1)
    return [1, *counts.values()]


def linear(
    x: Tensor,
    matrix: PlainMatrix,
    gpu: Architecture,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """With `activation`, the matrix is a gated one. All tensors are contiguous."""
    tokens, (rows, inputs) = len(x), matrix.weight.shape
    out = x.new_empty(tokens, rows // 2 if activation else rows) if residual is None else residual
    tiling = _tiling(gpu, x.dtype, -(-tokens // _LEAST_TILE_TOKENS), rows)
    run_inputs = 16 if x.dtype == torch.float32 else 64
    _linear_kernel[(-(-tokens // tiling.tokens) * -(-rows // tiling.outputs),)](
        out, x, matrix.weight, matrix.bias, tokens, out.shape[1], inputs,
        ADDS=residual is not None, ACTIVATION=activation,
        RAGGED=inputs % (tiling.runs * run_inputs) != 0,
        BLOCK_TOKENS=tiling.tokens, BLOCK_ROWS=tiling.outputs, RUN_INPUTS=run_inputs,
        RUNS=tiling.runs, num_warps=tiling.warps, num_stages=tiling.stages,
        # Or each tiling might fuse other multiplications and additions.
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _linear_kernel(
    out, x, weight, bias, tokens, outputs, inputs,
    ADDS: tl.constexpr, ACTIVATION: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr, RUN_INPUTS: tl.constexpr,
    RUNS: tl.constexpr,
):  # fmt: skip
    WAYS: tl.constexpr = 1 if ACTIVATION is None else 2
    places, first_output, rows = locate_tile(tokens, outputs, WAYS, BLOCK_TOKENS, BLOCK_ROWS)
    real = (places < tokens)[:, None]
    columns = tl.arange(0, RUN_INPUTS)[None, :]
    x_at = x + places.to(tl.int64)[:, None] * inputs + columns
    weight_at = weight + rows.to(tl.int64)[:, None] * inputs + columns
    sums = tl.zeros([BLOCK_TOKENS, BLOCK_ROWS], tl.float32)
    for stage in range(tl.cdiv(inputs, RUNS * RUN_INPUTS)):
        for run in tl.static_range(RUNS):
            first = (stage * RUNS + run) * RUN_INPUTS
            if RAGGED:
                inside = columns < inputs - first
                xs = tl.load(x_at + first, mask=real & inside, other=0.0)
                weights = tl.load(weight_at + first, mask=inside, other=0.0)
            else:
                xs = tl.load(x_at + first, mask=real, other=0.0)
                weights = tl.load(weight_at + first)
            sums = tl.dot(xs, tl.trans(weights), sums, input_precision="ieee")
    finish_tile(out, sums, bias, places, first_output, rows, tokens, outputs, ADDS, ACTIVATION)


@triton.jit
def locate_tile(
    tokens, outputs, WAYS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr
):
    """This program's tokens, its first output and its rows of the matrix."""
    BLOCK_OUTPUTS: tl.constexpr = BLOCK_ROWS // WAYS
    group_programs = _GROUP_TILES * tl.cdiv(outputs, BLOCK_OUTPUTS)
    first_tile = tl.program_id(0) // group_programs * _GROUP_TILES
    group_tiles = tl.minimum(tl.cdiv(tokens, BLOCK_TOKENS) - first_tile, _GROUP_TILES)
    in_group = tl.program_id(0) % group_programs
    first_output = in_group // group_tiles * BLOCK_OUTPUTS
    places = (first_tile + in_group % group_tiles) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    return places, first_output, rows_from(first_output, outputs, WAYS, BLOCK_ROWS)


@triton.jit
def rows_from(first_output, outputs, WAYS: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """An output has WAYS rows of the matrix: a gate and its up projection are made neighbours."""
    lanes = tl.arange(0, BLOCK_ROWS)
    # Lanes past the edge repeat the last row, so that only the store has to mask them.
    return tl.minimum(first_output + lanes // WAYS, outputs - 1) + lanes % WAYS * outputs


@triton.jit
def gate_and_up(sums):
    """Of a tile's sums over `rows_from`."""
    return tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))


@triton.jit
def finish_tile(
    out, sums, bias, places, first_output, rows, tokens, outputs,
    ADDS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        gate, up = gate_and_up(sums)
        sums = activate(gate, ACTIVATION) * up
    written = (first_output + tl.arange(0, sums.shape[1]))[None, :]
    out_at = out + places.to(tl.int64)[:, None] * outputs + written
    stored = (places < tokens)[:, None] & (written < outputs)
    # Rounded first, as in transformers, so that both tiles fit the registers.
    result = sums.to(out.dtype.element_ty)
    if ADDS:
        added = tl.load(out_at, mask=stored, other=0.0)
        result = (result.to(tl.float32) + added.to(tl.float32)).to(out.dtype.element_ty)
    tl.store(out_at, result, mask=stored)
