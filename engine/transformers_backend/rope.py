"""Keeps a token's RoPE angles from depending on the longest position in its batch."""

from typing import Any

import torch
from torch import Tensor

from engine.models.rope import max_positions
from wire.errors import StartupError

_CONTEXT_OPTIONS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def context_of(text: Any) -> tuple[int, int | None]:
    """The model's context, and the longer one that LongRoPE's long factors give it, if any."""
    stated = next(filter(None, (getattr(text, name, None) for name in _CONTEXT_OPTIONS)), None)
    if stated is None:
        raise StartupError("its config states no max_position_embeddings")
    ropes = _ropes(text)
    longest = max((max_positions(text, rope) for rope in ropes), default=stated)
    switches = [
        rope["original_max_position_embeddings"]
        for rope in ropes
        if rope["rope_type"] == "longrope"
    ]
    if switches and min(switches) < longest:
        return min(switches), max(*switches, longest)
    return longest, None


def pin_rope(module: Any, context_tokens: int) -> None:
    """Gives every batch the angles of one that reaches the end of the context."""
    if not type(module).__name__.endswith("RotaryEmbedding") or not hasattr(module, "config"):
        return
    types = {rope["rope_type"] for rope in _ropes(module.config)}
    if "dynamic" in types:
        # It changes only past max_position_embeddings, but waits for a GPU to find that out.
        if isinstance(module.rope_type, dict):
            by_layer = module.rope_type.items()
            module.rope_type = {key: each.replace("dynamic", "default") for key, each in by_layer}
        else:
            module.rope_type = "default"
    # Phi-MoE reads the longest position even where it does not need it.
    if "longrope" in types or (types == {"default"} and module.config.model_type == "phimoe"):
        forward = module.forward

        def pinned(
            x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
        ) -> tuple[Tensor, ...]:
            last = position_ids.new_full((1,), context_tokens - 1)
            angles = forward(x, torch.cat([position_ids.flatten(), last])[None], *args, **kwargs)
            return tuple(each[0, :-1].view(*position_ids.shape, -1) for each in angles)

        module.forward, module.is_pinned = pinned, True


def is_pinned(module: Any) -> bool:
    return "is_pinned" in vars(module)


def _ropes(hf: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each type of layer."""
    stated = getattr(hf, "rope_parameters", None) or {}
    ropes = [stated] if "rope_type" in stated else stated.values()
    return [rope for rope in ropes if isinstance(rope, dict) and "rope_type" in rope]
