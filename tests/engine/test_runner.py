import shutil

import pytest

from engine.kernels.plain import PlainKernels
from engine.kernels.select import best_kernels
from engine.model_loader.loader import LoadedModel
from engine.runner import CpuRunner
from tests.generation import assert_references, generate, nan_pools
from tests.models import FAMILIES, random_prompt, reference_logprobs, reference_model
from wire.settings import Settings


def load(folder, kernels, **settings):
    model = LoadedModel(folder, Settings("any", **settings), kernels)
    return CpuRunner(model, nan_pools(model))


@pytest.mark.parametrize("kernels", [PlainKernels, lambda: best_kernels(2)], ids=["plain", "best"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_transformers(tiny_model, family, kernels):
    prompts = [random_prompt(n, n) for n in (1, 7, 8, 9, 50, 211)]
    runner = load(tiny_model(family), kernels(), dtype="float32", page_size=8)
    assert_references(tiny_model(family), prompts, generate(runner, prompts, 12, chunk_tokens=37))


@pytest.mark.slow
def test_smollm_equals_transformers(smollm):
    prompts = [random_prompt(n, n) for n in (5, 16, 150)]
    runner = load(smollm, best_kernels(2), dtype="float32")
    assert_references(smollm, prompts, generate(runner, prompts, 8, chunk_tokens=64))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.005)])
def test_16_bit_types_stay_close(tiny_model, dtype, tolerance):
    folder, prompt = tiny_model("llama3"), random_prompt(0, 100)
    runner = load(folder, best_kernels(2), dtype=dtype)
    [tokens] = generate(runner, [prompt], 10, chunk_tokens=64)
    expected = reference_logprobs(folder, prompt, [token.id for token in tokens])
    assert runner.model.layout.dtype == dtype
    for token, row in zip(tokens, expected, strict=True):
        assert token.logprob == pytest.approx(float(row[token.id]), abs=tolerance)


def test_dummy_weights_need_only_a_config_and_agree_between_workers(tiny_model, tmp_path):
    shutil.copy(tiny_model("qwen3") / "config.json", tmp_path)
    first, second = (load(tmp_path, best_kernels(1), load_format="dummy") for _ in range(2))
    [tokens] = generate(first, [[5, 6, 7]], 5, chunk_tokens=8)
    assert generate(second, [[5, 6, 7]], 5, chunk_tokens=8) == [tokens]
    assert all(-10 < token.logprob < 0 for token in tokens)
    real = load(tiny_model("qwen3"), best_kernels(1))
    assert first.model.chain_seed == second.model.chain_seed != real.model.chain_seed


@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_of_the_weights_follows_from_the_config(tiny_model, family):
    matrices = [
        parameter
        for name, parameter in reference_model(tiny_model(family)).named_parameters()
        if parameter.ndim > 1 and not name.endswith(("bias", "conv1d.weight"))
    ]
    config = load(tiny_model(family), PlainKernels()).model.config
    if config.arch.keys_as_values:  # its k_proj is held twice
        matrices.append(reference_model(tiny_model(family)).model.layers[1].self_attn.k_proj.weight)
    assert config.weight_bytes("float16") == 2 * sum(matrix.numel() for matrix in matrices)
