"""What the transformers back end cannot cache rightly, it refuses with the reason."""

import importlib
import sys

import pytest
import torch
from transformers.models.gpt_neox import modeling_gpt_neox

from benchmarks.model_types.tiny import tiny_config
from deploy.config.validation import check_against_model
from engine.model_loader.config_file import read_config
from tests.engine.quantization.checkpoints import tensors_of
from tests.engine.transformers_backend.checkpoints import load
from tests.models import save_model_with_large_keys
from tests.mxfp4 import save_copy
from wire.errors import StartupError
from wire.settings import Settings


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("jamba", {}, "JambaForCausalLM is not supported: it keeps a recurrent state"),
        ("mamba", {}, r"recurrent state.*\. docs/transformers\.md lists the model types"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "do not use transformers' attention interface"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("bert", {"is_decoder": False}, "not causal"),
        ("moshi", {"sliding_window": 24}, "sliding_window of 24 is in transformers' cache but not"),
        ("doge", {}, "makes its own attention mask"),
        ("pegasus", {"is_encoder_decoder": False}, "counts positions itself"),
        ("mixtral", {"hidden_act": "relu"}, "experts have an activation that their kernels lack"),
        (
            "llama",
            {"is_causal": False},
            "is_causal False.*On the transformers back end.*not causal",
        ),
    ],
)
def test_the_config_alone_is_enough_to_refuse(tmp_path, name, options, reason):
    tiny_config(name, **options).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=reason):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda x: x - x.mean(0), r"combines tokens outside attention \(mean in gpt_neox.*mlp"),
        (lambda x: x if (x > 0).flatten(1).tolist() else -x, r"depends on its batch \(tolist"),
    ],
)
def test_code_that_looks_at_the_whole_batch(tiny_type, monkeypatch, spoil, reason):
    folder = tiny_type("gpt_neox")
    monkeypatch.setattr(modeling_gpt_neox.GPTNeoXMLP, "forward", lambda _, x: spoil(x))
    with pytest.raises(StartupError, match=reason):
        read_config(folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_first_logits_show_what_the_code_does_not(tiny_type, monkeypatch, ranks):
    """Each token takes a little from the one before it."""
    folder, sound = tiny_type("gpt_neox"), modeling_gpt_neox.GPTNeoXMLP.forward

    def shifting(self, x):
        return sound(self, x) + 0.02 * torch.cat([x[:, :1], x[:, :-1]], 1)

    monkeypatch.setattr(modeling_gpt_neox.GPTNeoXMLP, "forward", shifting)
    with pytest.raises(StartupError, match="its logits differ from plain transformers'"):
        load(folder, ranks)


def test_keys_that_fp8_cannot_hold(tiny_type, tmp_path):
    folder = tiny_type("gpt2")
    load(folder, kv_cache_dtype="fp8")
    tensors = tensors_of(folder)
    tensors["transformer.h.0.attn.c_attn.weight"][:, 128:] *= 1e5
    with pytest.raises(StartupError, match=r"--kv-cache-dtype fp8 does not suit.*logits are far"):
        load(save_copy(folder, tmp_path / "large", tensors, {}), kv_cache_dtype="fp8")
    tensors["transformer.h.0.attn.c_attn.bias"][64:128] = 5
    with pytest.raises(StartupError, match=r"fp8 does not suit.*h\.0\.attn\.c_attn\.bias is so"):
        load(save_copy(folder, tmp_path / "biased", tensors, {}), kv_cache_dtype="fp8")


def test_a_large_key_bias_is_refused_only_under_fp8(tmp_path):
    folder = save_model_with_large_keys(tmp_path)
    load(folder, model_impl="transformers")
    with pytest.raises(StartupError, match=r"0\.self_attn\.k_proj\.bias is so large.*flag out"):
        load(folder, 2, model_impl="transformers", kv_cache_dtype="fp8")


@pytest.mark.parametrize("model_type", ["mine", "gpt2"])
def test_a_models_own_code_is_never_run(tiny_type, tmp_path, model_type):
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    changes = {"model_type": model_type, "auto_map": classes, "attn_implementation": "me/kernel"}
    folder = save_copy(tiny_type("gpt2"), tmp_path / "own", tensors_of(tiny_type("gpt2")), changes)
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if model_type == "mine":
        with pytest.raises(StartupError, match="a model's own code is never run"):
            load(folder)
    else:
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_no_kernel_is_fetched_from_the_hub(tmp_path, monkeypatch):
    """GPT-Neo's code asks for some as it is imported."""
    asked, module = [], "transformers.models.gpt_neo.modeling_gpt_neo"
    monkeypatch.setattr("kernels.get_kernel", lambda name, **_: asked.append(name))
    tiny_config("gpt_neo", attention_types=[[["global"], 4]]).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="attention interface"):
        read_config(tmp_path)
    importlib.reload(sys.modules[module])
    assert asked == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({"model.layers.0.block_sparse_moe.experts.5.w1.weight": None}, "implies 6 experts"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "does not use.*q_proj.bias"),
        ({"lm_head.weight": torch.ones(300, 3)}, r"lm_head.weight has shape \(300, 3\)"),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_named(tiny_type, tmp_path, changes, message):
    folder = tiny_type("mixtral")
    tensors = {name: x for name, x in (tensors_of(folder) | changes).items() if x is not None}
    with pytest.raises(StartupError, match=message):
        load(save_copy(folder, tmp_path / "edited", tensors, {}))


def test_flags_are_checked_before_any_download(tiny_type, tmp_path):
    config = read_config(tiny_type("phi3"))
    check_against_model(Settings("tiny", max_model_len=1024), config)
    with pytest.raises(StartupError, match="--max-model-len 1025 exceeds the model's 1024"):
        check_against_model(Settings("tiny", max_model_len=1025), config)
    tiny_config("llama", hidden_act="mish").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="needs --no-deterministic"):
        check_against_model(Settings("tiny"), read_config(tmp_path))
