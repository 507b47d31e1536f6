"""The whole CUDA back end: kernels, graphs, sampling, and steps queued one ahead."""

from dataclasses import replace

import pytest
import torch

from engine.batch import BatchRow, Scoring, previous_draw
from engine.cuda.graphs import Bucket, decode_buckets
from engine.cuda.runner import rehearse
from engine.kernels.plain import PlainKernels
from engine.model_loader.loader import LoadedModel
from engine.runner import CpuRunner
from engine.sampling.grammars import bits_of
from engine.sampling.logits_processor import LogitsAdjustment
from tests.generation import assert_references, generate, nan_pools, row_of
from tests.gpu.loading import load_runner
from tests.models import (
    TINY_VOCAB,
    assert_reference,
    random_prompt,
    reference_logprobs,
    save_tiny_model,
)
from wire.sampling import SamplingParams
from wire.settings import Settings

# With chunks of 20, these give mixed batches, then full graphs, then padded ones.
PROMPTS = [random_prompt(n, n) for n in (1, 16, 17, 45)]


def load(folder, gpu, dtype="float32", graph_rows=4, plain_sampling=False, **settings):
    buckets = decode_buckets(graph_rows) if graph_rows else ()
    settings["dtype"] = dtype
    return load_runner(folder, gpu, buckets, plain_sampling=plain_sampling, **settings)[0]


@pytest.mark.parametrize(
    ("family", "graph_rows"), [("llama3", 4), ("llama-biased", 0), ("qwen2", 0), ("qwen3", 2)]
)
def test_answers_equal_transformers(tiny_model, gpu, family, graph_rows):
    runner = load(tiny_model(family), gpu, graph_rows=graph_rows)
    outputs = generate(runner, PROMPTS, 5 if graph_rows else 2, chunk_tokens=20)
    assert_references(tiny_model(family), PROMPTS, outputs)


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next"])
def test_windows_experts_and_states_equal_transformers(tmp_path, gpu, family):
    """The long prompt's second chunk has lost a window page, and its last step is a graph."""
    folder = save_tiny_model(tmp_path, family, sliding_window=3)
    prompts = [random_prompt(n, n) for n in (1, 8)]
    runner = load(folder, gpu, graph_rows=1, page_size=4)
    assert_references(folder, prompts, generate(runner, prompts, 2, chunk_tokens=6))


def test_a_seed_gives_the_tokens_that_it_gives_on_a_cpu(tiny_model, gpu):
    folder, sampling = tiny_model("llama3"), SamplingParams(temperature=1.1, top_p=0.9, seed=5)
    model = LoadedModel(folder, Settings("tiny"), PlainKernels())
    runners = [load(folder, gpu, graph_rows=1), CpuRunner(model, nan_pools(model))]
    on_gpu, on_cpu = (generate(runner, PROMPTS[1:2], 6, 20, sampling) for runner in runners)
    assert on_gpu == on_cpu


@pytest.mark.parametrize("plain", [False, True], ids=["triton", "plain"])
def test_adjustments_and_scoring_give_what_they_give_on_a_cpu(tiny_model, gpu, monkeypatch, plain):
    if plain:
        monkeypatch.delattr("engine.cuda.triton_sampler.draw")
        monkeypatch.delattr("engine.cuda.triton_sampler.describe")
    monkeypatch.setattr("engine.batch.SCORED_SLICE_TOKENS", 4)
    folder, prompt = tiny_model("llama3"), PROMPTS[2][:7]
    model = LoadedModel(folder, Settings("tiny"), PlainKernels())
    adjustment = LogitsAdjustment(
        bits_of(range(100), TINY_VOCAB), 3.0, {11: 1.5}, bits_of([9, 11, 299], TINY_VOCAB)
    )
    rows = [
        BatchRow(prompt[:3], 0, [1], None, scoring=Scoring(prompt[1:4], 0)),
        BatchRow(prompt, 0, [2], SamplingParams(top_logprobs=1)),
        BatchRow(
            prompt,
            0,
            [3],
            SamplingParams(1.0, top_logprobs=1),
            adjustment=adjustment,
            scoring=Scoring(prompt[1:], 2),
        ),
    ]
    runners = [
        load(folder, gpu, graph_rows=0, plain_sampling=plain),
        CpuRunner(model, nan_pools(model)),
    ]
    on_gpu, on_cpu = (runner.launch(rows)() for runner in runners)
    assert on_cpu[1].id in (9, 11, 299)
    assert [token.id for token in on_cpu[2:]] == prompt[1:4] + prompt[1:]
    for ours, expected in zip(on_gpu, on_cpu, strict=True):
        assert (ours.id, ours.top_ids) == (expected.id, expected.top_ids)
        assert ours.logprob == pytest.approx(expected.logprob, abs=1e-3)


