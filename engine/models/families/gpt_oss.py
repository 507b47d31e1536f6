"""GPT-OSS: windowed and full layers in turn, with sinks, and experts in every layer."""

from typing import Any

from engine.kernels.experts import ClampedGlu
from engine.models.architecture import ArchitectureOptions
from engine.models.experts_config import ExpertsConfig
from engine.models.families.options import (
    SLIDING_ATTENTION,
    expert_counts,
    layers_of,
    require,
    size_of,
    window_tokens,
)


def gpt_oss(hf: Any) -> ArchitectureOptions:
    require(hf, hidden_act="silu")
    windowed = layers_of(hf, SLIDING_ATTENTION)
    # Older releases of transformers fix the two at these values.
    clamped = ClampedGlu(
        float(getattr(hf, "swiglu_alpha", 1.702)), float(getattr(hf, "swiglu_limit", 7.0))
    )
    counts = expert_counts(hf, "num_local_experts", "num_experts_per_tok")
    experts = ExpertsConfig(*counts, size_of(hf, "intermediate_size"), True, clamped)
    return ArchitectureOptions(
        qkv_bias=hf.attention_bias,
        output_bias=hf.attention_bias,
        sinks=True,
        window_layers=windowed,
        window_tokens=window_tokens(hf, windowed),
        experts=experts,
        expert_layers=tuple(range(hf.num_hidden_layers)),
    )
