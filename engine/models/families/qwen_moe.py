"""Qwen3-MoE, and Qwen3-Next, in which most layers have a gated delta net in place of attention."""

from dataclasses import replace
from typing import Any

from engine.models.architecture import ArchitectureOptions
from engine.models.delta_net import DeltaNetConfig
from engine.models.experts_config import ExpertsConfig
from engine.models.families.options import (
    FULL_ATTENTION,
    expert_counts,
    layers_of,
    require,
    size_of,
    window_tokens,
)
from wire.errors import StartupError


def qwen3_moe(hf: Any) -> ArchitectureOptions:
    layers_of(hf, FULL_ATTENTION)
    windowed = () if hf.sliding_window is None else tuple(range(hf.num_hidden_layers))
    return replace(_shared(hf), window_layers=windowed, window_tokens=window_tokens(hf, windowed))


def qwen3_next(hf: Any) -> ArchitectureOptions:
    return with_delta_net(_shared(hf), hf, separate_projections=False)


def with_delta_net(
    options: ArchitectureOptions, hf: Any, *, separate_projections: bool
) -> ArchitectureOptions:
    delta_net = None
    if recurrent := layers_of(hf, "linear_attention"):
        delta_net = replace(DeltaNetConfig.from_hf(hf), separate_projections=separate_projections)
    if not (rotary_share := hf.rope_parameters.get("partial_rotary_factor", 1.0)):
        raise StartupError(
            f"partial_rotary_factor {rotary_share} is not supported; positive ones are"
        )
    return replace(
        options,
        rotary_share=rotary_share,
        output_gate=True,
        norm_offset=1.0,
        delta_net=delta_net,
        state_layers=recurrent,
    )


def qwen_experts(hf: Any, *, normalised: bool, shared: bool) -> ExpertsConfig:
    return ExpertsConfig(
        *expert_counts(hf, "num_experts", "num_experts_per_tok"),
        size_of(hf, "moe_intermediate_size"),
        normalised,
        shared_inner_size=size_of(hf, "shared_expert_intermediate_size") if shared else None,
    )


def _shared(hf: Any) -> ArchitectureOptions:
    require(hf, hidden_act="silu")
    if (step := hf.decoder_sparse_step) < 1:
        raise StartupError(f"decoder_sparse_step {step} is not supported; only positive steps are")
    sparse = range(step - 1, hf.num_hidden_layers, step)
    return ArchitectureOptions(
        qkv_bias=hf.attention_bias,
        output_bias=hf.attention_bias,
        head_norm=True,
        experts=qwen_experts(
            hf, normalised=hf.norm_topk_prob, shared=hf.model_type == "qwen3_next"
        ),
        expert_layers=tuple(layer for layer in sparse if layer not in hf.mlp_only_layers),
    )
