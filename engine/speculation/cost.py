"""Learns how much longer draft tokens make a step.

A step's time also depends on its contexts and on the machine's other work. So costs are relative to
a step without drafts, and are learned only from one step to the next of the same batch.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# A token costs little while a step waits for memory, and more once it waits for arithmetic. So each
# of these ranges of a step's extra tokens has a price of its own.
_RANGES = tuple(pairwise((0, 1, 2, 4, 8, 16, 32, 64, 128, math.inf)))
_PRIOR_STALL_PRICE, _STALL_DEVIATION = 0.03, 0.1
_CPU_SPARE_TOKENS, _GPU_SPARE_TOKENS = 3, 50  # first guesses at how many a step takes for little
_STEP_NOISE = 0.1  # the deviation of the ratio of two like steps' times
_MOST_DEVIATIONS = 2  # a larger surprise is more likely a hiccup of the machine
_FORGOTTEN_SHARE = 0.002  # of its certainty, at each measurement, so that prices can still move
# A price that is too high stops the drafts that would correct it, so such prices slowly sink.
_SINK_EVERY_STEPS = 256
_SINK_SHARE = 1 / 8
# Steps with drafts cannot show what one without would take, so runs of them are kept this short.
_FIRST_RUN_STEPS, _LONGEST_RUN_STEPS = 4, 64


class StepShape(NamedTuple):
    extra_tokens: float  # beyond one for each row
    stalls: int = 0  # the times that a GPU has to wait for its host


class DraftCost:
    """For batches of about one size: a Kalman filter over a stall's price and each range's."""

    def __init__(self, rows: int, *, on_gpu: bool = False) -> None:
        # Cheap enough that likely drafts are tried: half a row's share of a large batch's step.
        token_price = 1 / (2 * (rows + (_GPU_SPARE_TOKENS if on_gpu else _CPU_SPARE_TOKENS)))
        self._priors = np.array([_PRIOR_STALL_PRICE, *[token_price] * len(_RANGES)])
        self._prices: list[float] = self._priors.tolist()
        deviation = 1 / (2 * (rows + _CPU_SPARE_TOKENS))  # experts make tokens dear on a GPU too
        self._first_covariance = np.diag([_STALL_DEVIATION, *[deviation] * len(_RANGES)]) ** 2
        self._first_covariance[1:, 1:] += (2 * deviation) ** 2  # ranges tend to be dear together
        self._covariance = self._first_covariance.copy()
        self._steps = self._run_steps = 0
        self._most_run_steps = _FIRST_RUN_STEPS

    @property
    def needs_plain_step(self) -> bool:
        return self._run_steps >= self._most_run_steps

    def of(self, shape: StepShape) -> float:
        """The step's time, where one without drafts takes 1."""
        tokens, stalls = shape
        cost = 1 + stalls * self._prices[0]
        for index, (start, end) in enumerate(_RANGES, 1):
            if tokens <= start:
                break
            cost += self._prices[index] * (min(tokens, end) - start)
        return cost

    def learn(self, before: StepShape, after: StepShape, time_ratio: float) -> None:
        """`after` took `time_ratio` times as long as the step just before it."""
        if self.needs_plain_step:
            self._most_run_steps = min(self._most_run_steps + 4, _LONGEST_RUN_STEPS)
        self._run_steps = self._run_steps + 1 if after.extra_tokens else 0
        self._steps += 1
        if self._steps % _SINK_EVERY_STEPS == 0:
            excess = np.maximum(self._prices - self._priors, 0)
            self._prices = (self._prices - _SINK_SHARE * excess).tolist()
        if before != after:
            self._update(before, after, time_ratio)

    def _update(self, before: StepShape, after: StepShape, time_ratio: float) -> None:
        old_cost, new_cost = self.of(before), self.of(after)
        amounts = zip(_amounts(before), _amounts(after), strict=True)
        slopes = np.array([new / new_cost - old / old_cost for old, new in amounts])
        self._covariance += _FORGOTTEN_SHARE * (self._first_covariance - self._covariance)
        influence = self._covariance @ slopes
        variance = _STEP_NOISE**2 + float(slopes @ influence)
        most_error = _MOST_DEVIATIONS * math.sqrt(variance)
        error = min(max(math.log(time_ratio * old_cost / new_cost), -most_error), most_error)
        self._prices = np.maximum(self._prices + influence * (error / variance), 0).tolist()
        self._covariance -= np.outer(influence, influence / variance)


def _amounts(shape: StepShape) -> list[float]:
    """What each price is paid for."""
    tokens, stalls = shape
    return [stalls, *(max(min(tokens, end) - start, 0) for start, end in _RANGES)]
