"""The later hits that a worker would lose by making room for a request."""

from typing import NamedTuple

from router.routing.load import WorkerLoad


class UsualReuse(NamedTuple):
    """Of a conversation's pages, just after an answer."""

    chance: float  # that they are ever used again
    worth: float


def displaced_tokens(load: WorkerLoad, new_tokens: int, usual: UsualReuse, now_s: float) -> float:
    """A page of the usual worth or more would have had the usual chance of a hit."""
    runs = load.next_evictions
    if not runs:
        return 0.0
    # The prompts that are queued there take their room first.
    start_tokens, end_tokens = load.work_tokens, load.work_tokens + new_tokens
    passed_tokens, lost_tokens, share = 0, 0.0, 0.0
    for tokens, worth, age_s in runs:
        # An idle worker says no more, and must not look dear for ever.
        aged = worth * (1 + age_s) / (1 + age_s + now_s - load.reported_s)
        share = min(2 * aged / (aged + usual.worth), 1)
        taken_tokens = min(passed_tokens + tokens, end_tokens) - max(passed_tokens, start_tokens)
        lost_tokens += share * max(taken_tokens, 0)
        passed_tokens += tokens
        if passed_tokens >= end_tokens:
            return usual.chance * lost_tokens
    # Past those that it has listed, pages get dearer until the whole pool is taken.
    start_tokens = max(passed_tokens, start_tokens)
    share += (1 - share) * min((start_tokens + end_tokens) / (2 * load.pool_tokens), 1)
    return usual.chance * (lost_tokens + share * (end_tokens - start_tokens))
