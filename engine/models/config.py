"""A model's sizes and options, and the memory that its weights and its cache take."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

from engine.models.architecture import ArchitectureOptions
from engine.models.experts_config import ExpertsConfig
from engine.models.rope import Rope
from engine.quantization.config import QuantizationConfig
from kvstore.memory.layout import DTYPE_BYTES, FP8, Layout, PageLayout, Shard
from kvstore.memory.page_ids import FULL, STATE, WINDOW
from wire.keys import pages_for
from wire.settings import Settings

# Version 1 of the stored format has these in every model's identity.
_ALWAYS_NAMED_OPTIONS = ("qkv_bias", "output_bias", "mlp_bias", "head_norm")
_ALWAYS_NAMED_EXPERTS_FIELDS = 6


@dataclass(frozen=True)
class ModelConfig:
    """Everything but the weights that decides a model's output."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_embeddings: bool
    arch: ArchitectureOptions
    rope_parameters: dict[str, Any]
    ropes: dict[str, Rope]  # by the component in which a layer keeps its KV
    max_positions: int
    checkpoint_dtype: str
    quantization: QuantizationConfig | None = None
    source: bytes = dataclasses.field(default=b"", compare=False, repr=False)  # its config.json

    def identity(self) -> str:
        """Stored pages depend on it, so an option at its default is left out."""
        fields, defaults = dataclasses.asdict(self), dataclasses.asdict(ArchitectureOptions())
        for name, value in fields.pop("arch").items():
            if name in _ALWAYS_NAMED_OPTIONS or value != defaults[name]:
                fields[name] = value
        if experts := fields.get("experts"):
            for field in dataclasses.fields(ExpertsConfig)[_ALWAYS_NAMED_EXPERTS_FIELDS:]:
                if experts[field.name] == field.default:
                    del experts[field.name]
        # The computed RoPE values may differ in their last bit from one CPU to another.
        del fields["ropes"], fields["source"], fields["quantization"]
        if quantization := self.quantization and self.quantization.identity():
            fields["quantization"] = quantization
        return json.dumps(fields | {"rope_frequencies": [], "rope_scale": 1.0}, sort_keys=True)

    @property
    def layer_components(self) -> list[str]:
        """The component of the cache that each layer uses."""
        others = dict.fromkeys(self.arch.window_layers, WINDOW)
        others |= dict.fromkeys(self.arch.state_layers, STATE)
        return [others.get(layer, FULL) for layer in range(self.layers)]

    def pool_layer(self, layer: int) -> int:
        """A layer's index among those that share its component."""
        components = self.layer_components
        return components[:layer].count(components[layer])

    @property
    def layer_weights(self) -> int:
        """In the matrices of all layers, beside which norms and biases are nothing."""
        return self._layer_weights(ranks=1)

    @property
    def attention_share(self) -> float:
        """The arithmetic of attending to one earlier token, over that of a token's matrices."""
        weights, experts = self.layer_weights, self.arch.experts
        if experts:
            unchosen = experts.experts - experts.experts_per_token
            expert_weights = 3 * experts.inner_size * self.hidden_size
            weights -= len(self.arch.expert_layers) * unchosen * expert_weights
        return 2 * self.layer_components.count(FULL) * self.heads * self.head_dim / weights

    def tp_sizes(self) -> list[int]:
        """The numbers of ranks at which each gets equally many query heads, and their KV heads."""
        return [
            ranks
            for ranks in range(1, self.heads + 1)
            if self.heads % ranks == 0
            and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)
            and (self.arch.delta_net is None or self.arch.delta_net.fits(ranks))
        ]

    def dtype(self, settings: Settings) -> str:
        """That of the weights that are not quantised, and on a GPU of the activations."""
        return self.checkpoint_dtype if settings.dtype == "auto" else settings.dtype

    def weight_bytes(self, dtype: str, ranks: int = 1) -> int:
        """On the rank that holds the most."""
        table = math.ceil(self.vocab_size / ranks) * self.hidden_size
        embeddings = table * (1 if self.tied_embeddings else 2)
        return (self._layer_weights(ranks) + embeddings) * DTYPE_BYTES[dtype]

    def page_layout(self, settings: Settings) -> PageLayout:
        """That of `full`, which has no layers, and so no bytes, if every layer has a window."""
        dtype = FP8 if settings.kv_cache_dtype == "fp8" else self.dtype(settings)
        layers = self.layer_components.count(FULL)
        return PageLayout(self.kv_heads, layers, settings.page_size, self.head_dim, dtype)

    def layouts(self, settings: Settings) -> dict[str, Layout]:
        """By component, in the order of COMPONENTS. `full` is always there."""
        arch, full = self.arch, self.page_layout(settings)
        layouts: dict[str, Layout] = {FULL: full}
        if arch.window_layers:
            layouts[WINDOW] = dataclasses.replace(full, layers=len(arch.window_layers))
        if arch.delta_net:
            layouts[STATE] = arch.delta_net.state_layout(len(arch.state_layers))
        return layouts

    def reach_pages(self, page_size: int) -> dict[str, int]:
        """By hybrid component: how many of a prefix's last pages it needs to resume."""
        reach = {}
        if (window_tokens := self.arch.window_tokens) is not None:
            reach[WINDOW] = max(1, pages_for(window_tokens - 1, page_size))
        if self.arch.state_layers:
            reach[STATE] = 1
        return reach

    def _layer_weights(self, ranks: int) -> int:
        arch, hidden = self.arch, self.hidden_size
        heads, kv_heads = self.heads // ranks, len(Shard(0, ranks).kv_heads(self.kv_heads))
        attention = ((2 + arch.output_gate) * heads + 2 * kv_heads) * self.head_dim * hidden
        mlp = 3 * math.ceil(self.intermediate_size / ranks) * hidden
        recurrent, sparse = len(arch.state_layers), len(arch.expert_layers)
        weights = (self.layers - recurrent) * attention + (self.layers - sparse) * mlp
        if arch.delta_net:
            weights += recurrent * arch.delta_net.layer_weights(hidden, ranks)
        if arch.experts:
            weights += sparse * arch.experts.layer_weights(hidden, ranks)
        return weights
