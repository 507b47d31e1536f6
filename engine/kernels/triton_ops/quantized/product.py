"""One tile of a product with a quantised matrix, for dense layers and experts alike.

The weights are the left operand, which tensor cores take from registers, and which leaves the
tokens free to be as few as 16. Every tiling sums the same runs in the same order.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.quantized.inputs import prepare_inputs
from engine.kernels.triton_ops.quantized.matrix import QuantizedMatrix
from engine.kernels.weight import INT4_MIDDLE

_INT4_MIDDLE = tl.constexpr(INT4_MIDDLE)


def operands(
    x: Tensor, matrix: QuantizedMatrix, chosen: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor | None]:
    """The first arguments of `multiply`, from those of `prepare_inputs`."""
    codes = matrix.codes.view(torch.float8_e4m3fn if matrix.form.fp8_inputs else torch.uint16)
    return *prepare_inputs(x, matrix, chosen), codes, matrix.scales, matrix.zeros


def constants(matrix: QuantizedMatrix, gpu: Architecture) -> dict[str, Any]:
    """The last arguments of `multiply`, and the compiler's options."""
    form = matrix.form
    return {
        "KIND": form.kind,
        "ROWS": matrix.rows,
        "INPUTS": form.padded_inputs if form.fp8_inputs else form.inputs,
        "GROUP_INPUTS": form.group_size,
        "RUN_INPUTS": form.run_inputs,
        "SCALE_INPUTS": math.gcd(form.run_inputs, form.group_size),
        # Or each tiling might fuse other multiplications and additions.
        "enable_fp_fusion": False,
        # Or Blackwell's assembler spills a few, to fit one more program on a multiprocessor.
        "maxnreg": 255 if gpu.capability >= 100 else None,
    }


