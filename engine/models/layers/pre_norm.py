"""Llama's layer: a mixer and then an MLP, each after a norm and added to its input."""

from typing import Generic

from torch import Tensor

from engine.kernels.interface import DenseLayer, Matrix
from engine.models.attention import Attention
from engine.models.config import ModelConfig
from engine.models.experts import Experts
from engine.models.layers.base import Norm, build_mixer
from engine.models.mixer import ForwardContext
from engine.models.mlp import Mlp
from engine.models.weights import WeightLoader
from kvstore.memory.page_ids import FULL


class PreNormLayer(Generic[Matrix]):
    def __init__(self, config: ModelConfig, load: WeightLoader[Matrix], layer: int) -> None:
        arch, name = config.arch, config.layer_name(layer)
        self._mixer_norm = Norm(config, load, f"{name}.input_layernorm")
        self._mixer = build_mixer(config, load, layer)
        self._mlp_norm = Norm(config, load, f"{name}.post_attention_layernorm")
        self._mlp: Mlp[Matrix] | Experts[Matrix]
        if arch.experts and layer in arch.expert_layers:
            self._mlp = Experts(arch.experts, config.hidden_size, load, f"{name}.mlp")
        else:
            self._mlp = Mlp(config, load, layer)
        # Its parts, if they are all that it computes, with no other rank's help.
        self.dense: DenseLayer[Matrix] | None = None
        plain = config.layer_components[layer] == FULL and not (arch.sinks or arch.output_gate)
        if plain and load.shard.ranks == 1:
            self.dense = self._dense(config.norm_eps)

    def _dense(self, eps: float) -> DenseLayer[Matrix] | None:
        attention, mlp = self._mixer, self._mlp
        if not (isinstance(attention, Attention) and isinstance(mlp, Mlp)):
            return None
        return DenseLayer(
            attention_norm=self._mixer_norm.weight,
            qkv=attention.qkv,
            head_norm=attention.head_norm,
            output=attention.output.matrix,
            mlp_norm=self._mlp_norm.weight,
            gate_up=mlp.gate_up,
            activation=mlp.activation,
            down=mlp.down.matrix,
            eps=eps,
            key_bias=attention.key_bias,
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = self._mixer.forward(self._mixer_norm.forward(x), x, context)
        return self._mlp.forward(self._mlp_norm.forward(x), x)
