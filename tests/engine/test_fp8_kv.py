"""How far FP8 KV moves a model from transformers. test_exactness.py has its exactness."""

from dataclasses import replace

import pytest
import torch

from deploy.resources.node_memory import rank_bytes
from engine.batch import Scoring
from engine.kernels import fp8_kv
from engine.kernels.plain import PlainKernels
from engine.kernels.select import best_kernels
from engine.model_loader.loader import LoadedModel
from engine.models import attention, key_bias
from engine.runner import CpuRunner
from kvstore.memory.page_ids import STATE
from tests.engine.quantization.checkpoints import tensors_of
from tests.generation import nan_pools, row_of
from tests.models import FAMILIES, random_prompt, reference_logprobs, save_model_with_large_keys
from tests.mxfp4 import save_copy
from tests.ranks import Ranks
from wire.settings import Settings

PROMPT = random_prompt(0, 100)
SETTINGS = Settings("tiny", kv_cache_dtype="fp8")


def logprob_error(folder, kernels=None, ranks=1, settings=SETTINGS):
    """The mean, over a prompt's tokens."""

    def load(collectives):
        model = LoadedModel(folder, settings, kernels or best_kernels(1), collectives=collectives)
        return CpuRunner(model, nan_pools(model))

    runner = Ranks(ranks, load)
    row = row_of(runner.runners[0].model, PROMPT[:-1], 0, list(range(10)), None)
    scored = runner.launch([replace(row, scoring=Scoring(PROMPT[1:], 0))])()
    expected = reference_logprobs(folder, PROMPT[:1], PROMPT[1:])[range(len(scored)), PROMPT[1:]]
    return float((torch.tensor([token.logprob for token in scored]) - expected).abs().mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_stays_near_transformers(tiny_model, family):
    # Gemma 4 does not scale its scores down, so random weights make them very large. A random
    # indexer's picks are not the keys that matter, so a pick that rounding moves costs much.
    most_error = 0.2 if family in ("gemma4", "deepseek-v3.2", "glm-5") else 0.07
    assert 1e-3 < logprob_error(tiny_model(family)) < most_error


@pytest.mark.parametrize("family", ["gemma4", "qwen3-next"])
def test_kv_takes_a_byte_a_value_and_a_state_keeps_its_type(tiny_model, family):
    usual, fp8 = (
        LoadedModel(tiny_model(family), settings, PlainKernels())
        for settings in (Settings("tiny"), SETTINGS)
    )
    assert fp8.chain_seed != usual.chain_seed
    assert len(usual.layouts) == 2
    for component, layout in usual.layouts.items():
        assert layout.page_bytes == fp8.layouts[component].page_bytes * (4, 1)[component == STATE]


def test_a_large_key_bias_costs_no_accuracy(tmp_path, monkeypatch):
    folder = save_model_with_large_keys(tmp_path)
    errors = [logprob_error(folder, *each) for each in [(), (PlainKernels(),), (None, 2)]]
    monkeypatch.setattr(key_bias, "_LARGE_RMS", 1e9)
    assert max(errors) < 0.03 < logprob_error(folder) / 5


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_large_weights_in_the_norm_of_keys_cost_no_accuracy(tiny_model, tmp_path, model_impl):
    tensors = tensors_of(tiny_model("qwen3"))
    for name, tensor in tensors.items():
        if name.endswith(("q_norm.weight", "k_norm.weight")):  # which leaves every score as it is
            tensor.view(2, -1)[:, -1] *= 20 if "k_norm" in name else 1 / 20
    folder = save_copy(tiny_model("qwen3"), tmp_path / "a", tensors, {})
    settings = replace(SETTINGS, model_impl=model_impl)
    for kernels in (None, PlainKernels()):
        assert logprob_error(folder, kernels, settings=settings) < 0.03


def test_the_memory_check_counts_a_table_for_every_layer_with_a_bias(tiny_model, monkeypatch):
    monkeypatch.setattr(key_bias, "_LARGE_RMS", 0.0)
    tables = []
    monkeypatch.setattr(
        attention, "bias_table", lambda *args: tables.append(key_bias.bias_table(*args))
    )
    config = LoadedModel(tiny_model("qwen2"), SETTINGS, PlainKernels()).config
    usual, fp8 = (rank_bytes(s, config, "decode", 0, 0, False) for s in (Settings("m"), SETTINGS))
    assert fp8 - usual == sum(table.nbytes for table in tables) > 0


@pytest.mark.parametrize("dim", [64, 80, 96, 128])
def test_spreading_keeps_scores_and_lessens_the_error_of_large_elements(dim):
    torch.manual_seed(0)
    sizes = torch.ones(dim)
    sizes[[dim // 2 - 1, -1]] = 20
    queries, keys = torch.randn(2, 200, dim) * sizes
    exact = queries @ keys.T

    def error(queries, keys):
        return (queries @ keys.to(fp8_kv.DTYPE).float().T - exact).std()

    spread = fp8_kv.spread(queries), fp8_kv.spread(keys)
    torch.testing.assert_close(spread[0] @ spread[1].T, exact, atol=1e-3, rtol=1e-5)
    assert error(*spread) < error(queries, keys) / 3


def test_what_stored_pages_depend_on_does_not_change():
    spread = fp8_kv.spread(torch.tensor([1.0, 2, 4, 8, 16, 32]))
    assert spread.tolist() == [-2.5, 11.5, 14.5, -21.5, -5.0, 23.0]
    assert [key_bias.is_large(torch.tensor([[0, 0], [rms, -rms]])) for rms in (4, 4.01)] == [0, 1]
