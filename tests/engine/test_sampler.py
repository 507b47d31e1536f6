from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from engine.sampling.sampler import gumbel_noise, sample
from wire.sampling import SamplingParams

LOGITS = torch.randn(24, generator=torch.Generator().manual_seed(0)) * 1.5
DRAWS = 4000


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 4},
        {"temperature": 1.7, "top_p": 0.6},
        {"temperature": 1.3, "top_k": 8, "top_p": 0.85, "min_p": 0.2},
    ],
)
def test_draws_follow_the_distribution_that_transformers_samples(options, varied):
    warpers = LogitsProcessorList(
        [
            TemperatureLogitsWarper(options["temperature"]),
            TopKLogitsWarper(options.get("top_k", len(LOGITS))),
            TopPLogitsWarper(options.get("top_p", 1.0)),
            MinPLogitsWarper(options.get("min_p", 0.0)),
        ]
    )
    expected = warpers(None, LOGITS[None])[0].softmax(0)
    draws = [
        (SamplingParams(**options, seed=n), 7)
        if varied == "seed"
        else (SamplingParams(**options), n)
        for n in range(DRAWS)
    ]
    counts = Counter(token.id for token in sample(LOGITS.expand(DRAWS, -1), draws))
    for token_id, p in enumerate(expected.tolist()):
        deviation = (DRAWS * p * (1 - p)) ** 0.5
        assert abs(counts[token_id] - DRAWS * p) <= 4.5 * deviation


def test_neither_the_batch_nor_rounding_moves_a_draw():
    logits = torch.randn(200, 5000, generator=torch.Generator().manual_seed(1))
    draws = [(SamplingParams(temperature=1.0, seed=2**64 - 1 - n), n) for n in range(200)]
    together = sample(logits, draws)
    rounded = logits + 1e-5 * logits.flip(1)
    alone = [sample(rounded[n : n + 1], draws[n : n + 1])[0] for n in range(200)]
    assert together == alone
    assert len({token.id for token in together}) > 150


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-300},
        {"temperature": 2, "top_k": 1},
        {"temperature": 2, "top_p": 0},
        {"temperature": 2, "min_p": 1},
    ],
)
def test_extreme_settings_are_greedy(options):
    tokens = sample(LOGITS.expand(20, -1), [(SamplingParams(**options), n) for n in range(20)])
    assert {token.id for token in tokens} == {int(LOGITS.argmax())}


def test_leaving_out_tokens_that_cannot_win_moves_no_draw():
    """The tail is just past the gap at which only lucky tokens are looked at, and often wins."""
    logits = -9 - torch.rand(1, 20_000, generator=torch.Generator().manual_seed(2))
    logits[0, 7] = 0
    every_id, winners = np.arange(20_000), []
    for seed in range(300):
        [token] = sample(logits, [(SamplingParams(temperature=1.0, seed=seed), 5)])
        assert token.id == (logits[0].numpy() + gumbel_noise(seed, 5, every_id)).argmax()
        winners.append(float(logits[0, token.id]))
    assert sum(logit < -9.25 for logit in winners) > 50


def test_logprobs_are_the_models_own():
    [token] = sample(LOGITS[None], [(SamplingParams(temperature=0.3, top_k=2, top_logprobs=3), 0)])
    expected = LOGITS.log_softmax(0)
    assert token.logprob == pytest.approx(float(expected[token.id]))
    assert list(token.top_ids) == expected.argsort(descending=True)[:3].tolist()
    assert list(token.top_logprobs) == pytest.approx(expected[list(token.top_ids)].tolist())


def test_nan_logits_do_not_end_the_worker():
    logits = torch.full((1, 8), torch.nan)
    [token] = sample(logits, [(SamplingParams(temperature=1, top_k=3, top_p=0.5, min_p=0.1), 0)])
    assert 0 <= token.id < 8
