"""A layer's dense, gated MLP."""

from typing import Generic

from torch import Tensor

from engine.kernels.interface import Matrix
from engine.models.config import ModelConfig
from engine.models.weights import WeightLoader


class Mlp(Generic[Matrix]):
    def __init__(self, config: ModelConfig, load: WeightLoader[Matrix], name: str) -> None:
        hidden, inner = config.hidden_size, load.inner_split(config.intermediate_size)
        bias = config.arch.mlp_bias
        self._kernels = load.kernels
        self.activation = config.arch.activation
        self.gate_up = load.gated_matrix(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias
        )
        self.down = load.row_parallel(f"{name}.down_proj", hidden, inner, bias)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        gated = self._kernels.gated_linear(x, self.gate_up, self.activation)
        return self.down.forward(gated, residual)
