"""The later hits that a worker would lose by making room for a request."""

from typing import NamedTuple

from router.routing.load import WorkerLoad


class UsualReuse(NamedTuple):
    """Of a conversation's pages, just after an answer."""

    chance: float  # that they are ever used again
    worth: float


def displaced_tokens(load: WorkerLoad, new_tokens: int, usual: UsualReuse, now_s: float) -> float:
    """A page of the usual worth counts for half of the usual chance, and none for more than all."""
    runs = load.next_evictions
    if not runs:
        return 0.0
    left_tokens = new_tokens
    lost_tokens, share = 0.0, 1.0
    for tokens, worth, age_s in runs:
        # An idle worker says no more, and must not look dear for ever.
        aged = worth * (1 + age_s) / (1 + age_s + now_s - load.reported_s)
        share = aged / (aged + usual.worth)
        if tokens >= left_tokens:
            break
        lost_tokens += tokens * share
        left_tokens -= tokens
    return usual.chance * (lost_tokens + left_tokens * share)
