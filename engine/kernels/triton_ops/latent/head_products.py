"""Multiplies each head by its own matrix. There is one tiling, so no batch changes a sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_TOKENS = 64


def multiply_heads(x: Tensor, matrices: Tensor) -> Tensor:
    heads, outputs, inputs = matrices.shape
    out = x.new_empty(len(x), heads, outputs)
    block = 32 if x.dtype == torch.float32 else 64
    grid = triton.cdiv(outputs, block), triton.cdiv(len(x), _BLOCK_TOKENS), heads
    _multiply_heads_kernel[grid](
        out, x, matrices, len(x), HEADS=heads, OUTPUTS=outputs, INPUTS=inputs,
        BLOCK_TOKENS=_BLOCK_TOKENS, BLOCK=block, num_warps=4, num_stages=4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _multiply_heads_kernel(
    out, x, matrices, tokens,
    HEADS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(2)
    outputs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = (tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    vectors = places.to(tl.int64) * HEADS + head
    rows = outputs[:, None]
    sums = tl.zeros([BLOCK_TOKENS, BLOCK], tl.float32)
    for first in range(0, INPUTS, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        inside = columns < INPUTS
        xs = tl.load(x + vectors * INPUTS + columns, mask=(places < tokens) & inside, other=0.0)
        weights_at = matrices + (head * OUTPUTS + rows) * INPUTS + columns
        weights = tl.load(weights_at, mask=(rows < OUTPUTS) & inside, other=0.0)
        sums = tl.dot(xs, tl.trans(weights), sums, input_precision="ieee")
    stored = (places < tokens) & (outputs < OUTPUTS)[None, :]
    tl.store(out + vectors * OUTPUTS + outputs[None, :], sums.to(out.dtype.element_ty), mask=stored)
