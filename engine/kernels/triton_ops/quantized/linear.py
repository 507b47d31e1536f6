"""A dense layer's product with a quantised matrix."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import Activation
from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.matmul import finish_tile, locate_tile
from engine.kernels.triton_ops.quantized.matrix import QuantizedMatrix
from engine.kernels.triton_ops.quantized.product import constants, multiply, operands

_LEAST_TILE_TOKENS = 16


class QuantizedTiling(NamedTuple):
    tokens: int
    # At least 64, or Hopper and Blackwell would use other instructions than for large tiles.
    rows: int
    warps: int
    stages: int


def _tilings(gpu: Architecture, dtype: torch.dtype) -> list[QuantizedTiling]:
    """From the smallest. Those wait for weights, so they keep many runs under way."""
    if dtype == torch.float32:
        return [QuantizedTiling(32, 32, 4, 3)]
    if gpu.has_large_shared_memory:
        return [
            QuantizedTiling(16, 64, 4, 8),
            QuantizedTiling(64, 64, 4, 4),
            # On Blackwell, more tokens overflow the tensor memory or the registers.
            QuantizedTiling(64 if gpu.capability >= 100 else 128, 128, 8, 4),
        ]
    return [
        QuantizedTiling(16, 64, 4, 5),
        QuantizedTiling(64, 64, 4, 3),
        QuantizedTiling(128, 128, 8, 2),
    ]


@cache
def _tiling(gpu: Architecture, dtype: torch.dtype, rows: int, least_tiles: int) -> QuantizedTiling:
    """The largest that the tokens half fill, so long as most multiprocessors get a program."""
    tokens = least_tiles * _LEAST_TILE_TOKENS

    def programs(tiling: QuantizedTiling) -> int:
        return -(-tokens // tiling.tokens) * -(-rows // tiling.rows)

    smallest, *others = _tilings(gpu, dtype)
    able = [t for t in others if 2 * tokens > t.tokens and 2 * programs(t) > gpu.multiprocessors]
    return able[-1] if able else smallest


def tokens_of_each_tiling(
    gpu: Architecture, dtype: torch.dtype, matrix: QuantizedMatrix, most_tokens: int
) -> list[int]:
    """One token, and a count for each tiling that a batch can get."""
    counts: dict[QuantizedTiling, int] = {}
    for tiles in range(1, triton.cdiv(most_tokens, _LEAST_TILE_TOKENS) + 1):
        tiling = _tiling(gpu, dtype, matrix.rows, tiles)
        counts.setdefault(tiling, tiles * _LEAST_TILE_TOKENS - 1)
    return [1, *counts.values()]


def linear(
    x: Tensor,
    matrix: QuantizedMatrix,
    gpu: Architecture,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """With `activation`, the matrix is a gated one. All tensors are contiguous."""
    tokens, rows = len(x), matrix.rows
    out = x.new_empty(tokens, rows // 2 if activation else rows) if residual is None else residual
    tiling = _tiling(gpu, x.dtype, rows, -(-tokens // _LEAST_TILE_TOKENS))
    _quantized_linear_kernel[(-(-tokens // tiling.tokens) * -(-rows // tiling.rows),)](
        out, *operands(x, matrix), matrix.bias, tokens,
        ADDS=residual is not None, ACTIVATION=activation, BLOCK_TOKENS=tiling.tokens,
        BLOCK_ROWS=tiling.rows, STAGES=tiling.stages, num_warps=tiling.warps,
        **constants(matrix, gpu),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _quantized_linear_kernel(
    out, x, x_scales, codes, scales, zeros, bias, tokens,
    ADDS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, STAGES: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr,
    INPUTS: tl.constexpr, GROUP_INPUTS: tl.constexpr, RUN_INPUTS: tl.constexpr,
    SCALE_INPUTS: tl.constexpr,
):  # fmt: skip
    WAYS: tl.constexpr = 1 if ACTIVATION is None else 2
    places, first_output, rows = locate_tile(tokens, ROWS // WAYS, WAYS, BLOCK_TOKENS, BLOCK_ROWS)
    sums = multiply(
        x, x_scales, codes, scales, zeros, 0, rows, places, places < tokens,
        KIND, ROWS, INPUTS, GROUP_INPUTS, RUN_INPUTS, SCALE_INPUTS, STAGES,
    )  # fmt: skip
    finish_tile(out, sums, bias, places, first_output, rows, tokens, ROWS // WAYS, ADDS, ACTIVATION)
