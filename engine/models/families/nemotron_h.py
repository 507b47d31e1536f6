"""Nemotron-H, in which each layer is one block: Mamba-2, attention, an MLP or experts."""

import math
from typing import Any

from engine.models.architecture import ArchitectureOptions
from engine.models.experts_config import ExpertsConfig
from engine.models.families.options import require, sigmoid_routing, size_of
from engine.models.mamba import MambaConfig
from wire.errors import StartupError


def nemotron_h(hf: Any) -> ArchitectureOptions:
    require(hf, mamba_hidden_act="silu", mlp_hidden_act="relu2")

    def layers_of(*types: str) -> tuple[int, ...]:
        return tuple(layer for layer, each in enumerate(hf.layer_types) if each in types)

    recurrent, sparse = layers_of("linear_attention"), layers_of("moe")
    return ArchitectureOptions(
        mlp_bias=hf.mlp_bias,
        rotary_share=0.0,
        mamba=_mamba(hf) if recurrent else None,
        state_layers=recurrent,
        experts=_experts(hf) if sparse else None,
        expert_layers=sparse,
        single_blocks=True,
        mlp_layers=layers_of("mlp", "moe"),
    )


def _mamba(hf: Any) -> MambaConfig:
    # transformers applies a limit to a prompt but not to the tokens after it.
    if tuple(hf.time_step_limit) != (0, math.inf):
        raise StartupError(
            f"time_step_limit {hf.time_step_limit} is not supported; only [0, Infinity] is"
        )
    sizes = ("n_groups", "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "conv_kernel")
    groups, heads, head_dim, state_dim, conv_tokens = (size_of(hf, name) for name in sizes)
    if heads % groups:
        raise StartupError(
            f"mamba_num_heads {heads} is not supported; only multiples of n_groups ({groups}) are"
        )
    # It makes a group's floats even, as StateLayout needs.
    if head_dim % 2:
        raise StartupError(f"mamba_head_dim {head_dim} is not supported; only even sizes are")
    return MambaConfig(
        groups, heads, head_dim, state_dim, conv_tokens, hf.use_conv_bias, hf.use_bias
    )


def _experts(hf: Any) -> ExpertsConfig:
    require(hf, mlp_bias=False)
    experts, per_token, routing = sigmoid_routing(hf)
    return ExpertsConfig(
        experts,
        per_token,
        size_of(hf, "moe_intermediate_size"),
        hf.norm_topk_prob,
        shared_inner_size=size_of(hf, "moe_shared_expert_intermediate_size"),
        activation="relu2",
        sigmoid_routing=routing,
        latent_size=hf.moe_latent_size,
    )
