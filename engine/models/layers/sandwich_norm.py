"""Gemma's layer, in which each block's output is normalised too before it is added."""

from typing import Generic

from torch import Tensor

from engine.kernels.interface import Matrix
from engine.kernels.sigmoid import times_gelu
from engine.models.config import ModelConfig
from engine.models.experts import RoutedExperts
from engine.models.experts_config import ExpertsConfig
from engine.models.layers.base import Norm, build_mixer
from engine.models.mixer import ForwardContext
from engine.models.mlp import Mlp
from engine.models.parallel import Split
from engine.models.routers import SoftmaxRouter
from engine.models.weights import WeightLoader


class SandwichNormLayer(Generic[Matrix]):
    def __init__(self, config: ModelConfig, load: WeightLoader[Matrix], layer: int) -> None:
        arch, name = config.arch, config.layer_name(layer)
        self._before_mixer = Norm(config, load, f"{name}.input_layernorm")
        self._mixer = build_mixer(config, load, layer)
        self._after_mixer = Norm(config, load, f"{name}.post_attention_layernorm")
        self._before_mlp = Norm(config, load, f"{name}.pre_feedforward_layernorm")
        self._mlp = Mlp(config, load, layer)
        self._after_mlp = Norm(config, load, f"{name}.post_feedforward_layernorm")
        self._experts = None
        if arch.experts and layer in arch.expert_layers:
            self._experts = _ExpertsBesideMlp(config, arch.experts, load, name)
        self._layer_input = _LayerInput(config, load, layer) if arch.layer_input_size else None
        self._scale = None
        if arch.layer_scalars:
            self._scale = load.checkpoint.take(f"{name}.layer_scalar", (1,)).float()

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        mixed = self._mixer.forward(self._before_mixer.forward(x), None, context)
        x = self._after_mixer.forward(mixed).add_(x)
        out = self._mlp.forward(self._before_mlp.forward(x), None)
        if self._experts:
            out = self._experts.forward(x, out)
        x = self._after_mlp.forward(out).add_(x)
        if self._layer_input:
            x = self._layer_input.forward(x, context).add_(x)
        return x if self._scale is None else x.mul_(self._scale)


class _ExpertsBesideMlp(Generic[Matrix]):
    def __init__(
        self, config: ModelConfig, experts: ExpertsConfig, load: WeightLoader[Matrix], name: str
    ) -> None:
        hidden, take = config.hidden_size, load.checkpoint.take
        self._kernels = load.kernels
        self._collectives = load.collectives
        self._eps = config.norm_eps
        self._router_norm = take(f"{name}.router.scale", (hidden,)).float() * hidden**-0.5
        self._router = SoftmaxRouter(experts, hidden, load, f"{name}.router.proj")
        self._expert_scales = take(f"{name}.router.per_expert_scale", (experts.experts,)).float()
        self._before = Norm(config, load, f"{name}.pre_feedforward_layernorm_2")
        self._experts = RoutedExperts(experts, hidden, load, f"{name}.experts")
        self._after = Norm(config, load, f"{name}.post_feedforward_layernorm_2")
        self._after_mlp = Norm(config, load, f"{name}.post_feedforward_layernorm_1")

    def forward(self, x: Tensor, mlp_output: Tensor) -> Tensor:
        chosen, shares = self._router.route(self._kernels.rms_norm(x, self._router_norm, self._eps))
        shares = shares * self._expert_scales[chosen]
        part = self._experts.forward(self._before.forward(x), chosen, shares)
        whole = self._collectives.sum(part)
        return self._after.forward(whole).add_(self._after_mlp.forward(mlp_output))


class _LayerInput(Generic[Matrix]):
    """Gates the layer's own embedding of a token. It is small, so every rank computes it all."""

    def __init__(self, config: ModelConfig, load: WeightLoader[Matrix], layer: int) -> None:
        name = config.layer_name(layer)
        hidden, size = config.hidden_size, config.arch.layer_input_size
        self._kernels = load.kernels
        self._layer = layer
        self._gate = load.matrix({f"{name}.per_layer_input_gate": Split.whole(size)}, hidden, False)
        self._output = load.matrix(
            {f"{name}.per_layer_projection": Split.whole(hidden)}, size, False
        )
        self._norm = Norm(config, load, f"{name}.post_per_layer_input_norm")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.layer_inputs is not None
        linear = self._kernels.linear
        gated = times_gelu(context.layer_inputs[:, self._layer], linear(x, self._gate))
        return self._norm.forward(linear(gated, self._output))
