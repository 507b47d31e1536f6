"""The options of the families with windows, experts or states, and their published forms."""

import dataclasses
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.kernels.plain import PlainKernels
from engine.kernels.select import best_kernels
from engine.model_loader.config_file import read_config
from engine.model_loader.loader import LoadedModel
from engine.models.architecture import ArchitectureOptions
from engine.runner import CpuRunner
from kvstore.memory.page_ids import FULL, STATE, WINDOW
from tests.generation import assert_references, generate, nan_pools
from tests.models import random_prompt, reference_model, save_tiny_model
from tests.mxfp4 import QUANTIZATION_CONFIG, save_mxfp4_pair
from tests.ranks import Ranks
from wire.errors import StartupError
from wire.settings import Settings

PROMPTS = [random_prompt(n, n) for n in (1, 17, 70)]
SLIDING, WHOLE, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def check(folder, reference=None, ranks=1, kernels=lambda: best_kernels(1)):
    def load(collectives):
        settings = Settings("tiny", dtype="float32")
        model = LoadedModel(folder, settings, kernels(), collectives=collectives)
        return CpuRunner(model, nan_pools(model))

    outputs = generate(Ranks(ranks, load), PROMPTS, 4, chunk_tokens=21)
    assert_references(reference or folder, PROMPTS, outputs)


def config_from(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(folder)


def pool_layers(config):
    return {
        component: layout.layers
        for component, layout in config.layouts(Settings("any", page_size=16)).items()
    }


@pytest.mark.parametrize(("window_tokens", "reach_pages"), [(2, 1), (5, 1), (17, 1), (18, 2)])
def test_windows_of_any_size(tmp_path, window_tokens, reach_pages):
    folder = save_tiny_model(tmp_path, "mistral-window", sliding_window=window_tokens)
    assert read_config(folder).reach_pages(16) == {WINDOW: reach_pages}
    assert pool_layers(read_config(folder)) == {FULL: 0, WINDOW: 2}
    check(folder)
    check(folder, kernels=PlainKernels)


WINDOWED = {"use_sliding_window": True, "sliding_window": 9}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "qwen2": (WINDOWED | {"max_window_layers": 1}, {FULL: 1, WINDOW: 1}),
    "qwen3": (WINDOWED | {"max_window_layers": 0}, {FULL: 0, WINDOW: 2}),
    "mistral-window": ({"layer_types": [WHOLE, SLIDING]}, {FULL: 1, WINDOW: 1}),
    "qwen3-moe": (
        WINDOWED | {"mlp_only_layers": [], "decoder_sparse_step": 2, "norm_topk_prob": False},
        {FULL: 0, WINDOW: 2},
    ),
    "gemma3": (
        {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, WHOLE, SLIDING, WHOLE],
            "hidden_size": 40,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
        {FULL: 2, WINDOW: 2},
    ),
    "qwen3-next": (
        {
            "num_hidden_layers": 4,
            "layer_types": [LINEAR, WHOLE, LINEAR, WHOLE],
            "attention_bias": True,
            "rope_parameters": YARN | {"rope_theta": 5000.0},
        },
        {FULL: 2, STATE: 2},
    ),
}


@pytest.mark.parametrize("family", VARIANTS)
def test_other_options_equal_transformers(tmp_path, family):
    options, layers = VARIANTS[family]
    folder = save_tiny_model(tmp_path, family, **options)
    assert pool_layers(read_config(folder)) == layers
    check(folder, ranks=2)


def test_gpt_oss_in_mxfp4_equals_its_dequantised_copy(tiny_model, tmp_path):
    quantised, dequantised = save_mxfp4_pair(tiny_model("gpt-oss"), tmp_path)
    check(quantised, dequantised, ranks=2)


def test_gemma_with_an_image_encoder_runs_as_its_text_model(tiny_model, tmp_path):
    text = reference_model(tiny_model("gemma3"))
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    check(tmp_path, tiny_model("gemma3"))


def test_qwen3_nexts_drafting_head_is_the_only_extra_that_it_may_have(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3-next"), tmp_path / "model")
    shard = min(folder.glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(2)}, shard)
    check(folder, tiny_model("qwen3-next"))
    save_file(tensors | {"vision_tower.fc.weight": torch.ones(2)}, shard)
    with pytest.raises(StartupError, match="does not use, such as vision_tower"):
        check(folder)


def test_the_published_config_of_gemma_3_12b(tmp_path):
    text = {
        "model_type": "gemma3_text",
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_attention_heads": 16,
        "num_hidden_layers": 48,
        "num_key_value_heads": 8,
        "rope_local_base_freq": 10000,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "rope_theta": 1000000,
        "sliding_window": 1024,
        "sliding_window_pattern": 6,
    }
    fields = {"model_type": "gemma3", "text_config": text, "torch_dtype": "bfloat16"}
    config = config_from(tmp_path, fields)
    assert pool_layers(config) == {FULL: 8, WINDOW: 40}
    assert config.reach_pages(16) == {WINDOW: 64}
    assert config.ropes[FULL].frequencies[64] == pytest.approx(1e6**-0.5 / 8)
    assert config.ropes[WINDOW].frequencies[64] == pytest.approx(1e4**-0.5)
    assert config.weight_bytes(config.checkpoint_dtype) == pytest.approx(2 * 11.77e9, rel=0.01)


def test_the_published_config_of_gpt_oss_20b(tmp_path):
    yarn = {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    fields = {
        "model_type": "gpt_oss",
        "experts_per_token": 4,
        "layer_types": [SLIDING, WHOLE] * 12,
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": QUANTIZATION_CONFIG,
        "rope_scaling": YARN | yarn,
        "rope_theta": 150000,
    }
    config = config_from(tmp_path, fields)
    assert pool_layers(config) == {FULL: 12, WINDOW: 12}
    assert (config.checkpoint_dtype, config.max_positions) == ("bfloat16", 131072)
    assert config.weight_bytes("bfloat16") == pytest.approx(2 * 20.9e9, rel=0.01)


def test_the_published_config_of_qwen3_next_80b(tmp_path):
    fields = {
        "model_type": "qwen3_next",
        "full_attention_interval": 4,
        "partial_rotary_factor": 0.25,
        "rope_scaling": None,
        "rope_theta": 10000000,
    }
    config = config_from(tmp_path, fields)
    assert pool_layers(config) == {FULL: 12, STATE: 36}
    assert config.reach_pages(16) == {STATE: 1}
    assert len(config.ropes[FULL].frequencies) == 32
    assert config.tp_sizes() == [1, 2, 4, 8, 16]
    assert config.weight_bytes("bfloat16") == pytest.approx(2 * 80e9, rel=0.01)


def test_ranks_must_suit_the_delta_nets_heads_too(tmp_path):
    fields = {"model_type": "qwen3_next", "linear_num_key_heads": 6, "linear_num_value_heads": 6}
    assert config_from(tmp_path, fields).tp_sizes() == [1, 2]


def test_every_option_is_part_of_a_models_identity(tiny_model):
    config = read_config(tiny_model("llama3"))
    variants = [
        ArchitectureOptions(),
        *(
            ArchitectureOptions(**{field.name: 7})
            for field in dataclasses.fields(ArchitectureOptions)
        ),
    ]
    identities = {dataclasses.replace(config, arch=arch).identity() for arch in variants}
    assert len(identities) == len(variants)
