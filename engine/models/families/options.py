"""Reads the options of config.json that several families share."""

from typing import Any

from engine.models.experts_config import SigmoidRouting
from wire.errors import StartupError

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
# transformers has several names for these functions.
_SYNONYMS = {
    "silu": ("swish",),
    "gelu_pytorch_tanh": ("gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"),
}


def require(hf: Any, **supported: object) -> None:
    """Refuses any other value of these options. One that is absent counts as null."""
    for name, only in supported.items():
        if (value := getattr(hf, name, None)) not in (only, *_SYNONYMS.get(str(only), ())):
            shown = "null" if only is None else only
            raise StartupError(f"{name} {value!r} is not supported; only {shown} is")


def layers_of(hf: Any, layer_type: str) -> tuple[int, ...]:
    """The layers of a type, in a family whose other layers must all have full attention."""
    layer_types = getattr(hf, "layer_types", None) or ()
    supported = list(dict.fromkeys([FULL_ATTENTION, layer_type]))
    for other in layer_types:
        if other not in supported:
            raise StartupError(
                f"layer type {other!r} is not supported in {hf.model_type}; "
                f"these are: {', '.join(supported)}"
            )
    return tuple(layer for layer, each in enumerate(layer_types) if each == layer_type)


def window_tokens(hf: Any, window_layers: tuple[int, ...]) -> int | None:
    if not window_layers:
        return None
    if hf.sliding_window is None or hf.sliding_window < 1:
        raise StartupError(
            f"sliding_window {hf.sliding_window} is not supported in a model with windowed "
            "layers; only positive sizes are"
        )
    return int(hf.sliding_window)


def size_of(hf: Any, option: str) -> int:
    size: int | None = getattr(hf, option)
    if size is None or size < 1:
        raise StartupError(f"{option} {size} is not supported; 1 or more is")
    return size


def expert_counts(hf: Any, option: str, per_token_option: str) -> tuple[int, int]:
    """A layer's experts, and those that a token chooses."""
    experts, per_token = size_of(hf, option), size_of(hf, per_token_option)
    if per_token > experts:
        raise StartupError(f"{per_token_option} {per_token} is not supported; 1 to {experts} are")
    return experts, per_token


def sigmoid_routing(hf: Any) -> tuple[int, int, SigmoidRouting]:
    """As `expert_counts`, with the groups from which a token's experts come."""
    experts, per_token = expert_counts(hf, "n_routed_experts", "num_experts_per_tok")
    groups, kept = size_of(hf, "n_group"), size_of(hf, "topk_group")
    size, rest = divmod(experts, groups)
    if rest or size < 2 or kept > groups or kept * size < per_token:
        raise StartupError(
            f"n_group {groups} with topk_group {kept} is not supported; only equal groups of two "
            f"or more experts are, of which the chosen hold {per_token} or more"
        )
    return experts, per_token, SigmoidRouting(groups, kept, float(hf.routed_scaling_factor))


def uniform_heads(hf: Any) -> tuple[int, int]:
    """The KV heads and the head size."""
    if hf.is_heterogeneous:
        raise StartupError("per_layer_config is not supported; only layers of one shape are")
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    return hf.num_key_value_heads, head_dim
