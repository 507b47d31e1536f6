"""A layer's dense MLP."""

from typing import Generic

from torch import Tensor

from engine.kernels.interface import Matrix
from engine.models.config import ModelConfig
from engine.models.weights import WeightLoader


class Mlp(Generic[Matrix]):
    def __init__(self, config: ModelConfig, load: WeightLoader[Matrix], layer: int) -> None:
        hidden, inner = config.hidden_size, load.inner_split(config.mlp_size(layer))
        name, bias = config.mlp_name(layer), config.arch.mlp_bias
        self._kernels = load.kernels
        self.activation = config.arch.activation
        self.gate_up = load.gated_matrix(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias
        )
        self.down = load.row_parallel(f"{name}.down_proj", hidden, inner, bias)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        gated = self._kernels.gated_linear(x, self.gate_up, self.activation)
        return self.down.forward(gated, residual)


class Relu2Mlp(Generic[Matrix]):
    """It has no gate, and its activation is the square of ReLU."""

    def __init__(
        self, inner_size: int, hidden_size: int, load: WeightLoader[Matrix], name: str, bias: bool
    ) -> None:
        inner = load.inner_split(inner_size)
        self._kernels = load.kernels
        self._up = load.matrix({f"{name}.up_proj": inner}, hidden_size, bias)
        self.down = load.row_parallel(f"{name}.down_proj", hidden_size, inner, bias)

    def activate(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._up).relu_().square_()

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.down.forward(self.activate(x), residual)
