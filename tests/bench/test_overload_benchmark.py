"""That the scenarios still run, simulated and small."""

import pytest
from pytest import approx

from benchmarks.overload.__main__ import SCENARIOS
from benchmarks.overload.goodput import Grid, capacity_per_s
from benchmarks.overload.rig import HARDWARE, SimulatedRig

CPU = HARDWARE["cpu"]


def test_the_peak_of_prompts_is_what_the_profile_allows():
    shape = CPU.shapes["prefill-heavy"]
    each_s = CPU.profile.step_time_s([(0, shape.prompt_tokens)])
    assert capacity_per_s(SimulatedRig(CPU), shape) == approx(1 / each_s, rel=0.1)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_gives_a_table(name):
    grid = Grid(["prefill-heavy"], [3], ["4"], ["stated"], ["first_token"])
    rows = list(SCENARIOS[name](SimulatedRig(CPU, scale=0.04), grid))
    assert len({tuple(row) for row in rows}) == 1
