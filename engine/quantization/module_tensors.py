"""The tensors in which a checkpoint holds one matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from engine.model_loader.checkpoint import Checkpoint, TensorInfo


@dataclass(frozen=True)
class ModuleTensors:
    """Those of a linear module, or one expert's part of those that stack a layer's experts."""

    checkpoint: Checkpoint
    name: str
    shape: tuple[int, int]  # [outputs, inputs]
    # The expert's index, and how many there are.
    in_stack: tuple[int, int] | None = None
    # Whether a stack of floats or of FP8 goes by input. The packed layouts have their own order.
    transposed: bool = False

    def __contains__(self, tensor: str) -> bool:
        return self.info(tensor) is not None

    def full_name(self, tensor: str) -> str:
        """A stack is a tensor and no module, so down_proj's weight_scale is down_proj_scale."""
        if self.in_stack is None:
            return f"{self.name}.{tensor}"
        return self.name + f"_{tensor}".removeprefix("_weight")

    def info(self, tensor: str) -> TensorInfo | None:
        info = self.checkpoint.info(self.full_name(tensor))
        return info._replace(shape=info.shape[1:]) if info and self.in_stack else info

    def read(
        self, tensor: str, shape: tuple[int, ...], types: Sequence[str], *part: slice
    ) -> Tensor:
        name = self.full_name(tensor)
        if self.in_stack is None:
            return self.checkpoint.read(name, shape, types, part)
        index, count = self.in_stack
        return self.checkpoint.read(name, (count, *shape), types, (slice(index, index + 1), *part))[
            0
        ]

    def read_by_output(
        self, tensor: str, shape: tuple[int, ...], types: Sequence[str], *part: slice
    ) -> Tensor:
        """`shape`, `part` and the result go by output, however the tensor is stored."""
        if not self.transposed:
            return self.read(tensor, shape, types, *part)
        return self.read(tensor, shape[::-1], types, *part[::-1]).T.contiguous()

    def first_of(self, *tensors: str) -> str:
        """The last if it has none, so that reading reports that one as missing."""
        return next((tensor for tensor in tensors if tensor in self), tensors[-1])
