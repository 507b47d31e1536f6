"""torch's products with the matrices that the Triton kernels have packed."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.plain import PlainKernels, PlainPacked
from engine.kernels.triton_ops.quantized.inputs import FP8_LARGEST, LEAST_LARGEST
from engine.kernels.triton_ops.quantized.matrix import QuantizedMatrix, dequantize_rows

# At once, so that no copy of a matrix is held.
_MOST_DEQUANTIZED_WEIGHTS = 1 << 22


class TorchProducts(PlainKernels):
    def linear(
        self, x: Tensor, matrix: PlainPacked | QuantizedMatrix, residual: Tensor | None = None
    ) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            out = _quantized_linear(x, matrix)
            return out if residual is None else out + residual
        # An expert's is float32.
        bias = None if matrix.bias is None else matrix.bias.to(x.dtype)
        return super().linear(x, matrix._replace(bias=bias), residual)


def _quantized_linear(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    out = x.new_empty(len(x), matrix.rows)
    if matrix.input_order is not None:
        x = x.index_select(1, matrix.input_order)
    if matrix.form.fp8_inputs:
        x = _rounded_to_fp8(x, matrix)
    bias = None if matrix.bias is None else matrix.bias.to(x.dtype)
    at_once = max(1, _MOST_DEQUANTIZED_WEIGHTS // matrix.form.inputs)
    for first in range(0, matrix.rows, at_once):
        rows = slice(first, first + at_once)
        weights = dequantize_rows(matrix, rows).to(x.dtype)
        out[:, rows] = functional.linear(x, weights, None if bias is None else bias[rows])
    return out


def _rounded_to_fp8(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """Held in float32, so as not to round them again."""
    inputs, group_size = matrix.form.inputs, matrix.form.group_size
    groups = functional.pad(x.float(), (0, -inputs % group_size)).view(len(x), -1, group_size)
    scale = matrix.input_scale
    if scale is None:
        scale = groups.abs().amax(2, keepdim=True).clamp(min=LEAST_LARGEST) * (1 / FP8_LARGEST)
    codes = (groups * scale.reciprocal()).clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)
    return (codes.float() * scale).flatten(1)[:, :inputs]
