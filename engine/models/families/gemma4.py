"""Gemma 4: Gemma 3's plan, with larger heads in its full layers. Its sizes differ in the rest."""

import math
from typing import Any

from engine.models.architecture import ArchitectureOptions
from engine.models.experts_config import ExpertsConfig
from engine.models.families.options import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    expert_counts,
    layers_of,
    require,
    size_of,
    window_tokens,
)
from wire.errors import StartupError

_OTHER_MODELS = (
    *("vision_tower.", "audio_tower.", "vision_embedder."),
    *("embed_vision.", "embed_audio."),
)


def gemma4(hf: Any) -> ArchitectureOptions:
    require(hf, hidden_activation="gelu_pytorch_tanh")
    if hf.use_bidirectional_attention != "vision":  # which leaves text causal
        require(hf, use_bidirectional_attention=None)
    windowed, layers = layers_of(hf, SLIDING_ATTENTION), hf.num_hidden_layers
    sharing = tuple(range(layers - hf.num_kv_shared_layers, layers))
    computed = set(hf.layer_types[: max(0, layers - len(sharing))])
    if hf.num_kv_shared_layers < 0 or computed != set(hf.layer_types):
        raise StartupError(
            f"num_kv_shared_layers {hf.num_kv_shared_layers} is not supported; an earlier layer of "
            "each type must compute the KV that they share"
        )
    if layer_input_size := getattr(hf, "hidden_size_per_layer_input", 0) or 0:
        require(hf, vocab_size_per_layer_input=hf.vocab_size)
    experts = None
    if getattr(hf, "enable_moe_block", False):
        counts = expert_counts(hf, "num_experts", "top_k_experts")
        inner_size = size_of(hf, "moe_intermediate_size")
        experts = ExpertsConfig(*counts, inner_size, normalised=True, activation="gelu_tanh")
    return ArchitectureOptions(
        qkv_bias=hf.attention_bias,
        output_bias=hf.attention_bias,
        head_norm=True,
        value_norm=True,
        unscaled_scores=True,
        window_layers=windowed,
        window_tokens=window_tokens(hf, windowed),
        window_heads=heads_of(hf, SLIDING_ATTENTION) if windowed else None,
        keys_as_values=hf.attention_k_eq_v,
        kv_sharing_layers=sharing,
        double_mlp_layers=sharing if hf.use_double_wide_mlp else (),
        experts=experts,
        expert_layers=tuple(range(layers)) if experts else (),
        activation="gelu_tanh",
        embedding_scale=math.sqrt(hf.hidden_size),
        output_norms=True,
        layer_scalars=True,
        layer_input_size=layer_input_size,
        logit_softcap=hf.final_logit_softcapping,
        skipped_prefixes=_OTHER_MODELS,
    )


def heads_of(hf: Any, layer_type: str = FULL_ATTENTION) -> tuple[int, int]:
    """The KV heads and the head size of the layers of a type."""
    layers = [hf.per_layer_config[i] for i, each in enumerate(hf.layer_types) if each == layer_type]
    shapes = {(layer.num_key_value_heads, layer.head_dim) for layer in layers}
    if len(shapes) != 1 or (hf.per_layer_attributes or set()) - {"num_key_value_heads", "head_dim"}:
        raise StartupError(
            "per_layer_config is not supported unless it only gives all layers of a type the same "
            "head_dim and num_key_value_heads"
        )
    return shapes.pop()
