"""The models that tests serve, and transformers' answers for them."""

import copy
import functools
import random

import pytest
import tokenizers
import torch
import transformers

from engine.model_loader.download import find_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGPROB_TOLERANCE = 1e-3
TINY_VOCAB = 300
TINY_END_TOKEN = 2
TINY_WINDOW_TOKENS = 24

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
_WINDOW_THEN_FULL = {
    "sliding_window": TINY_WINDOW_TOKENS,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 16,
    "bos_token_id": 1,
    "eos_token_id": TINY_END_TOKEN,
}
_GEMMA3 = _WINDOW_THEN_FULL | {
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    },
    # Tied to the scaled embedding, a random head would predict the last token again and again.
    "tie_word_embeddings": False,
}
_GPT_OSS = _WINDOW_THEN_FULL | {
    "rope_parameters": _YARN_ROPE | {"truncate": False},
    "intermediate_size": 96,  # whole blocks of MXFP4
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "norm_topk_prob": True,
}
_QWEN3_NEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "shared_expert_intermediate_size": 24,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_QWEN3_5 = _QWEN3_NEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_GEMMA4 = {
    "sliding_window": TINY_WINDOW_TOKENS,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": TINY_END_TOKEN,
}
# What the small sizes have, and then what the large ones have.
_GEMMA4_SHARING = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": TINY_VOCAB,
}
_GEMMA4_EXPERTS = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
}
_NEMOTRON_H = {
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M-*E",
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 24,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 24,
    "moe_latent_size": 32,
}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 40,
    "bos_token_id": 1,
    "eos_token_id": TINY_END_TOKEN,
}
_DEEPSEEK_ROPE = {"rope_parameters": _YARN_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.8}}
# With so many heads a key hardly ever scores exactly 0, a tie that transformers breaks at will.
_INDEXER = {"index_topk": 24, "index_n_heads": 32, "index_head_dim": 16}
_SHARED_INDEXER = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 10}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": _YARN_ROPE}),
    "qwen3": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
    "mistral-window": ("mistral", {"sliding_window": TINY_WINDOW_TOKENS}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gpt-oss": ("gpt_oss", _GPT_OSS),
    "qwen3-moe": ("qwen3_moe", _QWEN_EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3-next": ("qwen3_next", _QWEN_EXPERTS | _QWEN3_NEXT),
    "qwen3.5": ("qwen3_5_text", _QWEN3_5),
    "gemma4": ("gemma4_text", _GEMMA4 | _GEMMA4_SHARING | _GEMMA4_EXPERTS),
    "nemotron-h": ("nemotron_h", _NEMOTRON_H),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK | _DEEPSEEK_ROPE),
    "deepseek-v3.2": ("deepseek_v32", _DEEPSEEK | _DEEPSEEK_ROPE | _INDEXER),
    "glm-5": ("glm_moe_dsa", _DEEPSEEK | _INDEXER | _SHARED_INDEXER),
}


def smollm_folder():
    return find_model(SMOLLM, with_weights=True)


def save_tiny_model(folder, family, seed=0, **overrides):
    """A random model in several shards. Its weights are large, so one wrong page shows."""
    model_type, options = FAMILIES[family]
    shape = {
        "vocab_size": TINY_VOCAB,
        "hidden_size": 64,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
    }
    options = copy.deepcopy(
        shape | options | overrides
    )  # a config edits the dicts that it is given
    config = transformers.AutoConfig.for_model(options.pop("model_type", model_type), **options)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Biases start as zeros and norms as ones, which would hide an engine that ignores them.
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                # At the initial rates a state fades within a token, so a wrong one would not show.
                parameter.uniform_(-6, -2)
            elif parameter.ndim == 1 or name.endswith("bias"):
                parameter += 0.2 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias")):
                buffer += 0.2 * torch.randn_like(buffer)
    model.save_pretrained(folder, max_shard_size="100KB")
    _byte_tokenizer().save_pretrained(folder)
    return folder


def save_model_with_large_keys(folder, **overrides):
    """As in Qwen2.5, its first layer's keys are mostly their bias. One of two heads has it."""
    save_tiny_model(folder, "qwen2", **overrides)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    bias = model.model.layers[0].self_attn.k_proj.bias.detach().view(2, -1)
    bias[1, [7, 15]] = torch.tensor([200.0, -90.0])  # the pair that RoPE turns most slowly
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder


def _byte_tokenizer():
    """One token a byte, so that a random model's output is full of split and broken characters."""
    pieces = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>",
    )


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a family's tiny model."""
    return functools.cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family))


def random_prompt(seed, tokens):
    return random.Random(seed).choices(range(3, TINY_VOCAB), k=tokens)


@functools.cache
def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_logprobs(folder, prompt, output):
    """[len(output), vocabulary]: what transformers predicts before each token of `output`."""
    ids = torch.tensor([[*prompt, *output[:-1]]])
    return reference_model(folder)(ids, logits_to_keep=len(output)).logits[0].log_softmax(-1)


def assert_reference(folder, prompt, output, logprobs, greedy=True):
    """Each token is transformers' best after those before it, so the whole is its greedy answer."""
    assert len(output) == len(logprobs) > 0
    expected = reference_logprobs(folder, prompt, output)
    if greedy:
        assert list(output) == expected.argmax(-1).tolist()
    chosen = expected[range(len(output)), list(output)].tolist()
    assert list(logprobs) == pytest.approx(chosen, abs=LOGPROB_TOLERANCE)
