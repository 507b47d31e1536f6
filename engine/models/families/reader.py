"""Turns transformers' config of a native family into a ModelConfig."""

from typing import Any

from engine.models.config import ModelConfig
from engine.models.families.options import FULL_ATTENTION, SLIDING_ATTENTION, require
from engine.models.families.registry import FAMILIES
from engine.models.rope import read_rope
from kvstore.memory.page_ids import FULL, WINDOW


def native_config(whole: Any, checkpoint_dtype: str) -> ModelConfig:
    """Refuses by name any option that the engine does not compute."""
    hf, family = whole.get_text_config(), FAMILIES[whole.model_type]
    kv_heads, head_dim = family.read_heads(hf)
    arch = family.read_options(hf)
    if not getattr(hf, "is_causal", True):
        require(hf, is_causal=True)
    ropes = {FULL: read_rope(hf, FULL_ATTENTION, head_dim, arch.rotary_share)}
    if arch.window_layers:
        window_dim = arch.window_heads[1] if arch.window_heads else head_dim
        ropes[WINDOW] = read_rope(hf, SLIDING_ATTENTION, window_dim, arch.rotary_share)
    return ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=getattr(hf, "intermediate_size", 0),
        layers=hf.num_hidden_layers,
        heads=hf.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=hf.layer_norm_epsilon if arch.single_blocks else hf.rms_norm_eps,
        tied_embeddings=whole.tie_word_embeddings,
        arch=arch,
        rope_parameters=hf.rope_parameters if arch.rotary_share else {},
        ropes=ropes,
        max_positions=ropes[FULL].max_positions,
        checkpoint_dtype=checkpoint_dtype,
    )
