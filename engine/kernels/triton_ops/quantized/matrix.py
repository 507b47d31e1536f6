"""A quantised matrix as the kernels read it.

Its inputs are cut into runs, and each run is stored for all rows before the next, so that a tile
reads one stretch of memory.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.weight import QuantizedWeight, pack_nibbles, unpack_nibbles

# An FP8 instruction takes this many inputs, which must share a scale.
_FP8_INSTRUCTION_INPUTS = 32
_FP8_RUN_INPUTS = 128
# Of codes that are expanded. float32 is multiplied without tensor cores, in more registers.
_RUN_BYTES, _FLOAT32_RUN_BYTES = 64, 32
_WORD_BYTES = 4


class QuantizedForm(NamedTuple):
    kind: Literal["fp8", "int4", "mxfp4"]
    inputs: int
    # With one group, it is the padded length of a row.
    group_size: int
    run_inputs: int
    # Whether the inputs are quantised too, for FP8 tensor cores. Otherwise the codes are expanded.
    fp8_inputs: bool

    @property
    def code_bits(self) -> int:
        return 8 if self.kind == "fp8" else 4

    @property
    def padded_inputs(self) -> int:
        return self.inputs + -self.inputs % self.run_inputs

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group_size)


class QuantizedMatrix(NamedTuple):
    """In a bank of experts, each tensor has a first dimension of experts."""

    form: QuantizedForm
    # uint8 [runs, rows, bytes of a run]. Codes that are expanded are ordered by `_interleave`.
    codes: Tensor
    # [groups, rows], with rows padded to whole words. The rest is as in QuantizedWeight.
    scales: Tensor
    zeros: Tensor | None
    bias: Tensor | None
    input_scale: Tensor | None  # float32 [1], and only for FP8 inputs
    input_order: Tensor | None  # int32

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]


def pack_quantized(
    weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, gpu: Architecture
) -> QuantizedMatrix:
    """For activations of `dtype`."""
    form = _form(weight, dtype, gpu)
    run_bytes = form.run_inputs * form.code_bits // 8
    codes = functional.pad(weight.codes, (0, -weight.codes.shape[1] % run_bytes))
    codes = codes.unflatten(1, (-1, run_bytes)).transpose(0, 1)
    codes = codes if form.fp8_inputs else _interleave(codes, form.code_bits)

    def by_group(by_row: Tensor) -> Tensor:
        return functional.pad(by_row.T, (0, -len(by_row) % _WORD_BYTES)).contiguous()

    input_scale = None
    if form.fp8_inputs and weight.input_scale is not None:
        input_scale = codes.new_full([1], weight.input_scale, dtype=torch.float32)
    return QuantizedMatrix(
        form,
        codes.contiguous(),
        by_group(weight.scales),
        None if weight.zeros is None else by_group(weight.zeros),
        bias,
        input_scale,
        None if weight.input_order is None else weight.input_order.int(),
    )


def dequantize_rows(matrix: QuantizedMatrix, rows: slice | Tensor) -> Tensor:
    """In float32, with the columns in the order of `input_order`."""
    form, codes = matrix.form, matrix.codes[:, rows]
    codes = codes if form.fp8_inputs else _deinterleave(codes, form.code_bits)
    codes = codes.transpose(0, 1).flatten(1)[:, : form.inputs * form.code_bits // 8]

    def by_row(by_group: Tensor) -> Tensor:
        return by_group.T[: matrix.rows][rows].contiguous()

    zeros = None if matrix.zeros is None else by_row(matrix.zeros)
    weight = QuantizedWeight(
        form.kind, codes.contiguous(), by_row(matrix.scales), form.group_size, zeros
    )
    return weight.dequantize()


def _form(weight: QuantizedWeight, dtype: torch.dtype, gpu: Architecture) -> QuantizedForm:
    inputs, is_float32 = weight.shape[1], dtype == torch.float32
    is_grouped = weight.group_size < inputs
    fits = not is_grouped or weight.group_size % _FP8_INSTRUCTION_INPUTS == 0
    fp8_inputs = weight.fp8_inputs and fits and gpu.has_fp8 and not is_float32
    if fp8_inputs:
        run_inputs = math.gcd(_FP8_RUN_INPUTS, weight.group_size) if is_grouped else _FP8_RUN_INPUTS
    else:
        run_bytes = _FLOAT32_RUN_BYTES if is_float32 else _RUN_BYTES
        run_inputs = run_bytes if weight.kind == "fp8" else 2 * run_bytes
    group_size = weight.group_size if is_grouped else inputs + -inputs % run_inputs
    return QuantizedForm(weight.kind, inputs, group_size, run_inputs, fp8_inputs)


def _interleave(runs: Tensor, code_bits: int) -> Tensor:
    """Orders each run so that one shift and one mask of a word give two neighbouring inputs.

    A run is cut into as many parts as 16 bits hold codes. The nth 16 bits then hold each part's nth
    code, from the lowest bits up.
    """
    if code_bits == 8:
        return _transposed(runs, (2, -1))
    return pack_nibbles(_transposed(unpack_nibbles(runs), (4, -1)))


def _deinterleave(runs: Tensor, code_bits: int) -> Tensor:
    if code_bits == 8:
        return _transposed(runs, (-1, 2))
    return pack_nibbles(_transposed(unpack_nibbles(runs), (-1, 4)))


def _transposed(runs: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.unflatten(runs, 2, shape).transpose(2, 3).flatten(2)
