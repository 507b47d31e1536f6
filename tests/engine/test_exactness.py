"""A token's KV, state and logprobs depend on the tokens before it, and on nothing else.

tests/cluster/cache/test_exactness.py adds the tiers, the hand-off, retraction and recovery.
"""

import random
from dataclasses import replace

import pytest
import torch

from engine.batch import Scoring
from engine.kernels.compiled import runnable_modules
from engine.kernels.native import NativeKernels
from engine.model_loader.loader import LoadedModel
from engine.models.rope import Rope, Rotary
from engine.runner import CpuRunner
from tests.generation import POOL_PAGES, nan_pools, row_of
from tests.models import FAMILIES, random_prompt, save_model_with_large_keys, save_tiny_model
from tests.ranks import Ranks
from wire.settings import Settings

TOP_LOGPROBS = 2


class Worker:
    """A model's ranks over one set of pools, with a runner for each number of threads."""

    def __init__(self, folder, module, ranks, thread_counts, **settings):
        self.pools = {}

        def runner_of(threads):
            def load(collectives):
                kernels = NativeKernels(module, threads)
                model = LoadedModel(
                    folder, Settings("tiny", **settings), kernels, collectives=collectives
                )
                return CpuRunner(model, self.pools.setdefault(model.shard.rank, nan_pools(model)))

            return Ranks(ranks, load)

        self.runners = [runner_of(threads) for threads in thread_counts]
        self._model = self.runners[0].runners[0].model

    def score(self, sequences, steps):
        """Takes (runner, {sequence: tokens}) for each step. Returns every token's logprobs."""
        scored = [[] for _ in sequences]
        for runner, lengths in steps:
            rows = [self._row(sequences, i, len(scored[i]), n) for i, n in lengths.items()]
            tokens = iter(runner.launch(rows)())
            for i, length in lengths.items():
                scored[i] += [next(tokens) for _ in range(length)]
        return scored

    def _row(self, sequences, index, start, length):
        token_ids = sequences[index][start : start + length + 1]
        pages = list(range(index, POOL_PAGES, len(sequences)))
        row = row_of(self._model, token_ids[:-1], start, pages, None)
        return replace(row, scoring=Scoring(token_ids[1:], TOP_LOGPROBS))


def random_steps(rng, runners, lengths):
    """Any of the sequences in any order, each with one token or with a chunk of any size."""
    left = dict(enumerate(lengths))
    while left:
        batch = rng.sample(sorted(left), rng.randint(1, len(left)))
        step = {i: min(left[i], rng.randint(1, rng.choice((1, 1, 7, 90)))) for i in batch}
        left = {i: rest for i, tokens in left.items() if (rest := tokens - step.get(i, 0))}
        yield rng.choice(runners), step


def check_any_schedule(seed, folder, module, ranks, **settings):
    rng = random.Random(seed)
    settings["page_size"] = rng.choice((13, 16, 64))
    lengths = [rng.randint(1, 40), rng.randint(41, 256), rng.randint(257, 700)]
    sequences = [random_prompt(rng.random(), length + 1) for length in lengths]

    whole = Worker(folder, module, ranks, [1], **settings)
    expected = whole.score(sequences, [(*whole.runners, {i: n}) for i, n in enumerate(lengths)])
    mixed = Worker(folder, module, ranks, [1, 3], **settings)
    assert mixed.score(sequences, random_steps(rng, mixed.runners, lengths)) == expected
    for rank, pools in whole.pools.items():
        for component, pool in pools.items():
            assert torch.equal(
                mixed.pools[rank][component].view(torch.uint8), pool.view(torch.uint8)
            )


@pytest.fixture(params=runnable_modules(), ids=lambda module: module.__name__)
def module(request):
    return request.param


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(family, dtype) for family in FAMILIES for dtype in ("float32", "bfloat16")]
    + [(family, "float16") for family in ("llama-biased", "gpt-oss", "gemma4", "deepseek-v3.2")],
)
def test_any_batches_chunks_and_threads(tiny_model, module, family, dtype):
    check_any_schedule(f"{family} {dtype}", tiny_model(family), module, 1, dtype=dtype)


@pytest.mark.parametrize("family", ["llama-biased", "qwen3", "gpt-oss", "gemma4", "nemotron-h"])
def test_any_batches_chunks_and_threads_with_fp8_kv(tiny_model, module, family):
    check_any_schedule(family, tiny_model(family), module, 1, kv_cache_dtype="fp8")


def test_any_batches_chunks_and_threads_with_a_key_bias_beside_fp8_kv(tmp_path, module):
    check_any_schedule(0, save_model_with_large_keys(tmp_path), module, 2, kv_cache_dtype="fp8")


# Four, since the parts of two ranks have only one order to be added in.
@pytest.mark.parametrize("family", ["llama-biased", "gemma3", "gpt-oss", "qwen3-next", "glm-5"])
def test_any_batches_chunks_and_threads_on_four_ranks(tiny_model, family):
    check_any_schedule(family, tiny_model(family), runnable_modules()[0], 4, dtype="float32")


@pytest.mark.parametrize(
    ("family", "name", "ranks"),
    [
        *(
            ("qwen3-moe", "fp8-tensor", 1),
            ("qwen3.5", "fp8-block", 1),
            ("llama3", "fp8-channel", 1),
        ),
        *(("qwen3-moe", "awq", 4), ("llama3", "gptq-desc-act", 1), ("qwen3-moe", "gptq-v2", 1)),
        *(("gemma4", "int4", 1), ("llama3", "mixed", 1), ("gpt-oss", "mxfp4", 1)),
    ],
)
def test_any_batches_chunks_and_threads_with_quantised_weights(
    quantised_model, module, family, name, ranks
):
    check_any_schedule(name, quantised_model(family, name)[0], module, ranks, dtype="bfloat16")


# Between them: LayerNorm, exact GELU, both kinds of router, chunks, complex RoPE and LongRoPE.
@pytest.mark.parametrize(
    ("name", "ranks", "dtype"),
    [
        ("gpt_neox", 1, "float16"),
        ("glm4_moe", 1, "float32"),
        ("llama4", 1, "bfloat16"),
        ("phi3", 1, "float32"),
        ("mixtral", 4, "float32"),
    ],
)
def test_any_batches_chunks_and_threads_on_the_transformers_back_end(tiny_type, name, ranks, dtype):
    settings = {"dtype": dtype, "max_model_len": 1024}
    check_any_schedule(name, tiny_type(name), runnable_modules()[0], ranks, **settings)


def test_sizes_that_fill_no_vector(tmp_path, module):
    """torch may treat the last elements of a tensor apart, and those change with the batch."""
    sizes = {"hidden_size": 38, "head_dim": 12, "num_attention_heads": 3, "num_key_value_heads": 1}
    sizes |= {"linear_key_head_dim": 7, "linear_value_head_dim": 6, "num_experts": 5}
    folder = save_tiny_model(tmp_path, "qwen3-next", partial_rotary_factor=0.5, **sizes)
    check_any_schedule(0, folder, module, 1, dtype="float32")


def test_a_positions_angles_do_not_depend_on_its_batch():
    rotary = Rotary(
        Rope(tuple(0.3**pair for pair in range(5)), 1.0, 2**20), 10, torch.device("cpu")
    )
    rng = random.Random(0)
    positions = torch.tensor([rng.randrange(2 ** rng.randint(1, 20)) for _ in range(2000)])
    alone = [torch.cat(rotary.at(position), 1) for position in positions.split(1)]
    assert torch.equal(torch.cat(rotary.at(positions), 1), torch.cat(alone))