def test_a_graph_draws_after_each_draft_token_what_single_steps_draw(tmp_path, gpu):
    folder = save_tiny_model(tmp_path, "llama3", num_hidden_layers=1)
    runner, _ = load_runner(folder, gpu, [Bucket(True, 8, 2)], dtype="bfloat16")
    sampling, token_ids = SamplingParams(1.0, seed=3, top_logprobs=2), [5, 6, 7]
    adjustments = [LogitsAdjustment(None, 0, {9 + at: 4.0}, None) for at in range(3)]

    def row(page, start, end, **more):
        pages = [page, page + 1]
        return replace(row_of(runner.model, token_ids[start:end], start, pages, sampling), **more)

    singly = [runner.launch([row(1, at, at + 1, adjustment=adjustments[at])])() for at in range(3)]
    drafted = row(3, 0, 3, adjustment=adjustments[0], draft_tokens=2)
    *verified, _ = runner.launch(
        [replace(drafted, draft_adjustments=adjustments[1:]), row(5, 0, 1)]
    )()
    assert verified == [token for [token] in singly]


def test_a_draw_waits_for_its_adjustment_and_its_forward_pass_does_not(tmp_path, gpu):
    """Each step may draw only the id after the token before, which it is launched without."""
    folder = save_tiny_model(tmp_path, "llama3", num_hidden_layers=1)
    runner, greedy, tokens = load(folder, gpu, graph_rows=1), SamplingParams(top_logprobs=0), []

    def only_the_next_id():
        return LogitsAdjustment(
            None, 0, {}, bits_of([(tokens[-1].id + 1) % TINY_VOCAB], TINY_VOCAB)
        )

    running = runner.launch([BatchRow([7], 0, [1], greedy)])
    for position in (1, 2, 3):
        ahead = runner.launch(
            [BatchRow([previous_draw(0)], position, [1], greedy, adjustment=only_the_next_id)]
        )
        tokens += running()
        running = ahead
    tokens += running()
    token_ids = [token.id for token in tokens]
    assert token_ids == [(token_ids[0] + n) % TINY_VOCAB for n in range(4)]
    assert_reference(folder, [7], token_ids, [token.logprob for token in tokens], greedy=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_16_bit_types_stay_close(tiny_model, gpu, dtype, tolerance):
    folder, prompt = tiny_model("llama3"), PROMPTS[-1]
    [tokens] = generate(load(folder, gpu, dtype, graph_rows=1), [prompt], 4, chunk_tokens=20)
    expected = reference_logprobs(folder, prompt, [token.id for token in tokens])
    for token, row in zip(tokens, expected, strict=True):
        assert token.logprob == pytest.approx(float(row[token.id]), abs=tolerance)


def test_launching_never_waits_for_the_gpu(tiny_model, gpu):
    if gpu.device.type != "cuda":
        pytest.skip("needs a GPU: only CUDA can report a synchronisation")
    runner = load(tiny_model("llama3"), gpu)
    rehearse(runner.model, gpu, chunk_tokens=20, most_rows=4)
    sampling = SamplingParams(temperature=1.0, top_k=5, top_p=0.9, top_logprobs=2)
    bits = bits_of([5], TINY_VOCAB)
    adjustment = LogitsAdjustment(bits, 1.1, {5: 1.0}, bits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        first = runner.launch(
            [BatchRow([3, 4, 5], 0, [0], sampling), BatchRow([6, 7], 0, [1], None)]
        )
        second = runner.launch(
            [BatchRow([previous_draw(0)], 3, [0], sampling, adjustment=lambda: adjustment)]
        )
        third = runner.launch([BatchRow([previous_draw(0)], 4, [0], sampling)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(first()), len(second()), len(third())] == [1, 1, 1]
