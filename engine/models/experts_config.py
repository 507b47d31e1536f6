"""The part of a config.json that describes a mixture of experts."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from engine.kernels.experts import ClampedGlu
from wire.errors import StartupError


@dataclass(frozen=True)
class ExpertsConfig:
    """Everything but the weights that decides the output of a layer of experts."""

    experts: int
    experts_per_token: int
    inner_size: int
    # Whether the softmax is over a token's chosen experts, so that their shares add up to one.
    normalised: bool
    # Only GPT-OSS's form has it. That form also has biases, and names its tensors differently.
    clamped: ClampedGlu | None = None
    # Of the expert that every token passes through, if there is one.
    shared_inner_size: int | None = None
    activation: Literal["silu", "gelu_tanh", "relu2"] = "silu"  # relu2 has no gate

    @classmethod
    def from_hf(cls, hf: Any) -> "ExpertsConfig":
        """Takes transformers' config of a GPT-OSS, a Qwen3-MoE or a Qwen3-Next."""
        gpt_oss = hf.model_type == "gpt_oss"
        experts = _size(hf, "num_local_experts" if gpt_oss else "num_experts")
        per_token = _size(hf, "num_experts_per_tok")
        if per_token > experts:
            raise StartupError(
                f"num_experts_per_tok {per_token} is not supported; 1 to {experts} are"
            )
        if gpt_oss:
            # Older releases of transformers fix the two at these values.
            clamped = ClampedGlu(
                float(getattr(hf, "swiglu_alpha", 1.702)), float(getattr(hf, "swiglu_limit", 7.0))
            )
            return cls(experts, per_token, _size(hf, "intermediate_size"), True, clamped)
        shared = hf.model_type == "qwen3_next"
        return cls(
            experts,
            per_token,
            _size(hf, "moe_intermediate_size"),
            hf.norm_topk_prob,
            shared_inner_size=_size(hf, "shared_expert_intermediate_size") if shared else None,
        )

    def layer_weights(self, hidden_size: int, ranks: int = 1) -> int:
        """In one layer's matrices, on the rank that holds the most. Each has the whole router."""
        rows = self.experts * (3 * math.ceil(self.inner_size / ranks) + 1)
        if self.shared_inner_size:
            rows += 3 * math.ceil(self.shared_inner_size / ranks) + 1
        return rows * hidden_size


def _size(hf: Any, option: str) -> int:
    size: int = getattr(hf, option)
    if size < 1:
        raise StartupError(f"{option} {size} is not supported; 1 or more is")
    return size
