"""The device's sampler against the CPU's."""

import pytest
import torch

from engine.cuda.sampler import Drawn, sample_on_device, tokens_of
from engine.sampler import sample
from wire.sampling import Sampling

VOCAB = 2500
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


def random_logits(rows, vocab=VOCAB):
    return 2 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))


def mixed_draws(rows):
    return [
        (Sampling(**SETTINGS[n % len(SETTINGS)], seed=n * 0x3141592653589793 % 2**64), 1000 * n)
        for n in range(rows)
    ]


def sample_on(device, logits, draws):
    drawn = sample_on_device(logits.to(device), draws, lambda host: host.to(device))
    return tokens_of(Drawn(*(tensor.cpu() for tensor in drawn)), draws)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_seed_draws_the_same_tokens_as_on_a_cpu(device, dtype):
    logits, draws = random_logits(96).to(dtype), mixed_draws(96)
    assert sample_on(device, logits, draws) == sample(logits.float(), draws)


def test_a_full_size_vocabulary(device):
    logits, draws = random_logits(4, 128_256).bfloat16(), mixed_draws(4)
    assert sample_on(device, logits, draws) == sample(logits.float(), draws)


def test_ties_with_the_last_token_kept_are_kept(device):
    logits = torch.tensor([1.0, 0, 1, 2, 1, -1]).expand(60, -1)
    options = [{"top_k": 2}, {"top_p": 0.5}, {"top_k": 2, "top_p": 0.7}]
    draws = [(Sampling(temperature=1, **options[n % 3]), n) for n in range(60)]
    tokens = sample_on(device, logits, draws)
    assert tokens == sample(logits, draws)
    assert {token.id for token in tokens} == {0, 2, 3, 4}


def test_logprobs_are_those_of_the_cpu(device):
    counts = [None, 0, 3, 20, 1, None]
    logits = random_logits(len(counts), 16)
    draws = [(Sampling(temperature=n % 2, top_logprobs=k), n) for n, k in enumerate(counts)]
    pairs = zip(sample_on(device, logits, draws), sample(logits, draws), strict=True)
    for actual, expected in pairs:
        assert (actual.id, actual.top_ids) == (expected.id, expected.top_ids)
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert actual.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-5)


def test_a_row_does_not_depend_on_its_neighbours(device):
    # Rounded, so that the most likely tokens tie.
    logits = random_logits(len(SETTINGS)).round()
    draws = [(Sampling(**options, top_logprobs=n), n) for n, options in enumerate(SETTINGS)]
    for n, together in enumerate(sample_on(device, logits, draws)):
        [alone] = sample_on(device, logits[n : n + 1], draws[n : n + 1])
        assert (alone.id, alone.top_ids) == (together.id, together.top_ids)


@pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", [slice(None), slice(1500, 1502)], ids=["all", "some"])
def test_logits_that_are_not_finite_give_tokens_of_the_vocabulary(device, value, where):
    logits, draws = random_logits(len(SETTINGS)), mixed_draws(len(SETTINGS))
    logits[:, where] = value
    assert all(0 <= token.id < VOCAB for token in sample_on(device, logits, draws))


def test_a_greedy_batch_uploads_nothing(device):
    logits = random_logits(3)
    drawn = sample_on_device(logits.to(device), [(Sampling(), 0)] * 3, upload=None)
    assert torch.equal(drawn.token_ids.cpu(), logits.argmax(1))
    assert [tensor.numel() for tensor in drawn[1:]] == [0, 0, 0]
