"""A tiny random checkpoint of any model type, shrunk from the type's default config."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from engine.transformers_backend.skeleton import EAGER, model_class

VOCAB_SIZE = 300
CONTEXT_TOKENS = 1024
_LAYERS = 4
_MOST_PARAMETERS = 30_000_000
# By the names that configs give a size. Few of the sizes fill a whole number of vectors.
_SIZES = {
    "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab": VOCAB_SIZE,
    "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim emb_dim": 64,
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff ffn_hidden_size": 86,
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size": 86,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 22,
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size": 22,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth": _LAYERS,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads": 4,
    "encoder_attention_heads attention_heads swa_num_attention_heads": 4,
    "num_key_value_heads swa_num_key_value_heads": 2,
    "head_dim kv_channels swa_head_dim global_head_dim": 16,
    "kv_lora_rank q_lora_rank hidden_size_per_layer_input": 12,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 8,
    "v_head_dim swa_v_head_dim": 10,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 6,
    "num_experts_per_tok moe_k moe_topk top_k_experts n_group": 2,
    "topk_group first_k_dense_replace num_dense_layers n_shared_experts": 1,
    "sliding_window attention_chunk_size": 24,
    "max_position_embeddings n_positions max_target_positions max_seq_len": CONTEXT_TOKENS,
    "pad_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
}
_TINY: dict[str, Any] = {name: size for names, size in _SIZES.items() for name in names.split()}
# These have a meaning when they are null.
_OPTIONAL = ("sliding_window", "q_lora_rank", "pad_token_id")
# What a type needs besides, by the model type of a config or of one of its parts.
_OPTIONS: dict[str, dict[str, Any]] = {
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "intermediate_size": 86,
        "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
    },
    "longcat_flash": {"head_dim": 8, "num_layers": 2, "zero_expert_num": 2},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 8, "hidden_size": 32},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    # It divides its scores by the range, and with a small one float32 cannot tell its answer.
    "dory": {
        "initializer_range": 1.0,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
    },
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    # As they are published, and unlike their defaults.
    "moshi": {"sliding_window": CONTEXT_TOKENS},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


def tiny_config(model_type: str, **overrides: Any) -> Any:
    """`overrides` are for the language model's config."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_tiny_options(config_class(), overrides))


def save_tiny(folder: Path, model_type: str, **overrides: Any) -> Path:
    """In the names and forms in which the type's checkpoints are published."""
    config = tiny_config(model_type, **overrides)
    build = partial(model_class(config)._from_config, dtype=torch.float32, **EAGER)
    with torch.device("meta"):
        blank = build(copy.deepcopy(config))
    if (parameters := blank.num_parameters()) > _MOST_PARAMETERS:
        raise ValueError(f"the tiny {model_type} has {parameters} parameters")
    torch.manual_seed(0)
    model = build(config)
    with torch.no_grad():
        # Some start as zeros or as ones, which would hide an engine that ignores them.
        for parameter in model.parameters():
            parameter += (0.1 if parameter.ndim > 1 else 0.2) * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer += 0.2 * torch.randn_like(buffer)
    model.save_pretrained(folder)
    return folder


def _tiny_options(default: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    stated = default.to_dict()
    options = {
        name: _TINY[name]
        for name, value in stated.items()
        if name in _TINY and (isinstance(value, int) or (value is None and name not in _OPTIONAL))
    }
    if "kv_lora_rank" in options:  # latent attention gives every head keys of its own
        options["num_key_value_heads"] = options.get("num_attention_heads")
        options.pop("head_dim", None)
    # Or the rarer kinds of layer would be missing from so few.
    if (
        len(kinds := list(dict.fromkeys(stated.get("layer_types") or ()))) > 1
        and "mlp" not in kinds
    ):
        options["layer_types"] = (kinds * _LAYERS)[: overrides.get("num_hidden_layers", _LAYERS)]
    if "is_decoder" in stated:
        options["is_decoder"] = True
    text = default.get_text_config()
    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            options[name] = _tiny_options(part, overrides if part is text else {})
            options[name] |= {"model_type": part.model_type} if part.model_type else {}
    options |= _OPTIONS.get(default.model_type, {})
    return copy.deepcopy(options | (overrides if text is default else {}))
