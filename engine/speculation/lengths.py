"""Decides how much of each draft is worth checking."""

import math
from collections.abc import Callable, Sequence

# Every request waits for the whole step, so one that copies could otherwise slow all the others.
_MOST_SLOWDOWN = 1.1
# Of the drafts that look barely worth it, most owe that to an error in the estimates.
LEAST_GAIN = 0.02


def draft_lengths(
    probabilities: Sequence[Sequence[float]],
    cost_of: Callable[[float], float],
    most_tokens: int,
    *,
    replays: bool = False,
) -> list[int]:
    """Aims at the highest geometric mean of the rows' speeds, and lets no row lose much.

    `probabilities` are each row's, as in a `Draft`.
    `cost_of` gives the time of a step with so many extra tokens, where one with none takes 1.
    `replays` says that a rejection has the row's tokens before it computed again.
    """
    rows, candidates, most_cost = len(probabilities), [], math.inf
    for row, own in enumerate(probabilities):
        expected = reached = 1.0
        for place, probability in enumerate(own, 1):
            # If this is the first wrong one, the `place` tokens before it in the row are replayed.
            tokens = 1 + reached * (1 - probability) * place if replays else 1
            reached *= probability
            candidates.append((-math.log1p(reached / expected) / rows, row, tokens, reached))
            expected += reached
        most_cost = min(most_cost, _MOST_SLOWDOWN * expected)
    # A row's gains fall from token to token, so every start of this order has whole drafts.
    candidates.sort()
    lengths, expected_tokens, best_lengths = [0] * rows, [1.0] * rows, [0] * rows
    total_gain, total_tokens, best_gain = 0.0, 0.0, LEAST_GAIN
    for loss, row, tokens, reached in candidates[:most_tokens]:
        total_gain, total_tokens = total_gain - loss, total_tokens + tokens
        lengths[row] += 1
        expected_tokens[row] += reached
        if (cost := cost_of(total_tokens)) > most_cost:
            break
        net_gain = total_gain - math.log(cost)
        if net_gain > best_gain and cost <= _MOST_SLOWDOWN * min(expected_tokens):
            best_gain, best_lengths = net_gain, list(lengths)
    return best_lengths
