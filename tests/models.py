"""The models that tests serve, and transformers' answers for them."""

import functools
import random

import pytest
import tokenizers
import torch
import transformers

from engine.checkpoint import find_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGPROB_TOLERANCE = 1e-3
TINY_VOCAB = 300
TINY_END_TOKEN = 2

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
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 10}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": _YARN_ROPE}),
    "qwen3": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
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
    config = transformers.AutoConfig.for_model(model_type, **shape | options | overrides)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Biases start as zeros and norms as ones, which would hide an engine that ignores them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="100KB")
    _byte_tokenizer().save_pretrained(folder)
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
