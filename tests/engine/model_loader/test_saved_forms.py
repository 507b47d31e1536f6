"""The ways in which transformers and trainers save a model, and spell its config."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.kernels.plain import PlainKernels
from engine.model_loader.config_file import read_config
from engine.model_loader.loader import LoadedModel
from engine.model_loader.tensor_names import published_name
from engine.runner import CpuRunner
from tests.generation import assert_references, generate, nan_pools
from tests.models import random_prompt, reference_model
from wire.errors import StartupError
from wire.generation import stated_end_token_ids
from wire.settings import Settings

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
PROMPTS = [random_prompt(0, 30)]


@pytest.fixture
def copy(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda family: shutil.copytree(tiny_model(family), tmp_path / "model")


def load(folder):
    return LoadedModel(folder, Settings("tiny", dtype="float32"), PlainKernels())


def check(folder, reference=None):
    """Without a `reference`, transformers loads the same folder."""
    model = load(folder)
    outputs = generate(CpuRunner(model, nan_pools(model)), PROMPTS, 2, chunk_tokens=32)
    assert_references(reference or folder, PROMPTS, outputs)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def tensors_of(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def fine_tuned(folder):
    return {name: 1.5 * tensor for name, tensor in tensors_of(folder).items()}


def save_as_one(folder, tensors, name=SINGLE):
    for file in folder.glob("model*"):
        file.unlink()
    save_file(tensors, folder / name)


def test_a_single_file_wins_over_shards(copy):
    folder = copy("llama3")
    base_seed = load(folder).chain_seed
    save_file(fine_tuned(folder), folder / SINGLE)
    check(folder)
    assert load(folder).chain_seed != base_seed
    for shard in folder.glob("model-*"):  # as saving again leaves it: with an index of nothing
        shard.unlink()
    check(folder)


def test_the_config_may_name_the_weights(copy):
    folder = copy("llama3")
    save_file(fine_tuned(folder), folder / "model.ema.safetensors")
    edit_config(folder, transformers_weights="model.ema.safetensors")
    check(folder)


def test_of_a_tensor_in_two_shards_the_one_that_transformers_takes_counts(copy):
    folder = copy("llama3")
    first, *_, last = sorted(folder.glob("*.safetensors"))
    stale = {name: -tensor for name, tensor in load_file(last).items()}
    save_file({name: tensor.clone() for name, tensor in load_file(first).items()} | stale, first)
    check(folder)


@pytest.mark.parametrize(
    ("family", "pattern", "replacement"),
    [
        ("qwen2", r"^model\.", ""),
        ("qwen2", r"model\.embed_tokens", "lm_head"),
        ("llama3", "^", "model."),
        ("llama3", "^", "module._orig_mod."),
        ("llama3", "^", "base_model.model."),
        ("llama3", "^", "pretrained_model."),
        ("qwen3-moe", r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module._fsdp_wrapped_module."),
    ],
)
def test_tensors_under_other_names(copy, tiny_model, family, pattern, replacement):
    folder = copy(family)
    save_as_one(folder, {re.sub(pattern, replacement, n): t for n, t in tensors_of(folder).items()})
    check(folder, tiny_model(family))


@pytest.mark.parametrize("body", ["model.language_model.", "model.language_model.model."])
def test_gemma_with_an_image_encoder_as_it_is_in_memory(copy, tiny_model, body):
    folder = copy("gemma3")
    tensors = {re.sub(r"^model\.", body, n): t for n, t in tensors_of(folder).items()}
    save_as_one(folder, tensors | {"model.vision_tower.fc.weight": torch.ones(2)})
    text = json.loads((folder / "config.json").read_text())
    whole = {"model_type": "gemma3", "text_config": text, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(whole))
    (folder / "generation_config.json").unlink()
    check(folder, tiny_model("gemma3"))
    assert stated_end_token_ids(folder) == {text["eos_token_id"]}


@pytest.mark.parametrize(
    ("stored", "published"),
    [
        ("backbone.embeddings.weight", "model.embeddings.weight"),
        ("backbone.layers.0.mixer.D", "model.layers.0.mixer.D"),
        ("model.norm_f.weight", "model.norm_f.weight"),
        ("model.language_model.layers.1.mlp.gate.weight", "model.layers.1.mlp.gate.weight"),
        ("language_model.embed_tokens_per_layer.weight", "model.embed_tokens_per_layer.weight"),
        ("model.visual.blocks.0.attn.qkv.weight", None),
    ],
)
def test_the_names_of_hybrid_and_multimodal_checkpoints(stored, published):
    assert published_name(stored, "", ("visual.",)) == published


def test_a_value_head_and_doubles(copy):
    folder = copy("llama3")
    tensors = {name: tensor.double() for name, tensor in tensors_of(folder).items()}
    save_as_one(folder, tensors | {"v_head.summary.weight": torch.ones(1, 64)})
    check(folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama3", {"architectures": ["LLaMAForCausalLM"], "hidden_act": "swish"}),
        ("qwen2", {"architectures": ["FSDPQwen2ForCausalLM"]}),
        ("gemma3", {"hidden_activation": "gelu_new"}),
    ],
)
def test_other_spellings_of_one_config(copy, tiny_model, family, changes):
    folder = copy(family)
    edit_config(folder, **changes)
    check(folder)
    assert load(folder).chain_seed == load(tiny_model(family)).chain_seed


def test_a_mistral_with_layer_types_that_transformers_has_saved_again(copy, tmp_path):
    folder = copy("mistral-window")
    edit_config(folder, layer_types=["sliding_attention", "full_attention"])
    reference_model(folder).save_pretrained(tmp_path / "again")
    check(tmp_path / "again")


def test_a_config_that_points_to_another(copy):
    folder = copy("llama3")
    other = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 512}
    (folder / "config.4.0.0.json").write_text(json.dumps(other))
    edit_config(folder, configuration_files=["config.4.0.0.json"])
    expected = transformers.AutoConfig.from_pretrained(folder).max_position_embeddings
    assert read_config(folder).max_positions == expected == 512


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["pytorch_model.bin"], r"has pytorch_model\.bin, but pickled.*save_pretrained"),
        (["pytorch_model.bin.index.json"], "pickled.*save_pretrained"),
        (["model.fp16.safetensors"], r"model\.fp16\.safetensors.*rename it"),
        (["model.safetensors.index.fp16.json"], r"index\.fp16\.json.*rename it"),
        (["model-00001-of-00002.safetensors"], "need their index"),
        (["adapter_model.safetensors"], "PEFT adapter.*merge_and_unload"),
        ([SINGLE, "adapter_config.json"], "PEFT adapter.*merge_and_unload"),
    ],
)
def test_files_that_are_not_loaded_get_a_cause_and_a_cure(copy, files, message):
    folder = copy("llama3")
    save_as_one(folder, tensors_of(folder), files[0])
    for name in files[1:]:
        (folder / name).write_text("{}")
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_an_adapter_alone_is_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match=r"PEFT adapter.*merge_and_unload"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(2)}, "merge_and_unload"),
        ({"module.lm_head.weight": torch.ones(2)}, "under two names"),
        ({"lm_head.weight": torch.ones(0)}, "FSDP or DeepSpeed"),
        ({"lm_head.weight": None}, "tie_word_embeddings"),
    ],
)
def test_tensors_that_are_not_loaded_get_a_cause_and_a_cure(copy, changes, message):
    folder = copy("llama3")
    save_as_one(folder, {n: t for n, t in (tensors_of(folder) | changes).items() if t is not None})
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transformers_weights": "../model.safetensors"}, "is outside"),
        ({"transformers_weights": "adapter_model.bin"}, "neither a safetensors file"),
        ({"transformers_weights": "gone.safetensors"}, "remove transformers_weights"),
        ({"is_causal": False}, "is_causal False"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config is not supported"),
    ],
)
def test_options_that_would_change_the_answer_are_refused(copy, changes, message):
    folder = copy("llama3")
    edit_config(folder, **changes)
    with pytest.raises(StartupError, match=message):
        load(folder)
