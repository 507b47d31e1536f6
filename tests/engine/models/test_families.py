"""The options of the families with windows, experts or states, and their published forms."""

import dataclasses
import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.kernels.compiled import runnable_modules
from engine.kernels.native import NativeKernels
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
QWEN3_5_MOE = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
}
GEMMA4_PLAIN = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": False,
    "tie_word_embeddings": True,
}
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
    "qwen3.5": (QWEN3_5_MOE | {"tie_word_embeddings": True}, {FULL: 1, STATE: 1}),
    "gemma4": (
        GEMMA4_PLAIN | {"attention_k_eq_v": False, "attention_bias": True},
        {FULL: 2, WINDOW: 2},
    ),
    "nemotron-h": (
        {
            "hybrid_override_pattern": "MEM*E",
            "num_hidden_layers": 5,
            "mamba_head_dim": 80,
            "ssm_state_size": 19,
            "n_groups": 1,
            "conv_kernel": 2,
            "use_bias": True,
            "use_conv_bias": False,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": False,
            "moe_latent_size": None,
        },
        {FULL: 1, STATE: 2},
    ),
}


@pytest.mark.parametrize("family", VARIANTS)
def test_other_options_equal_transformers(tmp_path, family):
    options, layers = VARIANTS[family]
    folder = save_tiny_model(tmp_path, family, **options)
    assert pool_layers(read_config(folder)) == layers
    check(folder, ranks=2)


@pytest.mark.parametrize(("head_dim", "state_dim"), [(64, 128), (80, 128), (6, 3)])
def test_mamba_heads_of_any_size_on_every_cpu_back_end(tmp_path, head_dim, state_dim):
    sizes = {"mamba_head_dim": head_dim, "ssm_state_size": state_dim}
    folder = save_tiny_model(tmp_path, "nemotron-h", **sizes)
    check(folder, kernels=PlainKernels)
    for module in runnable_modules():
        check(folder, kernels=partial(NativeKernels, module, 2))


def test_gpt_oss_in_mxfp4_equals_its_dequantised_copy(tiny_model, tmp_path):
    quantised, dequantised = save_mxfp4_pair(tiny_model("gpt-oss"), tmp_path)
    check(quantised, dequantised, ranks=2)


VISION = {"hidden_size": 8, "intermediate_size": 8}
ENCODER = VISION | {"num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"vision_config": VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 64}}
# By model_type: the text model's family and options, and the rest of the config.
MULTIMODAL = {
    "gemma3": (
        "gemma3",
        {},
        {"vision_config": ENCODER | {"image_size": 32}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "gemma4",
        {"use_bidirectional_attention": "vision"},
        {
            "vision_config": ENCODER | {"num_key_value_heads": 1, "head_dim": 8},
            "audio_config": ENCODER | {"output_proj_dims": 8},
        },
    ),
    "gemma4_unified": (
        "gemma4",
        GEMMA4_PLAIN | {"model_type": "gemma4_unified_text"},
        {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8}, "audio_config": {}},
    ),
    "qwen3_5": ("qwen3.5", {}, QWEN_VISION),
    "qwen3_5_moe": ("qwen3.5", QWEN3_5_MOE, QWEN_VISION),
}


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_checkpoint_runs_as_its_text_model(tmp_path, model_type):
    family, options, others = MULTIMODAL[model_type]
    text_folder = save_tiny_model(tmp_path / "text", family, **options)
    text = reference_model(text_folder)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        tie_word_embeddings=text.config.tie_word_embeddings,
        **others,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    assert whole.num_parameters() > text.num_parameters()
    whole.save_pretrained(tmp_path / "whole")
    check(tmp_path / "whole", text_folder)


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


def test_qwen3_5s_published_configs_state_the_type_only_for_the_text_model(tmp_path):
    config = config_from(tmp_path, {"model_type": "qwen3_5", "text_config": {"dtype": "bfloat16"}})
    assert config.checkpoint_dtype == "bfloat16"


def test_such_a_gemma_3_keeps_the_type_in_its_stored_pages_keys(tmp_path):
    config = config_from(tmp_path, {"model_type": "gemma3", "text_config": {"dtype": "bfloat16"}})
    assert config.checkpoint_dtype == "float32"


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
    assert config.weight_bytes("bfloat16") == pytest.approx(14.3e9, rel=0.01)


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


def test_the_published_config_of_gemma_4_12b(tmp_path):
    text = {
        "model_type": "gemma4_unified_text",
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    }
    config = config_from(tmp_path, {"model_type": "gemma4_unified", "text_config": text})
    assert pool_layers(config) == {FULL: 8, WINDOW: 40}
    assert (config.kv_shape(FULL), config.kv_shape(WINDOW)) == ((1, 512), (8, 256))
    assert config.tp_sizes() == [1, 2, 4, 8, 16]
    assert config.weight_bytes("bfloat16") == pytest.approx(2 * 11.9e9, rel=0.01)


def test_the_published_config_of_nemotron_3_nano_4b(tmp_path):
    fields = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
        "hidden_size": 3136,
        "intermediate_size": 12544,
        "num_attention_heads": 40,
        "mamba_num_heads": 96,
        "mamba_head_dim": 80,
        "time_step_limit": [0.0, float("inf")],
    }
    config = config_from(tmp_path, fields)
    assert pool_layers(config) == {FULL: 4, STATE: 21}
    assert config.tp_sizes() == [1, 2, 4, 8, 40]
    assert config.weight_bytes("bfloat16") == pytest.approx(2 * 3.97e9, rel=0.01)


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        (
            "gemma4_text",
            {"use_bidirectional_attention": "all"},
            "use_bidirectional_attention 'all'",
        ),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "num_kv_shared_layers 28"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"n_groups": 3}, "mamba_num_heads 128"),
        ("nemotron_h", {"n_group": 3}, "n_group 3"),
        ("qwen3_5_text", {"hidden_act": "relu"}, "hidden_act 'relu'"),
    ],
)
def test_an_option_that_is_not_computed_is_refused_by_name(tmp_path, model_type, fields, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | fields))
    with pytest.raises(StartupError, match=f"{message}.* is not supported"):
        read_config(tmp_path, "native")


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
