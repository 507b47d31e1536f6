"""Whole quantised models: their answers, their memory and their page keys."""

import functools
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from engine.kernels.plain import PlainKernels
from engine.kernels.select import best_kernels
from engine.kernels.weight import QuantizedWeight
from engine.model_loader.config_file import read_config
from engine.model_loader.loader import LoadedModel
from engine.runner import CpuRunner
from tests.engine.quantization.checkpoints import FORMATS, Format, save_pair, tensors_of
from tests.generation import assert_references, generate, nan_pools
from tests.models import random_prompt, reference_model
from tests.mxfp4 import save_copy
from tests.ranks import Ranks
from wire.errors import StartupError
from wire.settings import Settings

PROMPTS = [random_prompt(0, 30)]
# Every format has a dense layer and experts. Every other kind of layer has a format of each kind.
CASES = [("qwen3-moe", name) for name in FORMATS] + [
    *(("qwen3-next", "fp8-block"), ("qwen3-next", "gptq-desc-act")),
    *(("qwen3.5", "fp8-block"), ("qwen3.5", "mixed")),
    *(("gemma4", "fp8-tensor"), ("gemma4", "int4"), ("gemma3", "awq")),
    *(("nemotron-h", "fp8-block"), ("nemotron-h", "awq")),
    *(("llama3", "mixed"), ("llama-biased", "fp8-channel"), ("qwen2", "gptq")),
    *(("deepseek-v3", "awq"), ("deepseek-v3.2", "fp8-block")),
    ("gpt-oss", "mxfp4"),
]


class CountingKernels(PlainKernels):
    """Adds up the bytes of the matrices that it is given."""

    held_bytes = 0

    @property
    def latent(self):
        return SimpleNamespace(pack_heads=lambda weights: self.pack(weights, None))

    def pack(self, weight, bias):
        is_quantised = isinstance(weight, QuantizedWeight)
        tensors = [weight.codes, weight.scales, weight.zeros] if is_quantised else [weight]
        self.held_bytes += sum(tensor.nbytes for tensor in tensors if tensor is not None)
        return super().pack(weight, bias)


def load(folder, kernels=None, **settings):
    return LoadedModel(folder, Settings("tiny", **settings), kernels or PlainKernels())


def answers(folder, ranks, **settings):
    def runner(collectives):
        tiny = Settings("tiny", **settings)
        model = LoadedModel(folder, tiny, best_kernels(1), collectives=collectives)
        return CpuRunner(model, nan_pools(model))

    return generate(Ranks(ranks, runner), PROMPTS, 3, chunk_tokens=32)


def check(pair, *rank_counts):
    for ranks in rank_counts:
        assert_references(pair[1], PROMPTS, answers(pair[0], ranks))


def with_options(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("family", "name"), CASES)
def test_it_equals_transformers_on_its_dequantised_copy(quantised_model, family, name):
    pair = quantised_model(family, name)
    check(pair, *{1, max(read_config(pair[0]).tp_sizes())})


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-block", "int4"])
def test_stacked_experts(tiny_model, tmp_path, name):
    shutil.copytree(
        tiny_model("qwen3-moe"), tmp_path / "a", ignore=shutil.ignore_patterns("model*")
    )
    reference_model(tiny_model("qwen3-moe")).save_pretrained(
        tmp_path / "a", save_original_format=False
    )
    pair = save_pair(tmp_path / "a", tmp_path, FORMATS[name])
    assert any(re.search(r"experts\.gate_up_proj_scale", name) for name in tensors_of(pair[0]))
    check(pair, 1, 2)


@pytest.mark.parametrize("name", ["fp8-channel", "gptq-desc-act", "mixed"])
def test_on_the_transformers_back_end(quantised_model, name):
    folder, dequantised = quantised_model("qwen3-moe", name)
    ranks = min(2, max(read_config(folder).tp_sizes()))
    assert_references(dequantised, PROMPTS, answers(folder, ranks, model_impl="transformers"))


def test_a_quantised_embedding_that_is_the_head_too(tiny_model, tmp_path):
    config, packers = FORMATS["int4"]
    (pack,) = packers.values()
    check(save_pair(tiny_model("qwen2"), tmp_path, Format(config, {".*": pack})), 2)


