"""DeepSeek V3, which Kimi K2 shares, and its sparse successors DeepSeek V3.2 and GLM-5."""

import math
from dataclasses import replace
from typing import Any

from engine.models.architecture import ArchitectureOptions
from engine.models.experts_config import ExpertsConfig
from engine.models.families.options import require, sigmoid_routing, size_of
from engine.models.latent.config import IndexerConfig, LatentConfig
from wire.errors import StartupError


def deepseek_v3(hf: Any) -> ArchitectureOptions:
    sparse = range(hf.first_k_dense_replace, hf.num_hidden_layers)
    return _options(hf, tuple(sparse), hf.rope_interleave, None)


def kimi_k25(hf: Any) -> ArchitectureOptions:
    options = deepseek_v3(hf)
    skipped = (*options.skipped_prefixes, "vision_tower.", "mm_projector.")
    return replace(options, skipped_prefixes=skipped)


def deepseek_v32(hf: Any) -> ArchitectureOptions:
    return _with_indexer(hf, tuple(range(hf.num_hidden_layers)), interleaved_rope=False)


def glm_moe_dsa(hf: Any) -> ArchitectureOptions:
    layers = tuple(layer for layer, each in enumerate(hf.indexer_types) if each != "shared")
    if 0 not in layers:
        raise StartupError("indexer_types is not supported unless the first layer's is full")
    return _with_indexer(hf, layers, interleaved_rope=True)


def latent_heads(hf: Any) -> tuple[int, int]:
    """One head, of which RoPE turns this much."""
    return 1, size_of(hf, "qk_rope_head_dim")


def _with_indexer(hf: Any, layers: tuple[int, ...], interleaved_rope: bool) -> ArchitectureOptions:
    # transformers ignores these, and other engines obey them.
    pairings = {"rope_interleave": True, "indexer_rope_interleave": interleaved_rope}
    require(hf, **{option: only for option, only in pairings.items() if hasattr(hf, option)})
    sizes = ("index_n_heads", "index_head_dim", "index_topk")
    heads, head_dim, top_k = (size_of(hf, name) for name in sizes)
    if head_dim < hf.qk_rope_head_dim:
        raise StartupError(
            f"index_head_dim {head_dim} is not supported; {hf.qk_rope_head_dim} or more is"
        )
    sparse = tuple(layer for layer, each in enumerate(hf.mlp_layer_types) if each == "sparse")
    indexer = IndexerConfig(heads, head_dim, top_k, layers, interleaved_rope)
    return _options(hf, sparse, True, indexer)


def _options(
    hf: Any, expert_layers: tuple[int, ...], interleaved_rope: bool, indexer: IndexerConfig | None
) -> ArchitectureOptions:
    require(hf, hidden_act="silu")
    sizes = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    latent_dim, rope_dim, nope_dim, value_dim = (size_of(hf, name) for name in sizes)
    # Rounded, since it is in page keys, and its last bit may depend on the machine.
    scale = round((nope_dim + rope_dim) ** -0.5 * _yarn_gain(hf.rope_parameters) ** 2, 10)
    latent = LatentConfig(
        hf.q_lora_rank, latent_dim, rope_dim, nope_dim, value_dim, scale, interleaved_rope, indexer
    )
    # The heads that draft tokens are stored as further layers.
    last = hf.num_hidden_layers + (getattr(hf, "num_nextn_predict_layers", None) or 1)
    return ArchitectureOptions(
        qkv_bias=hf.attention_bias,
        output_bias=hf.attention_bias,
        latent=latent,
        experts=_experts(hf) if expert_layers else None,
        expert_layers=expert_layers,
        skipped_prefixes=tuple(f"layers.{at}." for at in range(hf.num_hidden_layers, last)),
    )


def _yarn_gain(rope: dict[str, Any]) -> float:
    """Of whole queries and keys, beside any that RoPE gives the parts that it turns."""
    if rope["rope_type"] == "default":
        return 1.0
    factor = max(1, rope.get("factor") or 1)
    return 0.1 * float(rope.get("mscale_all_dim") or 0) * math.log(factor) + 1


def _experts(hf: Any) -> ExpertsConfig:
    experts, per_token, routing = sigmoid_routing(hf)
    inner_size = size_of(hf, "moe_intermediate_size")
    return ExpertsConfig(
        experts,
        per_token,
        inner_size,
        hf.norm_topk_prob,
        shared_inner_size=inner_size * size_of(hf, "n_shared_experts"),
        sigmoid_routing=routing,
    )
