"""What all layers have in common."""

from typing import Generic, Protocol

from torch import Tensor

from engine.kernels.interface import Matrix
from engine.models.attention import Attention
from engine.models.config import ModelConfig
from engine.models.latent.attention import LatentAttention
from engine.models.mixer import ForwardContext, Mixer
from engine.models.weights import WeightLoader


class Layer(Protocol):
    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """May overwrite `x`."""


class Norm(Generic[Matrix]):
    def __init__(self, config: ModelConfig, load: WeightLoader[Matrix], name: str) -> None:
        self._kernels = load.kernels
        self.weight = load.norm(name, config.hidden_size, config.arch.norm_offset)
        self._eps = config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self._eps)


def build_mixer(config: ModelConfig, load: WeightLoader[Matrix], layer: int) -> Mixer:
    name, recurrent = config.mixer_name(layer), config.arch.recurrent
    if recurrent and layer in config.arch.state_layers:
        pool_layer = config.pool_layer(layer)
        return recurrent.build(config.hidden_size, config.norm_eps, load, name, pool_layer)
    return (LatentAttention if config.arch.latent else Attention)(config, load, name, layer)
