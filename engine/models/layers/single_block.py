"""Nemotron-H's layer: one norm, and then a mixer, an MLP or experts."""

from typing import Generic

from torch import Tensor

from engine.kernels.interface import Matrix
from engine.models.config import ModelConfig
from engine.models.experts import LatentExperts
from engine.models.layers.base import Layer, Norm, build_mixer
from engine.models.mixer import ForwardContext
from engine.models.mlp import Relu2Mlp
from engine.models.weights import WeightLoader


def single_block_layer(config: ModelConfig, load: WeightLoader[Matrix], layer: int) -> Layer:
    return (_MlpLayer if layer in config.arch.mlp_layers else _MixerLayer)(config, load, layer)


class _MixerLayer(Generic[Matrix]):
    def __init__(self, config: ModelConfig, load: WeightLoader[Matrix], layer: int) -> None:
        self._norm = Norm(config, load, f"{config.layer_name(layer)}.norm")
        self._mixer = build_mixer(config, load, layer)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._mixer.forward(self._norm.forward(x), x, context)


class _MlpLayer(Generic[Matrix]):
    def __init__(self, config: ModelConfig, load: WeightLoader[Matrix], layer: int) -> None:
        arch, hidden, name = config.arch, config.hidden_size, config.mlp_name(layer)
        self._norm = Norm(config, load, f"{config.layer_name(layer)}.norm")
        self._mlp: Relu2Mlp[Matrix] | LatentExperts[Matrix]
        if arch.experts and layer in arch.expert_layers:
            self._mlp = LatentExperts(arch.experts, hidden, load, name)
        else:
            self._mlp = Relu2Mlp(config.intermediate_size, hidden, load, name, arch.mlp_bias)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._mlp.forward(self._norm.forward(x), x)
