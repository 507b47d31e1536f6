"""Gives each stored tensor the name that it has in its family's published checkpoints."""

import re

# What torch.compile, DDP, DeepSpeed, FSDP, activation checkpointing, Lightning and PEFT put around
# a module, at any depth.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module"
    r"|base_layer)\."
)
# The attributes by which one model holds another. transformers has moved Gemma's several times.
_HOLDERS = re.compile(r"^((model|language_model|base_model|pretrained_model|backbone)\.)*")
_USUAL_HOLDERS = (
    *("model.", "backbone."),
    *("language_model.", "model.language_model.", "language_model.model."),
)
_BODY = (
    *("embed_tokens.", "layers.", "norm."),
    *("embeddings.", "norm_f."),  # Nemotron-H
    *("embed_tokens_per_layer.", "per_layer_model_projection.", "per_layer_projection_norm."),
)
# transformers fuses an expert's gate and up projection as it loads them, and renames Mixtral's.
_STORED_EXPERTS = (
    (r"(\.experts\.\d+)\.gate_up_proj$", r"\1.up_proj"),
    (r"\.mlp(\.experts\.\d+)\.gate_up_proj$", r".block_sparse_moe\1.w3"),
    (r"\.mlp(\.experts\.\d+)\.down_proj$", r".block_sparse_moe\1.w2"),
)
# None changes the output: buffers that follow from the config, Transformer Engine's records,
# Qwen3-Next's head that drafts tokens, and the value heads of reinforcement learning.
_IGNORED = re.compile(
    r"(rotary_emb\.((original_)?inv_freq|(cos|sin)_cached)|position_ids|\._extra_state)$"
    r"|^(mtp|v_head|value_head)\."
)


def unwrapped_name(stored: str) -> str:
    return _WRAPPERS.sub("", stored)


def published_name(stored: str, prefix: str, skipped_prefixes: tuple[str, ...]) -> str | None:
    """None for a tensor that is not to be loaded. The prefixes are the family's."""
    unwrapped = unwrapped_name(stored)
    bare = _HOLDERS.sub("", unwrapped)
    if bare.startswith(skipped_prefixes) or _IGNORED.search(unwrapped):
        return None
    if bare.startswith(_BODY):
        return f"{prefix}model.{bare}"
    return prefix + bare if bare.startswith("lm_head.") else stored


def spellings(module: str) -> list[str]:
    """The names that a config may have for a module of the language model."""
    bare = _HOLDERS.sub("", module)
    forms = dict.fromkeys([bare, *(re.sub(old, new, bare) for old, new in _STORED_EXPERTS)])
    return [module, *(holder + form for holder in _USUAL_HOLDERS for form in forms)]
