import math
import random
from bisect import bisect_right

import pytest
from pytest import approx

from router.routing import forecaster as forecasting
from router.routing import return_times
from router.routing.forecaster import ReuseForecaster
from router.routing.hints import CacheHints
from router.routing.return_times import Absence, ReturnTimes, return_chance, worth_curve
from tests.router.routing.test_history import fresh
from wire.forecast import AGES_S


def at(curve, age_s):
    return curve[bisect_right(AGES_S, age_s) - 1]


def learned(gap_s_of, absences=1500):
    """One absence begins each second, of level 0 or 1 in turn."""
    model, open_ends = ReturnTimes(1), []
    for now_s in range(absences):
        for end_s, absence in open_ends:
            if end_s <= now_s:
                absence.end(end_s)
        open_ends = [each for each in open_ends if now_s < each[0] < math.inf]
        model.add(absence := Absence(bytes([now_s % 2]), now_s))
        open_ends.append((now_s + gap_s_of(now_s % 2), absence))
    return [model.rates(bytes([level])) for level in (0, 1)]


def test_return_rates_are_learned_although_many_absences_have_yet_to_end():
    rng = random.Random(0)
    quick, slow = learned(lambda level: rng.expovariate(1 / (500 if level else 10)))
    assert return_chance(quick, 10) == approx(1 - 1 / math.e, abs=0.06)
    assert return_chance(slow, 500) == approx(1 - 1 / math.e, abs=0.06)
    assert at(worth_curve(quick), 5) == approx(1 / 10, rel=0.3)


def test_a_regular_return_is_worth_more_as_it_nears_and_nothing_once_it_is_overdue():
    curve = worth_curve(learned(lambda level: math.inf if level else 50)[0])
    assert at(curve, 0) == approx(1 / 50, rel=0.3)
    assert at(curve, 40) > 2 * at(curve, 0) > 10 * at(curve, 200)


def test_without_evidence_the_oldest_is_worth_least():
    curve = worth_curve(ReturnTimes(1).rates(b"\0")).tolist()
    assert curve == sorted(curve, reverse=True)


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(return_times, "MAX_ABSENCES", 20)
    monkeypatch.setattr(forecasting, "MAX_NAMED_CONVERSATIONS", 20)
    forecaster = ReuseForecaster()
    for now_s in range(100):
        turn = forecaster.begin(fresh(3), "t", CacheHints(bytes([now_s])), [0], now_s)
        forecaster.end(turn, 1, "stop", now_s)
    assert len(forecaster._own._absences) == len(forecaster._named) == 20


@pytest.mark.parametrize(
    ("returning", "leaving"), [((9, "tool_calls"), (9, "stop")), ((9, "stop"), (900, "stop"))]
)
def test_how_an_answer_ended_counts_once_it_has(returning, leaving):
    forecaster, rng, keys = ReuseForecaster(), random.Random(0), fresh(4)
    for now_s in range(0, 3000, 5):
        turn = forecaster.begin(keys, "t", CacheHints(), [0], now_s)
        returns = rng.random() < 0.6
        forecaster.end(turn, *(returning if returns else leaving), now_s + 1)
        keys = keys + fresh(4) if returns else fresh(4)
    turns = [forecaster.begin(fresh(4), "t", CacheHints(), [0], 3000) for _ in range(2)]
    assert forecaster.forecast(turns[0]) == forecaster.forecast(turns[1])
    for turn, ending in zip(turns, (returning, leaving), strict=True):
        forecaster.end(turn, *ending, 3001)
    likely, unlikely = (forecaster.return_chance(turn, 10) for turn in turns)
    assert likely > 0.8 > 0.2 > unlikely


def test_a_document_is_worth_keeping_although_no_question_about_it_returns():
    forecaster, documents = ReuseForecaster(), [fresh(64) for _ in range(10)]
    for now_s in range(400):
        turn = forecaster.begin(documents[now_s % 10] + fresh(4), "t", CacheHints(), [0], now_s)
        forecaster.end(turn, 1, "stop", now_s)
    forecast = forecaster.forecast(turn)
    assert forecast.shared_pages == 64
    assert at(forecast.shared, 0) == approx(1 / 10, rel=0.3)
    assert at(forecast.own, 0) < 0.01
