"""The two parts of Llama 4 that cannot run as transformers writes them."""

from typing import Any

import torch
from torch import Tensor, nn

_EXPERTS = "Llama4TextExperts"


def adapt_llama4(module: Any) -> None:
    """Does nothing to the modules of other models."""
    name = type(module).__name__
    if name == "Llama4TextAttention":
        # It would take a token's place in the batch for its position.
        module.tunes_by_position = module.attn_temperature_tuning and not module.use_rope
        module.attn_temperature_tuning = False
    elif name == "Llama4TextMoe":
        module.forward = lambda hidden: _mix(module, hidden)


def is_llama4_experts(module: nn.Module) -> bool:
    return type(module).__name__ == _EXPERTS


def query_temperature(module: Any, positions: Tensor) -> Tensor | None:
    """[tokens, 1, 1, 1], for the layers without RoPE."""
    if not vars(module).get("tunes_by_position"):
        return None
    steps = ((positions.float() + 1) / module.floor_scale).floor_()
    temperatures: Tensor = steps.log1p_() * module.attn_scale + 1
    return temperatures.view(-1, 1, 1, 1)


def _mix(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """transformers runs every expert on every token. A score scales its expert's input."""
    x = hidden.reshape(-1, module.hidden_dim)
    scores, logits = module.router(x)
    out = module.shared_expert(x)
    for chosen in logits.topk(module.top_k).indices.split(1, dim=1):
        score = scores.gather(1, chosen)
        out = out + module.experts(x * score, chosen, torch.ones_like(score))
    return out, logits
