"""Decides how much of each draft is worth checking."""

import math
from collections.abc import Callable, Sequence


def draft_lengths(
    probabilities: Sequence[Sequence[float]],
    shares: Sequence[float],
    cost_of: Callable[[float], float],
    most_tokens: int,
    *,
    replays: bool = False,
) -> list[int]:
    """The lengths that give the batch's requests the highest geometric mean of their speeds.

    The sum of their speeds would let one request that copies slow all the others down.

    `probabilities` are each row's, as in a `Draft`, and `shares` weigh the rows and add up to 1.
    `cost_of` gives the time of a step with so many extra tokens, where one with none takes 1.
    `replays` says that a rejection has the row's tokens before it computed again.
    """
    candidates = []
    for row, own in enumerate(probabilities):
        expected_tokens = reached = 1.0
        for place, probability in enumerate(own, 1):
            tokens = 1 + reached * (1 - probability) * place if replays else 1
            reached *= probability
            gain = shares[row] * math.log1p(reached / expected_tokens)
            candidates.append((-gain, row, tokens))
            expected_tokens += reached
    # A row's gains fall from token to token, so every start of this order has whole drafts.
    candidates.sort()
    total_gain = total_tokens = best_gain = 0.0
    best_count = 0
    for count, (loss, _, tokens) in enumerate(candidates[:most_tokens], 1):
        total_gain, total_tokens = total_gain - loss, total_tokens + tokens
        if (net_gain := total_gain - math.log(cost_of(total_tokens))) > best_gain:
            best_gain, best_count = net_gain, count
    lengths = [0] * len(probabilities)
    for _, row, _ in candidates[:best_count]:
        lengths[row] += 1
    return lengths
