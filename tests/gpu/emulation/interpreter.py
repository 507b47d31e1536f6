"""Importing this makes Triton use its interpreter, unless there is a GPU.

Triton reads the setting when a kernel is defined, its own included. Some of transformers' models
import it, so this must come before any test module.
"""

import dataclasses
import os

import numpy as np
import torch

_INSTRUCTION_INPUTS = 16
# NumPy lacks these, so the interpreter holds their bits as integers.
_HELD_AS_BITS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
}


def _values(operand):
    if held := _HELD_AS_BITS.get(operand.dtype.scalar.name):
        return torch.tensor(operand.data).view(held[0]).float().numpy()
    return operand.data


def _rounded(values, dtype):
    """To the nearest, and FP8 saturates."""
    if not (held := _HELD_AS_BITS.get(dtype.name)):
        return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    floats = torch.tensor(values).float()
    floats = floats.clamp(-448, 448) if dtype.is_fp8() else floats
    return interpreter.TensorHandle(floats.to(held[0]).view(held[1]).numpy(), dtype)


def _compute_narrow_floats_as_gpus_do(builder):
    """The interpreter cuts bfloat16 short, misrounds FP8, and adds the bits of both as integers."""
    binary_op = builder.binary_op

    def on_values(self, left, right, op):
        if not left.dtype.scalar.is_bf16():
            return binary_op(self, left, right, op)
        result = op(_values(left), _values(right))
        return _rounded(result, interpreter.tl.int1 if result.dtype == bool else left.dtype.scalar)

    def convert(self, source, dtype, rounding=None):
        return _rounded(_values(source), dtype.scalar)

    builder.binary_op = on_values
    builder.cast_impl = builder.create_fp_to_fp = convert


def _dot_as_tensor_cores_do(builder, a, b, accumulator, *options):
    """Rounds once for every 16 inputs.

    The interpreter's own dot is NumPy's, which rounds equal rows of a tile differently,
    and which multiplies the bits of a bfloat16 as an integer.
    """
    left, right = _values(a).astype(np.float64), _values(b).astype(np.float64)
    total = accumulator.data
    for first in range(0, left.shape[-1], _INSTRUCTION_INPUTS):
        inputs = slice(first, first + _INSTRUCTION_INPUTS)
        total = (total + left[:, inputs] @ right[inputs]).astype(total.dtype)
    return type(accumulator)(total, accumulator.dtype.scalar)


def _speed_up(interpreter):
    """Leaves out two things that take half of its time, and change no result."""
    patch_language, patched_modules = interpreter._patch_lang, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ not in patched_modules:  # it would do so at every call
            patched_modules.add(function.fn.__module__)
            patch_language(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    # It works out every integer sum twice, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    interpreter.InterpreterBuilder.create_dot = _dot_as_tensor_cores_do
    _compute_narrow_floats_as_gpus_do(interpreter.InterpreterBuilder)
    _speed_up(interpreter)
