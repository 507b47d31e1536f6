"""Qwen3.5 and its successors of that type: Qwen3-Next's layers, with dense MLPs or with experts."""

from dataclasses import replace
from typing import Any

from engine.models.architecture import ArchitectureOptions
from engine.models.families.options import require
from engine.models.families.qwen_moe import qwen_experts, with_delta_net


def qwen3_5(hf: Any) -> ArchitectureOptions:
    """Text has one position on all three axes of its multimodal RoPE, which is then plain RoPE."""
    require(hf, hidden_act="silu")
    options = ArchitectureOptions(
        qkv_bias=hf.attention_bias,
        output_bias=hf.attention_bias,
        head_norm=True,
        skipped_prefixes=("visual.",),
    )
    return with_delta_net(options, hf, separate_projections=True)


def qwen3_5_moe(hf: Any) -> ArchitectureOptions:
    return replace(
        qwen3_5(hf),
        experts=qwen_experts(hf, normalised=True, shared=True),
        expert_layers=tuple(range(hf.num_hidden_layers)),
    )
