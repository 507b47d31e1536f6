"""Plain transformers, which reads each matrix as it needs it, and so holds only one at a time."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.weight import expanded
from engine.transformers_backend.experts import ExpertsForm
from engine.transformers_backend.findings import Findings
from engine.transformers_backend.skeleton import Skeleton, Slot, is_plain_linear
from engine.transformers_backend.stand_ins import MatrixStandIn
from engine.transformers_backend.tensors import ModelTensors

_ALL = slice(None)


def fill_small_slots(
    skeleton: Skeleton, used: Collection[str], tensors: ModelTensors, device: torch.device
) -> None:
    """All but the matrices, in float32."""
    for name, slot in skeleton.slots.items():
        if not slot.is_matrix:
            tensor = tensors.whole(name) if name in used else torch.empty(0, device=device)
            slot.fill(tensor.to(slot.blank.dtype))


def reference_logits(
    skeleton: Skeleton, found: Findings, tensors: ModelTensors, token_ids: Tensor
) -> Tensor:
    """[tokens, vocabulary], in float32, by the model's eager attention. It spoils the skeleton."""
    fill_small_slots(skeleton, found.used_slots, tensors, token_ids.device)
    for slot in skeleton.slots.values():
        if slot.is_matrix:
            form = found.experts.get(slot.module_name)
            slot.fill(_StreamedMatrix(slot, tensors, form, token_ids.device))
            if is_plain_linear(slot.module):
                linear = partial(
                    functional.linear, weight=slot.module.weight, bias=slot.module.bias
                )
                slot.module.forward = linear
    logits: Tensor = skeleton.model(input_ids=token_ids[None], use_cache=False).logits
    return logits[0].float()


class _StreamedMatrix(MatrixStandIn):
    def __init__(
        self, slot: Slot, tensors: ModelTensors, form: ExpertsForm | None, device: torch.device
    ) -> None:
        super().__init__(slot.name, slot.blank.shape, torch.float32, device)
        self._tensors, self._form = tensors, form

    def multiply(self, x: Tensor) -> Tensor:
        return x @ expanded(self._tensors.matrix(self.name)).float().T

    def look_up(self, ids: Tensor) -> Tensor:
        return expanded(self._tensors.matrix(self.name))[ids].float()

    def __getitem__(self, index: Any) -> Tensor:
        """One expert's matrix, or its bias."""
        assert self._form
        if len(self.shape) == 2:
            return self._tensors.expert_bias(self.name, int(index))
        is_transposed = self._form.is_transposed
        rows = self.shape[2 if is_transposed else 1]
        step = rows // self._tensors.expert_parts(self.name)
        read = partial(self._tensors.expert_matrix, self.name, int(index), is_transposed)
        parts = [read(slice(at, at + step), _ALL) for at in range(0, rows, step)]
        matrix = torch.cat([expanded(part).float() for part in parts])
        return matrix.T if is_transposed else matrix

    def apply(self, function: Callable[..., Any], arguments: list[Any]) -> Tensor:
        if function is torch.bmm:  # of each expert, as in Llama 4
            return torch.stack([x @ self[index] for index, x in enumerate(arguments[0])])
        return super().apply(function, arguments)