@pytest.mark.parametrize("body", ["model.language_model.", "language_model.model."])
def test_a_multimodal_checkpoint_names_modules_its_own_way(quantised_model, tmp_path, body):
    source, dequantised = quantised_model("qwen3.5", "mixed")
    tensors = {re.sub(r"^model\.", body, n): t for n, t in tensors_of(source).items()}
    text = json.loads((source / "config.json").read_text().replace('"model.', f'"{body}'))
    whole = {"model_type": "qwen3_5", "quantization_config": text.pop("quantization_config")}
    tensors["model.visual.blocks.0.attn.qkv.weight_packed"] = torch.ones(2)
    folder = save_copy(source, tmp_path / "whole", tensors, whole | {"text_config": text})
    check((folder, dequantised), 1)
    scheme_of = read_config(folder).quantization.scheme_of
    assert scheme_of("model.layers.1.self_attn.v_proj") is None
    assert scheme_of("model.layers.1.self_attn.q_proj").kind == "int4"


def test_the_tensors_decide_where_the_configs_names_match_nothing(quantised_model, tmp_path):
    source, dequantised = quantised_model("llama3", "mixed")
    groups = FORMATS["mixed"].config["config_groups"]
    renamed = {name: group | {"targets": ["other"]} for name, group in groups.items()}
    check((with_options(source, tmp_path / "a", config_groups=renamed, ignore=[]), dequantised), 1)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_stored_and_random_weights_take_the_planned_memory(quantised_model, family, name):
    folder, dequantised = quantised_model(family, name)

    def held_bytes(folder, **settings):
        load(folder, kernels := CountingKernels(), dtype="bfloat16", **settings)
        return kernels.held_bytes

    planned_bytes = read_config(folder).weight_bytes("bfloat16")
    # The plan leaves out a short group's and a whole row's scale, which only tiny rows notice.
    assert held_bytes(folder) == pytest.approx(planned_bytes, rel=0.06)
    assert held_bytes(folder, load_format="dummy") == held_bytes(folder)
    assert planned_bytes < 0.85 * read_config(dequantised).weight_bytes("bfloat16")


@pytest.mark.parametrize("name", ["fp8-block", "awq"])
def test_random_weights_are_one_model_at_any_number_of_ranks(quantised_model, name):
    folder, _ = quantised_model("qwen3-moe", name)
    (alone,), (split,) = (answers(folder, ranks, load_format="dummy") for ranks in (1, 2))
    assert [t.logprob for t in split] == pytest.approx([t.logprob for t in alone], abs=1e-4)
    assert len({token.logprob for token in alone}) > 1


@pytest.mark.parametrize("ranks", [1, 4])
def test_mxfp4_gives_the_bits_that_it_gave_when_it_was_expanded(quantised_model, ranks):
    folder, dequantised = quantised_model("gpt-oss", "mxfp4")
    assert answers(folder, ranks) == answers(dequantised, ranks)
    assert read_config(folder).identity() == read_config(dequantised).identity()


def test_page_keys_cover_how_equal_tensors_are_read(quantised_model, tmp_path):
    folder, _ = quantised_model("qwen3-moe", "gptq")
    version_2 = with_options(folder, tmp_path / "a", checkpoint_format="gptq_v2")
    annotated = with_options(folder, tmp_path / "b", damp_percent=0.1, meta={"uri": "elsewhere"})
    assert load(version_2).chain_seed != load(folder).chain_seed == load(annotated).chain_seed
    dummy = functools.partial(load, load_format="dummy")
    assert len({dummy(each).chain_seed for each in quantised_model("gpt-oss", "mxfp4")}) == 2


@pytest.mark.parametrize(
    ("family", "name", "sizes"),
    [
        ("qwen3-moe", "gptq-desc-act", [1]),
        ("qwen3-moe", "int4-actorder", [1]),
        ("llama-biased", "fp8-channel", [1, 2, 4]),
        ("llama-biased", "fp8-block", [1]),  # its heads have 10 inputs
        ("nemotron-h", "awq", [1, 2]),  # its shared expert has 24
        ("qwen3-moe", "awq", [1, 2, 4]),
    ],
)
def test_the_numbers_of_ranks_that_its_groups_allow(quantised_model, family, name, sizes):
    assert read_config(quantised_model(family, name)[0]).tp_sizes() == sizes


def test_a_layer_whose_experts_differ_is_refused(tiny_model, tmp_path):
    config, packers = FORMATS["awq"]
    form = Format(config, {r".*experts\.2\.": None} | packers)
    with pytest.raises(StartupError, match=r"experts 0 and 2 of model.layers.1.mlp.experts are"):
        load(save_pair(tiny_model("qwen3-moe"), tmp_path, form)[0])
