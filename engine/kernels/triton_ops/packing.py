"""A matrix in the form that the Triton kernels multiply, alone or in a stack of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.kernels.plain import PlainMatrix
from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.quantized.matrix import QuantizedMatrix, pack_quantized
from engine.kernels.weight import QuantizedWeight, Weight

TritonMatrix = PlainMatrix | QuantizedMatrix


def pack(
    weight: Weight, bias: Tensor | None, dtype: torch.dtype, gpu: Architecture
) -> TritonMatrix:
    """For activations of `dtype`."""
    if isinstance(weight, QuantizedWeight):
        return pack_quantized(weight, bias, dtype, gpu)
    return PlainMatrix(weight.to(dtype).contiguous(), bias)


def room_for(experts: int, like: TritonMatrix) -> TritonMatrix:
    return _with_tensors(like, lambda tensor: tensor.new_empty(experts, *tensor.shape))


def of_expert(stack: TritonMatrix, expert: int) -> TritonMatrix:
    return _with_tensors(stack, lambda tensor: tensor[expert])


def copy_into(stack: TritonMatrix, expert: int, matrix: TritonMatrix) -> None:
    def layout(matrix: TritonMatrix) -> list[object]:
        return [(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in matrix]

    room = of_expert(stack, expert)
    if layout(room) != layout(matrix):
        raise ValueError(f"expected expert {expert} to be shaped and quantised as the first is")
    for target, source in zip(room, matrix, strict=True):
        if isinstance(target, Tensor) and isinstance(source, Tensor):
            target.copy_(source)


def _with_tensors(matrix: TritonMatrix, change: Callable[[Tensor], Tensor]) -> TritonMatrix:
    fields: list[Any] = [change(each) if isinstance(each, Tensor) else each for each in matrix]
    return type(matrix)(*fields)
