"""An FP8 pool, as engine/kernels/fp8_kv.py describes it, on cards with and without that type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import fp8_kv
from engine.kernels.triton_ops.architecture import Architecture

_LARGEST = tl.constexpr(fp8_kv.LARGEST)


def readable(pool: Tensor, gpu: Architecture) -> Tensor:
    """Before sm_89, Triton refuses a pointer to FP8."""
    return pool if gpu.has_fp8 else as_bytes(pool)


def as_bytes(pool: Tensor) -> Tensor:
    """Any other pool than one of FP8 stays as it is."""
    return pool.view(torch.uint8) if pool.dtype == fp8_kv.DTYPE else pool


@triton.jit
def widen(stored, dtype: tl.constexpr):
    """Exact. Moved one bit down, an FP8's bits are those of a float16 that is 256 times smaller."""
    if stored.dtype == tl.uint8:
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        stored = bits.to(tl.float16, bitcast=True) * 256
    return stored.to(dtype)


@triton.jit
def narrow(x):
    """The bytes of float32s, rounded to nearest even. They saturate, and a NaN does too."""
    size = tl.where(tl.abs(x) < _LARGEST, tl.abs(x), _LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    # Twenty bits of the mantissa go, and the exponent's bias falls from 127 to 7.
    normal = ((bits + ((bits >> 20) & 1) + 0x7FFFF) >> 20) - (120 << 3)
    # The last bit of 2 ** 14 is worth the least subnormal.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def spread(low, high, HALF: tl.constexpr, STAGES: tl.constexpr, SCALE: tl.constexpr):
    """Takes and returns the halves of heads, [head, element], which may be padded."""
    for _ in range(STAGES):
        whole = tl.interleave(low + high, low - high)
        if low.shape[1] == HALF:
            low, high = tl.split(tl.permute(tl.reshape(whole, [low.shape[0], 2, HALF]), 0, 2, 1))
        else:  # slower, above all to compile
            places = tl.broadcast_to(tl.arange(0, low.shape[1])[None, :], low.shape)
            low, high = tl.gather(whole, places, 1), tl.gather(whole, places + HALF, 1)
    return low * SCALE, high * SCALE
