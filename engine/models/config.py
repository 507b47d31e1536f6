"""Reads a model's config.json, and refuses by name what the engine cannot compute.

transformers is imported late. That takes longer than all the rest of a rank's start, and a rank
that is given the config does without it.
"""

import dataclasses
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.model_loader.weight_files import refuse_adapter
from engine.models.architecture import ArchitectureOptions
from engine.models.families.options import FULL_ATTENTION, SLIDING_ATTENTION, require
from engine.models.families.registry import FAMILIES, Family
from engine.models.rope import Rope, read_rope
from kvstore.memory.layout import DTYPE_BYTES, Layout, PageLayout, Shard
from kvstore.memory.page_ids import FULL, STATE, WINDOW
from wire.errors import StartupError
from wire.keys import pages_for

_ATTENTION_TYPES = {FULL: FULL_ATTENTION, WINDOW: SLIDING_ATTENTION}
# Version 1 of the stored format has these in every model's identity.
_ALWAYS_NAMED_OPTIONS = ("qkv_bias", "output_bias", "mlp_bias", "head_norm")
# Their weights were not trained to write text, even where they include a head that could.
_OTHER_TASKS = re.compile(r"For(\w*Classification|QuestionAnswering|\w*RewardModel)")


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
    source: bytes = dataclasses.field(default=b"", compare=False, repr=False)  # its config.json

    def identity(self) -> str:
        """Stored pages depend on it, so an option at its default is left out."""
        fields, defaults = dataclasses.asdict(self), dataclasses.asdict(ArchitectureOptions())
        for name, value in fields.pop("arch").items():
            if name in _ALWAYS_NAMED_OPTIONS or value != defaults[name]:
                fields[name] = value
        # The computed RoPE values may differ in their last bit from one CPU to another.
        del fields["ropes"], fields["source"]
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

    def weight_bytes(self, dtype: str, ranks: int = 1) -> int:
        """On the rank that holds the most."""
        table = math.ceil(self.vocab_size / ranks) * self.hidden_size
        embeddings = table * (1 if self.tied_embeddings else 2)
        return (self._layer_weights(ranks) + embeddings) * DTYPE_BYTES[dtype]

    def page_layout(self, page_size: int, dtype: str) -> PageLayout:
        """That of `full`, which has no layers, and so no bytes, if every layer has a window."""
        dtype = self.checkpoint_dtype if dtype == "auto" else dtype
        layers = self.layer_components.count(FULL)
        return PageLayout(self.kv_heads, layers, page_size, self.head_dim, dtype)

    def layouts(self, page_size: int, dtype: str) -> dict[str, Layout]:
        """By component, in the order of COMPONENTS. `full` is always there."""
        arch, full = self.arch, self.page_layout(page_size, dtype)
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


def read_config(folder: Path, known: ModelConfig | None = None) -> ModelConfig:
    """Returns `known` if that came from an equal file. Another node may hold another revision."""
    file = folder / "config.json"
    try:
        source = file.read_bytes()
    except OSError as error:
        refuse_adapter(folder)
        raise StartupError(f"cannot read {file}: {error}") from error
    if known and known.source == source:
        return known
    family, whole = _load(file)
    _check_quantisation(family, whole)
    hf = whole.get_text_config()
    if hf.is_heterogeneous:
        raise StartupError("per_layer_config is not supported; only layers of one shape are")
    if not getattr(hf, "is_causal", True):
        require(hf, is_causal=True)
    arch = family.read_options(hf)
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    ropes = {
        component: read_rope(hf, layer_type, head_dim, arch.rotary_share)
        for component, layer_type in _ATTENTION_TYPES.items()
        if component == FULL or arch.window_layers
    }
    return ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=hf.intermediate_size,
        layers=hf.num_hidden_layers,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=hf.rms_norm_eps,
        tied_embeddings=whole.tie_word_embeddings,
        arch=arch,
        rope_parameters=hf.rope_parameters,
        ropes=ropes,
        max_positions=ropes[FULL].max_positions,
        checkpoint_dtype=_checkpoint_dtype(whole),
        source=source,
    )


def _load(file: Path) -> tuple[Family, Any]:
    """model_type decides, as in transformers: trainers write any class's name in architectures."""
    from transformers import AutoConfig, PreTrainedConfig

    try:
        raw, _ = PreTrainedConfig.get_config_dict(file.parent)
        model_type = raw.get("model_type")
        architecture = (raw.get("architectures") or [model_type])[0]
        if model_type in FAMILIES and not _OTHER_TASKS.search(architecture):
            return FAMILIES[model_type], AutoConfig.from_pretrained(
                file.parent, trust_remote_code=False
            )
    except Exception as error:  # transformers' validators share no narrower base
        raise StartupError(f"cannot read {file}: {error}") from error
    if model_type is None:
        raise StartupError(f"{file} has no model_type; add one of {', '.join(FAMILIES)}")
    supported = ", ".join(f"{family.architecture} ({name})" for name, family in FAMILIES.items())
    raise StartupError(
        f"architecture {architecture} with model_type {model_type} is not supported; "
        f"these are: {supported}"
    )


def _checkpoint_dtype(hf: Any) -> str:
    if (dtype := str(hf.dtype).removeprefix("torch.")) in DTYPE_BYTES:
        return dtype
    # GPT-OSS's published configs name no type. What is not quantised in them is bfloat16.
    return "bfloat16" if getattr(hf, "quantization_config", None) else "float32"


def _check_quantisation(family: Family, hf: Any) -> None:
    if not (quantisation := getattr(hf, "quantization_config", None)):
        return
    method = quantisation.get("quant_method") if isinstance(quantisation, dict) else quantisation
    if method not in family.quant_methods:
        supported = ", ".join(["16- or 32-bit weights", *family.quant_methods])
        raise StartupError(
            f"checkpoints quantised with {method!r} are not supported for {family.architecture}; "
            f"these are: {supported}"
        )
