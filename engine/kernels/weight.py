"""A weight matrix as the kernels are given it: in floats, or quantised in any format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

INT4_MIDDLE = 8


@dataclass(frozen=True)
class QuantizedWeight:
    """[outputs, inputs], in which each row's groups of inputs share a scale.

    A weight is its code's value times its scale, in float32. Each row stands alone, so rows can be
    picked and stacked. All tensors are contiguous.
    """

    # fp8: a code is a float8_e4m3fn, never NaN. int4: its value is the code minus its zero.
    # mxfp4: it is a 4-bit float, and scales are powers of two.
    kind: Literal["fp8", "int4", "mxfp4"]
    # uint8. [outputs, inputs] for fp8; otherwise two to a byte, the even input in the low bits.
    codes: Tensor
    # [outputs, groups], in the float type that holds the checkpoint's exactly. bfloat16 for mxfp4.
    scales: Tensor
    # The last group may be shorter. With several groups, it is a multiple of 8.
    group_size: int
    # uint8, shaped as `scales`, from 0 to 16. None for INT4_MIDDLE, and for the other kinds.
    zeros: Tensor | None = None
    # Whether the checkpoint was made for inputs in FP8 too, which a GPU may then multiply as such.
    fp8_inputs: bool = False
    # Their fixed scale. None to scale each group of each token's inputs by its largest.
    input_scale: float | None = None
    # int64 [inputs]: the element of x that each column multiplies. None for the same number.
    input_order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        outputs, row_bytes = self.codes.shape
        return outputs, row_bytes * (1 if self.kind == "fp8" else 2)

    def dequantize(self) -> Tensor:
        """In float32. Its columns are in the order of `codes`, whatever `input_order` says."""
        inputs = self.shape[1]

        def by_input(by_group: Tensor) -> Tensor:
            return by_group.float().repeat_interleave(self.group_size, 1)[:, :inputs]

        if self.kind == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float() * by_input(self.scales)
        nibbles = unpack_nibbles(self.codes)
        if self.kind == "mxfp4":
            # 0, 0.5, 1, 1.5, 2, 3, 4 and 6, by a code's low three bits. The fourth is the sign.
            # They are computed, because a CUDA graph cannot copy a table from the host.
            low = torch.arange(8, device=nibbles.device)
            magnitudes = torch.stack([low / 2, low - 2, 2 * low - 8]).amax(0)
            values = torch.cat([magnitudes, -magnitudes])[nibbles.int()]
        else:
            values = nibbles.float() - (INT4_MIDDLE if self.zeros is None else by_input(self.zeros))
        return values * by_input(self.scales)


Weight = Tensor | QuantizedWeight


def unpack_nibbles(packed: Tensor) -> Tensor:
    """The 4-bit fields of the last dimension's bytes or words, from the lowest, as uint8."""
    shape = (*packed.shape[:-1], packed.shape[-1] * packed.element_size())
    as_bytes = packed.contiguous().flatten().view(torch.uint8).view(shape)
    return torch.stack([as_bytes & 15, as_bytes >> 4], -1).flatten(-2)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def expanded(weight: Weight) -> Tensor:
    """In floats, with its columns in the order of the inputs."""
    if isinstance(weight, Tensor):
        return weight
    floats, order = weight.dequantize(), weight.input_order
    return floats if order is None else torch.empty_like(floats).index_copy_(1, order, floats)


def select_rows(weight: Weight, rows: Tensor) -> Weight:
    """`rows` is int64, on any device."""
    if isinstance(weight, Tensor):
        return weight[rows]
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return replace(weight, codes=weight.codes[rows], scales=weight.scales[rows], zeros=zeros)


def can_stack(weights: Sequence[Weight]) -> bool:
    """Whether one product can serve them all, in the forms that they have."""

    def form(weight: Weight) -> object:
        if isinstance(weight, Tensor):
            return None
        order = None if weight.input_order is None else weight.input_order.tolist()
        return weight.kind, weight.group_size, weight.zeros is None, weight.fp8_inputs, order

    return all(form(weight) == form(weights[0]) for weight in weights[1:])


def stack_rows(weights: Sequence[Weight]) -> Weight:
    """They must pass `can_stack`."""
    if not can_stack(weights):
        raise ValueError("expected weights that are quantised alike")
    if not (parts := [weight for weight in weights if isinstance(weight, QuantizedWeight)]):
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
        # The largest clips none of the inputs that another would not.
        input_scale=max((part.input_scale for part in parts if part.input_scale), default=None),
    )