@triton.jit
def multiply(
    x, x_scales, codes, scales, zeros, expert, rows, tokens, real,
    KIND: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr, GROUP_INPUTS: tl.constexpr,
    RUN_INPUTS: tl.constexpr, SCALE_INPUTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Returns float32 [tokens, rows]. Every row exists, and so does each token that is `real`.

    Each stretch of SCALE_INPUTS lies in one run and in one group.
    """
    RUNS: tl.constexpr = (INPUTS + RUN_INPUTS - 1) // RUN_INPUTS
    GROUPS: tl.constexpr = (INPUTS + GROUP_INPUTS - 1) // GROUP_INPUTS
    PADDED_ROWS: tl.constexpr = (ROWS + 3) // 4 * 4
    # An element of `codes` is one FP8 number, or 16 bits that hold a code of each part of a run.
    PARTS: tl.constexpr = 1 if x_scales is not None else 2 if KIND == "fp8" else 4
    PART_INPUTS: tl.constexpr = RUN_INPUTS // PARTS
    scales += expert * (GROUPS * PADDED_ROWS)
    if zeros is not None:
        zeros += expert * (GROUPS * PADDED_ROWS)
    codes += expert * (RUNS * ROWS * PART_INPUTS)
    columns = tl.arange(0, PART_INPUTS)[None, :]
    codes_at = codes + rows[:, None] * PART_INPUTS + columns
    x_at = x + tokens.to(tl.int64)[:, None] * INPUTS + columns

    sums = tl.zeros([rows.shape[0], tokens.shape[0]], tl.float32)
    # With stages of its own, a loop also prefetches what no tensor core reads.
    for run in tl.range(RUNS, num_stages=STAGES):
        run_codes = tl.load(codes_at + tl.cast(run, tl.int64) * (ROWS * PART_INPUTS))
        for part in tl.static_range(PARTS):
            first = run * RUN_INPUTS + part * PART_INPUTS
            inside = real[:, None]
            if INPUTS % RUN_INPUTS != 0:
                inside &= columns < INPUTS - first
            xs = tl.trans(tl.load(x_at + first, mask=inside, other=0.0))
            if x_scales is not None:
                group = 0 if GROUPS == 1 else first // GROUP_INPUTS
                # FP8 tensor cores keep about 14 bits of a sum, so they get only a run to add up.
                own = tl.dot(run_codes, xs)
                if GROUPS > 1:
                    token_scales = tl.load(x_scales + tokens * GROUPS + group, mask=real, other=0.0)
                    own *= token_scales[None, :]
                run_scales = _load_by_words(scales + group * PADDED_ROWS, rows).to(tl.float32)
                sums = tl.fma(own, tl.broadcast_to(run_scales[:, None], own.shape), sums)
            else:
                if part * PART_INPUTS % SCALE_INPUTS == 0:
                    zero = None
                    if zeros is not None:
                        zero = _by_input(
                            zeros, rows, first,
                            PADDED_ROWS, GROUPS, GROUP_INPUTS, PART_INPUTS, SCALE_INPUTS,
                        )  # fmt: skip
                    if GROUPS > 1:
                        scale = _by_input(
                            scales, rows, first,
                            PADDED_ROWS, GROUPS, GROUP_INPUTS, PART_INPUTS, SCALE_INPUTS,
                        )  # fmt: skip
                weights = _expand(run_codes, part, zero, KIND, xs.dtype)
                if GROUPS > 1:
                    if scale.dtype == xs.dtype:
                        weights *= scale
                    else:
                        weights = weights.to(tl.float32) * scale.to(tl.float32)
                sums = tl.dot(weights.to(xs.dtype), xs, sums, input_precision="ieee")

    if GROUPS == 1:
        if x_scales is not None:
            sums *= tl.load(x_scales + tokens, mask=real, other=0.0)[None, :]
        else:
            sums *= tl.load(scales + rows).to(tl.float32)[:, None]
    return tl.trans(sums)


@triton.jit
def _load_by_words(source, rows):
    """source[rows]. A load of less than a word cannot be prefetched."""
    BITS: tl.constexpr = source.dtype.element_ty.primitive_bitwidth
    words = tl.load(source.to(tl.pointer_type(tl.int32)) + rows // (32 // BITS))
    bits = words >> (rows % (32 // BITS) * BITS)
    if BITS == 8:
        bits = bits.to(tl.uint8)
    elif BITS == 16:
        bits = bits.to(tl.int16)
    return bits.to(source.dtype.element_ty, bitcast=True)


@triton.jit
def _by_input(
    by_group, rows, first, PADDED_ROWS: tl.constexpr, GROUPS: tl.constexpr,
    GROUP_INPUTS: tl.constexpr, PART_INPUTS: tl.constexpr, SCALE_INPUTS: tl.constexpr,
):  # fmt: skip
    """The scales or zeros of the part that begins at input `first`: [rows, its inputs or 1]."""
    for offset in tl.static_range(0, PART_INPUTS, SCALE_INPUTS):
        group = tl.minimum((first + offset) // GROUP_INPUTS, GROUPS - 1)
        own = _load_by_words(by_group + group * PADDED_ROWS, rows)[:, None]
        if offset == 0:
            values = own
        else:
            values = tl.where(tl.arange(0, PART_INPUTS)[None, :] < offset, values, own)
    return values


@triton.jit
def _expand(codes, PART: tl.constexpr, zero, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """The exact values of one part's codes, in 16 bits.

    It only moves bits. Conversions are slower, and sm_80 has none from FP8.
    """
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    MANTISSA_BITS: tl.constexpr = 7 if DTYPE.is_bf16() else 10
    BIAS: tl.constexpr = 127 if DTYPE.is_bf16() else 15
    CODE_BITS: tl.constexpr = 8 if KIND == "fp8" else 4
    if KIND == "int4":
        # The mantissa of this power of two counts in ones.
        OFFSET: tl.constexpr = (BIAS + MANTISSA_BITS) << MANTISSA_BITS
        values = (codes >> PART * CODE_BITS & 15 | OFFSET).to(HALF, bitcast=True)
        if zero is None:
            zero = tl.full([1, 1], _INT4_MIDDLE, tl.uint8)
        values -= (zero.to(tl.uint16) | OFFSET).to(HALF, bitcast=True)
    else:
        CODE_MANTISSA_BITS: tl.constexpr = 3 if KIND == "fp8" else 1
        CODE_BIAS: tl.constexpr = 7 if KIND == "fp8" else 1
        # A code's exponent goes to the low end of the half's, so subnormals stay subnormal.
        LOWEST_BIT: tl.constexpr = MANTISSA_BITS - CODE_MANTISSA_BITS
        MAGNITUDE: tl.constexpr = ((1 << CODE_BITS - 1) - 1) << LOWEST_BIT
        at_top = codes << 16 - (PART + 1) * CODE_BITS
        magnitudes = at_top >> 16 - CODE_BITS - LOWEST_BIT & MAGNITUDE
        values = (at_top & 0x8000 | magnitudes).to(HALF, bitcast=True)
        REBIAS: tl.constexpr = (2 * BIAS - CODE_BIAS) << MANTISSA_BITS
        values *= tl.full([1, 1], REBIAS, tl.uint16).to(HALF, bitcast=True)
    return values
