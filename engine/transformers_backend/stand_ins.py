"""Objects that take the place of a model's matrices, so that torch never multiplies by one."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from wire.errors import StartupError


class MatrixStandIn:
    """Has what a model's code asks of a weight, and refuses the rest by name."""

    def __init__(
        self, name: str, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.name, self.shape, self.dtype, self.device = name, shape, dtype, device

    def multiply(self, x: Tensor) -> Tensor:
        """[..., inputs] to [..., outputs]."""
        raise self.refusal("a product")

    def look_up(self, ids: Tensor) -> Tensor:
        raise self.refusal("an embedding")

    def to(self, *_: Any, **__: Any) -> Self:
        return self

    float = type = contiguous = to

    def refusal(self, use: str) -> StartupError:
        return StartupError(
            f"it uses a matrix in a way that the kernels lack ({self.name}, in {use})"
        )

    def __getitem__(self, index: Any) -> Tensor:
        raise self.refusal("slices")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise self.refusal(f"Tensor.{name}")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        arguments = [*args, *(kwargs or {}).values()]
        matrix: MatrixStandIn = next(x for x in arguments if isinstance(x, MatrixStandIn))
        return matrix.apply(function, arguments)

    def apply(self, function: Callable[..., Any], arguments: list[Any]) -> Tensor:
        x, *others = arguments
        is_weight = not isinstance(x, MatrixStandIn)
        if function is functional.linear and is_weight and len(self.shape) == 2:
            bias: Tensor | None = others[1] if len(others) > 1 else None
            return self.multiply(x) if bias is None else self.multiply(x) + bias
        if function is functional.embedding and is_weight:
            return self.look_up(x)
        raise self.refusal(f"torch.{function.__name__}")
