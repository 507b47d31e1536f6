"""Turns transformers' config of a native family into a ModelConfig."""

from typing import Any

from engine.models.config import ModelConfig
from engine.models.families.options import FULL_ATTENTION, SLIDING_ATTENTION, require
from engine.models.families.registry import FAMILIES
from engine.models.rope import read_rope
from kvstore.memory.page_ids import FULL, WINDOW
from wire.errors import StartupError

_ATTENTION_TYPES = {FULL: FULL_ATTENTION, WINDOW: SLIDING_ATTENTION}


def native_config(whole: Any, checkpoint_dtype: str) -> ModelConfig:
    """Refuses by name any option that the engine does not compute."""
    hf = whole.get_text_config()
    if hf.is_heterogeneous:
        raise StartupError("per_layer_config is not supported; only layers of one shape are")
    if not getattr(hf, "is_causal", True):
        require(hf, is_causal=True)
    arch = FAMILIES[whole.model_type].read_options(hf)
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    ropes = {
        component: read_rope(hf, layer_type, head_dim, arch.rotary_share)
        for component, layer_type in _ATTENTION_TYPES.items()
        if component == FULL or arch.window_layers
    }
    return ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=hf.intermediate_size,
        layers=hf.num_hidden_layers,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=hf.rms_norm_eps,
        tied_embeddings=whole.tie_word_embeddings,
        arch=arch,
        rope_parameters=hf.rope_parameters,
        ropes=ropes,
        max_positions=ropes[FULL].max_positions,
        checkpoint_dtype=checkpoint_dtype,
    )
