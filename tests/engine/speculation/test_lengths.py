"""Draft lengths, and the costs that they go by, on simulated machines."""

import itertools
import math
import random
import statistics

import pytest

from engine.speculation.cost import DraftCost, StepShape
from engine.speculation.lengths import LEAST_GAIN, draft_lengths

# The time of a step of so many tokens.
MACHINES = {
    "cpu": lambda tokens: math.hypot(4, tokens),
    "gpu": lambda tokens: math.hypot(200, tokens),
    "no spare arithmetic": lambda tokens: tokens,
}


def expected_tokens(probabilities):
    return 1 + sum(math.prod(probabilities[:n]) for n in range(1, len(probabilities) + 1))


def test_no_row_loses_much_and_no_other_lengths_do_better_where_none_would():
    rng, optimal = random.Random(0), 0
    for _ in range(200):
        rows = [[rng.random() for _ in range(rng.randint(0, 4))] for _ in range(rng.randint(1, 3))]
        most = rng.randint(1, 9)
        costs = list(itertools.accumulate([1] + [rng.random() / 8 for _ in range(12)]))
        speeds = {
            lengths: [
                expected_tokens(row[:length]) / costs[sum(lengths)]
                for row, length in zip(rows, lengths, strict=True)
            ]
            for lengths in itertools.product(*(range(len(row) + 1) for row in rows))
            if sum(lengths) <= most
        }
        chosen = speeds[tuple(draft_lengths(rows, lambda tokens, c=costs: c[int(tokens)], most))]
        assert min(chosen) >= 1 / 1.1
        best = max(speeds.values(), key=math.prod)
        if min(best) >= 1 / 1.1 and statistics.geometric_mean(best) > math.exp(LEAST_GAIN):
            assert chosen == best
            optimal += 1
    assert 50 < optimal < 190


def test_replays_make_doubtful_drafts_dearer():
    def length(probability, replays):
        [chosen] = draft_lengths([[probability] * 20], lambda t: 1 + t / 8, 99, replays=replays)
        return chosen

    assert length(0.8, True) < length(0.8, False)
    assert length(1, True) == length(1, False) == 20


def speed_up(step_s, probabilities, steps=400, cost=None, seed=0):
    """Of all rows' tokens together, with noisy times and now and then a hiccup."""
    rng, rows = random.Random(seed), len(probabilities)
    cost = cost or DraftCost(rows)
    last, tokens, total_s = (StepShape(0), step_s(rows)), 0, 0
    for _ in range(steps):
        drafts = [[p] * rng.randint(0, 31) * (not cost.needs_plain_step) for p in probabilities]
        lengths = draft_lengths(drafts, lambda t: cost.of(StepShape(t)), 256)
        shape, true_s = StepShape(sum(lengths)), step_s(rows + sum(lengths))
        seen_s = true_s * rng.lognormvariate(0, 0.07) * rng.choice([1] * 49 + [5])
        cost.learn(last[0], shape, seen_s / last[1])
        last, total_s = (shape, seen_s), total_s + true_s
        tokens += sum(expected_tokens(d[:n]) for d, n in zip(drafts, lengths, strict=True))
    return tokens / total_s / (rows / step_s(rows))


@pytest.mark.parametrize("rows", [1, 8, 32])
@pytest.mark.parametrize("probability", [0.15, 0.5])
@pytest.mark.parametrize("machine", MACHINES)
def test_doubtful_drafts_lose_next_to_nothing(machine, probability, rows):
    assert speed_up(MACHINES[machine], [probability] * rows, steps=2000 // (rows + 4)) > 0.98


def test_good_drafts_gain_what_the_machine_has_to_spare():
    assert speed_up(MACHINES["cpu"], [0.97]) > 2.7
    assert speed_up(MACHINES["gpu"], [0.97]) > 10


def test_drafts_come_back_once_they_are_cheap_again():
    cost = DraftCost(1)
    speed_up(MACHINES["no spare arithmetic"], [0.7], cost=cost)
    assert cost.of(StepShape(1)) > 1.6
    speed_up(MACHINES["gpu"], [0.7], 1000, cost)
    assert speed_up(MACHINES["gpu"], [0.7], 100, cost) > 2.7


def test_a_stall_is_priced_apart_from_tokens():
    cost, rng = DraftCost(1), random.Random(0)
    shapes = rng.choices([StepShape(0, 0), StepShape(0, 1), StepShape(4, 1)], k=300)
    for before, after in itertools.pairwise(shapes):
        cost.learn(before, after, (1 + 0.3 * after.stalls) / (1 + 0.3 * before.stalls))
    assert cost.of(StepShape(0, 1)) == pytest.approx(1.3, abs=0.03)
    assert cost.of(StepShape(4)) < 1.05
