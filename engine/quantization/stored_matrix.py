"""A quantised matrix in a checkpoint, whatever its layout, from which a rank cuts its part."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.kernels.weight import QuantizedWeight, pack_nibbles, unpack_nibbles
from engine.quantization.scheme import WORD_CODES, Scheme
from wire.errors import StartupError


@dataclass(frozen=True)
class StoredMatrix:
    name: str
    shape: tuple[int, int]
    scheme: Scheme
    # Reads some outputs' codes for some inputs, as `QuantizedWeight` holds them. For 4-bit codes,
    # the inputs start at a multiple of WORD_CODES.
    read_codes: Callable[[slice, slice], Tensor]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None
    input_scale: float | None = None
    # [inputs]: the group of each, if the checkpoint says.
    groups: Tensor | None = None

    def part(self, outputs: slice, inputs: slice) -> QuantizedWeight:
        outputs = slice(*outputs.indices(self.shape[0])[:2])
        start, stop, _ = inputs.indices(self.shape[1])
        stored_size = self.scheme.group_size or self.shape[1]
        is_one_group = start // stored_size == (stop - 1) // stored_size
        # A part that starts inside a group gets finer groups, which repeat the scales.
        size = stop - start if is_one_group else math.gcd(stored_size, start)
        is_packed = self.scheme.kind != "fp8"
        if start == stop or (start % WORD_CODES and (is_packed or not is_one_group)):
            raise StartupError(
                f"the {self.shape[1]} inputs of {self.name} are quantised {WORD_CODES} at a time, "
                f"so a rank cannot start at input {start}; use fewer ranks"
            )
        if is_packed and stop % 2:
            raise StartupError(f"{self.name} has an odd number of inputs, which 4 bits cannot fill")
        held = torch.arange(start, stop, size, device=self.scales.device) // stored_size
        weight = QuantizedWeight(
            self.scheme.kind,
            self.read_codes(outputs, slice(start, stop)).contiguous(),
            self.scales[outputs][:, held].contiguous(),
            size,
            None if self.zeros is None else self.zeros[outputs][:, held].contiguous(),
            self.scheme.fp8_inputs,
            self.input_scale,
        )
        if not weight.scales.isfinite().all():
            raise damaged(self.name, "a scale that is not finite")
        return self._sorted_by_group(weight, stored_size)

    def _sorted_by_group(self, weight: QuantizedWeight, group_size: int) -> QuantizedWeight:
        if self.groups is None:
            return weight
        in_order = torch.arange(self.shape[1], device=self.groups.device) // group_size
        groups, order = self.groups.long().sort(stable=True)
        if not torch.equal(groups, in_order):
            raise damaged(self.name, f"a g_idx whose groups do not hold {group_size} inputs each")
        if not self.scheme.act_order and torch.equal(self.groups.long(), in_order):
            return weight
        if weight.shape[1] < self.shape[1]:
            raise StartupError(
                f"the groups of {self.name} are scattered over its inputs by g_idx, so it cannot "
                "be split; use one rank, or a checkpoint without desc_act or actorder"
            )
        codes = pack_nibbles(unpack_nibbles(weight.codes)[:, order])
        return replace(weight, codes=codes, input_order=order)


def damaged(name: str, fault: str) -> StartupError:
    return StartupError(f"{name} is damaged: it has {fault}; download or quantise the model again")
