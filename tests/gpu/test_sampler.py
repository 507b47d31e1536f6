"""The device's samplers against the CPU's."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from engine.cuda import plain_sampler, triton_sampler
from engine.cuda.sampler import Drawn, sample_on_device, tokens_of
from engine.kernels.triton_ops.sampling import cutoff
from engine.kernels.triton_ops.sampling.blocks import BLOCK_TOKENS
from engine.kernels.triton_ops.sampling.gumbel import noise_of
from engine.sampling.logits_processor import LogitsAdjustment
from engine.sampling.sampler import NOISE_SPAN, lowest_kept, sample
from wire.sampling import SamplingParams

VOCAB = 500
TWO_BLOCKS = BLOCK_TOKENS + 1203
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0},
    {"temperature": 0.5, "top_k": 4},
    {"temperature": 1.7, "top_p": 0.6},
    {"temperature": 2.0, "min_p": 0.3},
    {"temperature": 1.3, "top_k": 8, "top_p": 0.85, "min_p": 0.2},
    {"temperature": 3.0, "top_k": 30, "top_p": 0.5},
    {"temperature": 1.0, "top_k": 10**30},
    {"temperature": 1e-300},
    {"temperature": 2, "top_k": 1},
    {"temperature": 2, "top_p": 0},
    {"temperature": 2, "min_p": 1},
]

each_sampler = pytest.mark.parametrize(
    "sampler", [triton_sampler, plain_sampler], ids=["triton", "plain"]
)


def random_logits(rows, vocab=VOCAB):
    return 2 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))


def mixed_draws(rows):
    return [
        (
            SamplingParams(**SETTINGS[n % len(SETTINGS)], seed=n * 0x3141592653589793 % 2**64),
            1000 * n,
        )
        for n in range(rows)
    ]


def random_adjustments(rows, vocab):
    """Between them, every choice of the three parts."""
    rng = np.random.default_rng(0)

    def half():
        return np.packbits(rng.random(vocab) < 0.5, bitorder="little")

    def shifts():
        return {int(token_id): 3 * rng.normal() for token_id in rng.choice(vocab, vocab // 4)}

    return [
        LogitsAdjustment(
            half() if n & 1 else None, 1.5, shifts() if n & 2 else {}, half() if n & 4 else None
        )
        if n % 8
        else None
        for n in range(rows)
    ]


def sample_on(device, logits, draws, adjustments=(), sampler=triton_sampler):
    drawn = sample_on_device(logits.to(device), draws, lambda t: t.to(device), adjustments, sampler)
    return tokens_of(Drawn(*(tensor.cpu() for tensor in drawn)), draws)


@each_sampler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_seed_draws_the_same_tokens_as_on_a_cpu(device, dtype, sampler):
    rows = 12 if device.type == "cpu" and sampler is triton_sampler else 240
    logits, draws = random_logits(rows).to(dtype), mixed_draws(rows)
    adjustments = random_adjustments(rows, VOCAB)
    expected = sample(logits.float(), draws, adjustments)
    assert sample_on(device, logits, draws, adjustments, sampler) == expected


@each_sampler
def test_a_full_size_vocabulary(device, monkeypatch, sampler):
    if device.type == "cpu":  # the interpreter takes its time by the operation
        monkeypatch.setattr(cutoff, "_TILE_TOKENS", tl.constexpr(BLOCK_TOKENS))
    logits, draws = random_logits(1, 128_256).bfloat16(), mixed_draws(4)[3:]
    assert sample_on(device, logits, draws, (), sampler) == sample(logits.float(), draws)


@pytest.mark.parametrize("by", ["top_k", "top_p"])
def test_the_cut_off_is_the_cpus_to_the_bit(device, by):
    """A draw seldom shows a cut-off that is a token out."""
    wanted = {"top_k": [1, 2, 77, 3000, TWO_BLOCKS - 1], "top_p": [0, 0.3, 0.5, 0.9, 0.99]}[by]
    scores = random_logits(len(wanted), TWO_BLOCKS) - 20
    scores[1] *= 1e-20
    scores[2] = scores[2].round()
    scores[3, 100:] = -torch.inf
    scores = scores.to(device)
    peaks = torch.stack([block.amax(1) for block in scores.split(BLOCK_TOKENS, 1)], 1)
    bests, rows = peaks.amax(1), torch.arange(len(wanted), device=device)
    limits = torch.full_like(bests, NOISE_SPAN)
    coldness = torch.ones_like(bests) if by == "top_p" else None
    cutoff.cut_off(limits, scores, peaks, bests, rows, bests.new_tensor(wanted), coldness)
    assert limits.tolist() == [
        -lowest_kept((row - row.max()).numpy(), SamplingParams(**{by: value}))
        for row, value in zip(scores.cpu(), wanted, strict=True)
    ]


@triton.jit
def _noise_kernel(noise, bits, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    tl.store(noise + places, noise_of(tl.load(bits + places).to(tl.uint64, bitcast=True)))


def test_float32_noise_is_precise_out_to_both_ends(device):
    small = np.random.default_rng(0).integers(2**64, size=512, dtype=np.uint64)
    small >>= np.arange(512, dtype=np.uint64) % 64
    bits = np.concatenate([small, ~small])
    expected = -np.log(-np.log(((bits >> 12) + 0.5) * 2.0**-52))
    noise = torch.empty(len(bits), device=device)
    _noise_kernel[(1,)](noise, torch.from_numpy(bits.view(np.int64)).to(device), len(bits))
    assert expected.max() > 36
    assert noise.cpu().numpy() == pytest.approx(expected, rel=3e-7, abs=1e-6)


@each_sampler
def test_ties_with_the_last_token_kept_are_kept(device, sampler):
    logits = torch.tensor([1.0, 0, 1, 2, 1, -1]).expand(15, -1)
    options = [{"top_k": 2}, {"top_p": 0.5}, {"top_k": 2, "top_p": 0.7}]
    draws = [(SamplingParams(temperature=1, **options[n % 3]), n) for n in range(15)]
    tokens = sample_on(device, logits, draws, (), sampler)
    assert tokens == sample(logits, draws)
    assert {token.id for token in tokens} == {0, 2, 3, 4}


@each_sampler
@pytest.mark.parametrize("vocab", [16, BLOCK_TOKENS + 3])
def test_logprobs_are_those_of_the_cpu(device, vocab, sampler):
    counts = [None, 0, 3, 20, 1, None]
    logits = random_logits(len(counts), vocab)
    logits[3, -3:] += 20  # a block runs out of tokens
    logits[4, -3:] = -torch.inf
    draws = [(SamplingParams(temperature=n % 2, top_logprobs=k), n) for n, k in enumerate(counts)]
    pairs = zip(sample_on(device, logits, draws, (), sampler), sample(logits, draws), strict=True)
    for actual, expected in pairs:
        assert (actual.id, actual.top_ids) == (expected.id, expected.top_ids)
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert actual.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-5)


@each_sampler
def test_of_tokens_that_tie_the_lowest_id_comes_first(device, sampler):
    best = [5, 6, BLOCK_TOKENS - 1, BLOCK_TOKENS, TWO_BLOCKS - 1]
    logits = torch.full((2, TWO_BLOCKS), -1.0)
    logits[:, best] = torch.tensor([-0.0, 0.0, -0.0, 0.0, 0.0])
    draws = [(SamplingParams(top_logprobs=7), 0), (SamplingParams(temperature=1), 0)]
    token, _ = sample_on(device, logits, draws, (), sampler)
    assert (token.id, token.top_ids) == (5, (*best, 0, 1))


@pytest.mark.parametrize(("vocab", "dtype"), [(TWO_BLOCKS, torch.bfloat16), (301, torch.float32)])
def test_a_row_is_the_same_to_the_bit_in_any_batch(device, vocab, dtype):
    rng, rows = random.Random(vocab), 6
    logits, adjustments = random_logits(rows, vocab).to(dtype), random_adjustments(8, vocab)
    adjustments = [None, *rng.sample(adjustments, rows - 1)]
    draws = [(SamplingParams(), 0), *rng.sample(mixed_draws(7), rows - 1)]
    draws = [(replace(s, top_logprobs=rng.choice([0, 2, 9])), at) for s, at in draws]
    together = sample_on(device, logits, draws, adjustments)
    # Alone, the first takes torch's argmax, and the second lies at an odd address.
    for row in (0, 1):
        own = slice(row, row + 1)
        assert (
            sample_on(device, logits.to(device)[own], draws[own], adjustments[own]) == together[own]
        )
    for size in (2, 5):
        batch = rng.sample(range(rows), size)
        others = [draws[row] for row in batch], [adjustments[row] for row in batch]
        assert sample_on(device, logits[batch], *others) == [together[row] for row in batch]


@each_sampler
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_give_tokens_of_the_vocabulary(device, value, sampler):
    logits = random_logits(6)
    logits[:3], logits[3:, 300:302] = value, value
    draws = [(replace(mixed_draws(6)[n][0], top_logprobs=3), 0) for n in (1, 0, 5)] * 2
    tokens = sample_on(device, logits, draws, (), sampler)
    assert all(0 <= id_ < VOCAB for token in tokens for id_ in (token.id, *token.top_ids))
    assert [tokens[0].id, tokens[3].id] == logits[[0, 3]].argmax(1).tolist()


def test_a_greedy_batch_uploads_nothing(device):
    logits = random_logits(3)
    drawn = sample_on_device(logits.to(device), [(SamplingParams(), 0)] * 3, upload=None)
    assert torch.equal(drawn.token_ids.cpu(), logits.argmax(1))
    assert [tensor.numel() for tensor in drawn[1:]] == [0, 0, 0, 0]
