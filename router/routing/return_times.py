"""Learns when prefixes are used again, from a few features of each.

It is a piecewise-exponential survival model. Each span of age has a rate of returns, which each
feature's level multiplies by a factor of its own. A prefix that has yet to return counts for the
time that it has waited. Factors are drawn towards 1, so without evidence all prefixes are alike.
"""

import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from router.routing.displacement import UsualReuse
from wire.forecast import AGES_S, DEFAULT_CURVE

Floats = NDArray[np.float64]

LEVELS = 16  # of each feature. The last is for a feature that is not yet known
UNKNOWN = LEVELS - 1
MAX_ABSENCES = 4096
REFIT_ABSENCES = 32
REFIT_INTERVAL_S = 1.0
# A factor of 1 weighs as much as so many returns.
_PRIOR_RETURNS = 8.0
# Where few absences have been as long, returns are taken to fall off by this much a span, beside
# the default's. So pages older than any evidence go first, as under LRU.
_TAIL_RATIO = 0.5
_TAIL_PRIOR_RETURNS = 2.0
_LEAST_RATIO = 1e-9  # keeps every rate above zero

_STARTS_S, _WIDTHS_S = np.array(AGES_S[:-1]), np.diff(AGES_S)
_DEFAULT_RATES = np.array(DEFAULT_CURVE)
_SPANS = np.arange(len(_WIDTHS_S))
# Neighbouring spans share their evidence.
_NEIGHBOURS = 0.5 ** np.abs(_SPANS - _SPANS[:, None])
_LATER = np.triu(np.ones((len(_SPANS), len(_SPANS))))


@dataclass(eq=False, slots=True)
class Absence:
    """The time from a prefix's use until its next."""

    levels: bytes  # one for each feature
    start_s: float
    end_s: float = math.inf

    def end(self, now_s: float) -> None:
        """Only the first return counts."""
        self.end_s = min(self.end_s, max(now_s, self.start_s))


class ReturnTimes:
    def __init__(self, features: int) -> None:
        self._absences: list[Absence] = []
        self._rng = random.Random(0)
        self._rates = _DEFAULT_RATES
        self.usual = _usual(self._rates)
        self._factors = np.ones((features, LEVELS, len(_SPANS)))
        self._features = np.arange(features)
        self._added = 0  # since the last fit
        self._fitted_s = -math.inf

    def add(self, absence: Absence) -> None:
        """The caller ends it when the prefix returns."""
        if len(self._absences) < MAX_ABSENCES:
            self._absences.append(absence)
        else:  # not the oldest, or a busy router would never see a long absence end
            self._absences[self._rng.randrange(MAX_ABSENCES)] = absence
        self._added += 1
        if self._added >= REFIT_ABSENCES and absence.start_s >= self._fitted_s + REFIT_INTERVAL_S:
            self._added, self._fitted_s = 0, absence.start_s
            self._fit(absence.start_s)

    def rates(self, levels: bytes) -> Floats:
        """Returns a second, in each span of age, of a prefix that is still away."""
        factors: Floats = self._factors[self._features, np.frombuffer(levels, np.uint8)]
        return np.asarray(self._rates * factors.prod(axis=0))

    def _fit(self, now_s: float) -> None:
        """One round of iterative scaling, from the last fit."""
        absences = self._absences
        joined = np.frombuffer(b"".join([each.levels for each in absences]), np.uint8)
        features = joined.reshape(len(absences), -1).T.astype(int)
        starts_s = np.array([each.start_s for each in absences])
        ends_s = np.array([each.end_s for each in absences])
        ages_s = np.minimum(ends_s, now_s) - starts_s
        [returned] = np.nonzero((ends_s <= now_s) & (ages_s < AGES_S[-1]))
        spans = np.searchsorted(_STARTS_S[1:], ages_s[returned], side="right")
        # As in a life table, or gaps that all end as a span begins would make its rate endless.
        ages_s[returned] = (_STARTS_S + _WIDTHS_S / 2)[spans]

        # By absence and span, the returns that the fit so far expects.
        expected = np.clip(ages_s[:, None] - _STARTS_S, 0, _WIDTHS_S) * _DEFAULT_RATES
        for factors, levels in zip(self._factors, features, strict=True):
            expected *= factors[levels]
        ratios = _fit_spans(np.bincount(spans, minlength=len(_SPANS)), expected.sum(axis=0))
        expected *= ratios
        self._rates = _DEFAULT_RATES * ratios
        self.usual = _usual(self._rates)
        for factors, levels in zip(self._factors, features, strict=True):
            expected /= factors[levels]
            cells = levels[:, None] * len(_SPANS) + _SPANS
            due = np.bincount(cells.ravel(), expected.ravel(), factors.size)
            seen = np.bincount(cells[returned, spans], minlength=factors.size)
            factors[:] = _fit_levels(seen.reshape(LEVELS, -1), due.reshape(LEVELS, -1))
            expected *= factors[levels]


def _fit_spans(seen: NDArray[np.intp], due: Floats) -> list[float]:
    ratios, ratio = [], 1.0
    for returns, due_returns in zip(seen, due, strict=True):
        prior = _TAIL_PRIOR_RETURNS * _TAIL_RATIO * ratio
        ratio = max((returns + prior) / (due_returns + _TAIL_PRIOR_RETURNS), _LEAST_RATIO)
        ratios.append(ratio)
    return ratios


def _fit_levels(seen: NDArray[np.intp], due: NDArray[Any]) -> Floats:
    """By level and span. Each is drawn towards its level's factor over all spans."""
    prior = _PRIOR_RETURNS
    overall = (seen.sum(axis=1) + prior) / (due.sum(axis=1) + prior)
    factors: Floats = (seen @ _NEIGHBOURS + prior) / (due @ _NEIGHBOURS + prior / overall[:, None])
    # The mean belongs in the rates, so that a factor of 1 stands for a usual prefix.
    factors /= ((due * factors).sum(axis=0) + prior) / (due.sum(axis=0) + prior)
    factors[UNKNOWN] = 1
    return factors


def _outcomes(rates: Floats, later: Floats) -> tuple[Floats, Floats]:
    """From the starts of spans to the end of each: the chance of a return, and the time held."""
    exponents = later * (rates * _WIDTHS_S)
    returns = -np.expm1(-exponents) * np.exp(exponents - exponents @ _LATER)
    return returns @ _LATER, (returns / rates) @ _LATER


def worth_curve(rates: Floats) -> Floats:
    """At each age, the hits for each second held, if it is held for as long as is best.

    This is the Gittins index. It lets a prefix that is not yet due count its later return.
    """
    hits, held_s = _outcomes(rates, _LATER)
    return np.asarray((hits / (held_s + 1e-9)).max(axis=1))


def delayed_worth_curve(rates: Floats, delay_s: float) -> Floats:
    """The same before the absence begins, which takes `delay_s` and as long as it has taken."""
    hits, held_s = _outcomes(rates, _LATER[0])
    return np.asarray((hits / (held_s + delay_s + _STARTS_S[:, None])).max(axis=1))


def _usual(rates: Floats) -> UsualReuse:
    return UsualReuse(return_chance(rates, math.inf), float(worth_curve(rates)[0]))


def return_chance(rates: Floats, age_s: float) -> float:
    """That it is back by that age."""
    return -math.expm1(-float(rates @ np.clip(age_s - _STARTS_S, 0, _WIDTHS_S)))
