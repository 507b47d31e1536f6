"""The speculation benchmark takes no wrong answer for a rewrite, and no noise for a result."""

import pytest

from benchmarks.speculation.texts import EDITS, FILE
from benchmarks.speculation.turns import median_ratio


@pytest.mark.parametrize("edit", EDITS)
def test_only_the_whole_file_with_its_change_counts(edit):
    edited = FILE.replace(edit.old, edit.new)
    assert edit.is_made_in("```python\n" + edited.replace("\n\n\n", "\n\n") + "```")
    for answer in (FILE, edited[:-20], edited * 2):
        assert not edit.is_made_in(answer)


# The ranks are those of the sign test's tables.
@pytest.mark.parametrize(("runs", "rank"), [(1, 1), (8, 1), (9, 2), (14, 3), (20, 6), (30, 10)])
def test_the_interval_is_the_sign_tests(runs, rank):
    assert median_ratio(range(runs, 0, -1)) == ((runs + 1) / 2, rank, runs + 1 - rank)


def test_a_goal_inside_the_interval_is_neither_met_nor_missed():
    ratio = median_ratio([0.97, 1.0, 1.01])
    verdicts = [ratio.verdict(goal) for goal in (0.97, 0.98, 1.02)]
    assert verdicts == ["met", "within the noise", "missed"]
