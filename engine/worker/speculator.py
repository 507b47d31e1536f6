"""Adds drafts to a worker's steps, where what it has measured says that they pay.

A step draws a token after each draft token too, exactly as later steps would have. So a draft only
decides how many of the step's draws are kept: those up to the first that differs from it.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from engine.batch import most_draws
from engine.scheduler.base import Scheduler
from engine.scheduler.request import ScheduledTokens
from engine.speculation.cost import DraftCost, StepShape
from engine.speculation.lengths import draft_lengths
from engine.speculation.proposer import Draft, Proposer
from engine.worker.request_state import RequestState

MOST_DRAFT_TOKENS = 31  # with the request's own token, they fill a CUDA graph's bucket
# Proposing takes time too, so a draft is at most twice the last step's longest, plus this.
_LEAST_PROPOSED_TOKENS = 4
# While no draft pays, a large batch is looked at less often: so many rows a step, on average.
_PROPOSED_ROWS_PER_STEP = 32
# After a GPU was made to wait for drafts that did not come.
_REST_STEPS = 4


class Speculator:
    def __init__(
        self,
        proposer: Proposer,
        scheduler: Scheduler,
        req_states: Mapping[str, RequestState],
        *,
        overlaps: bool,
    ) -> None:
        """`req_states` is the worker's own, by id, and `overlaps` its runner's."""
        self._proposer = proposer
        self._scheduler = scheduler
        self._req_states = req_states
        self._overlaps = overlaps
        self._costs: dict[int, DraftCost] = {}  # by class of batch size
        self._rest_steps = 0
        self._proposed_tokens = _LEAST_PROPOSED_TOKENS
        self._has_stalled = False  # for the next step's drafts
        # Of the last step. Its time runs from the end of the one before, so drafting is in it.
        self._batch: tuple[int, str] | None = None
        self._shape = StepShape(0)
        self._finished_s = self._elapsed_s = 0.0

    def wants_tokens_of(self, running: Sequence[ScheduledTokens]) -> bool:
        """Whether to wait for the running step before planning the next, so that it can draft.

        The GPU would then wait for its host twice: before the step with drafts, and after it.
        """
        self._has_stalled = any(self._choose(running, unknown_tokens=1, stalls=2))
        return self._has_stalled

    def add_drafts(self, plan: list[ScheduledTokens]) -> list[ScheduledTokens]:
        """Every earlier step must have finished."""
        if any(drafts := self._choose(plan, unknown_tokens=0, stalls=int(self._overlaps))):
            pairs = zip(plan, drafts, strict=True)
            plan = [self._with_draft(each, ids, len(plan)) if ids else each for each, ids in pairs]
        if self._has_stalled and not any(each.draft_tokens for each in plan):
            self._rest_steps = max(self._rest_steps, _REST_STEPS)
        self._has_stalled = False
        return plan

    def step_finished(
        self, plan: Sequence[ScheduledTokens], now_s: float, *, overlapped: bool
    ) -> None:
        """Call it once the requests have the step's tokens, since taking those is a cost too."""
        rows = len(plan)
        batch = (rows, plan[0].request.id) if all(each.decodes for each in plan) else None
        elapsed_s = now_s - self._finished_s if batch and batch == self._batch else 0.0
        shape = StepShape(_extra_tokens(plan), int(self._overlaps and not overlapped))
        if elapsed_s and self._elapsed_s:
            self._cost_for(rows).learn(self._shape, shape, elapsed_s / self._elapsed_s)
        self._batch, self._shape, self._finished_s, self._elapsed_s = batch, shape, now_s, elapsed_s

    def without_drafts_s(self, plan: Sequence[ScheduledTokens], elapsed_s: float) -> float:
        """What a step would have taken without them. No estimate sets a new least time."""
        if not all(each.decodes for each in plan):
            return elapsed_s
        estimate_s = elapsed_s / self._cost_for(len(plan)).of(StepShape(_extra_tokens(plan)))
        return max(estimate_s, min(elapsed_s, self._scheduler.step_times.least_step_s or math.inf))

    def _choose(
        self, plan: Sequence[ScheduledTokens], *, unknown_tokens: int, stalls: int
    ) -> list[Sequence[int]]:
        """Each row's draft, or none at all. A running step is drawing `unknown_tokens` of each."""
        if self._rest_steps:
            self._rest_steps -= 1
            return []
        # A step with a prompt has no arithmetic to spare.
        if not (plan and all(each.decodes and each.request.queue for each in plan)):
            return []
        scheduler, rows = self._scheduler, len(plan)
        spare_draws, cost = most_draws(scheduler.max_running_requests) - rows, self._cost_for(rows)
        if spare_draws <= 0 or cost.needs_plain_step:
            return []
        req_states = [self._req_states[each.request.id] for each in plan]
        proposed = self._proposer.propose(req_states, self._proposed_tokens)
        drafts = [
            self._usable(req_state, draft, unknown_tokens)
            for req_state, draft in zip(req_states, proposed, strict=True)
        ]
        lengths = draft_lengths(
            [draft.probabilities for draft in drafts],
            lambda tokens: cost.of(StepShape(tokens, stalls)),
            spare_draws,
            replays=scheduler.cache.replays_after_rejection,
        )
        self._proposed_tokens = min(2 * max(lengths) + _LEAST_PROPOSED_TOKENS, MOST_DRAFT_TOKENS)
        if not any(lengths):
            self._rest_steps = (rows - 1) // _PROPOSED_ROWS_PER_STEP
        return [draft.token_ids[:length] for draft, length in zip(drafts, lengths, strict=True)]

    def _usable(self, req_state: RequestState, draft: Draft, unknown_tokens: int) -> Draft:
        if grammar := req_state.grammar:
            if not grammar.lookahead:
                return Draft()
            if np.count_nonzero(grammar.allowed) == 1:  # or it forces nothing
                draft = draft.after_forced(grammar.lookahead.forced_tokens()[:MOST_DRAFT_TOKENS])
        if not draft.token_ids:
            return draft
        kept = slice(
            unknown_tokens, unknown_tokens + self._scheduler.drafts.room(req_state.request)
        )
        probabilities = list(draft.probabilities[kept])
        if probabilities:
            probabilities[0] *= math.prod(draft.probabilities[:unknown_tokens])
        return Draft(draft.token_ids[kept], probabilities)

    def _with_draft(
        self, scheduled: ScheduledTokens, token_ids: Sequence[int], rows: int
    ) -> ScheduledTokens:
        tokens = self._req_states[scheduled.request.id].set_draft(token_ids)
        return self._scheduler.drafts.add(scheduled, tokens, spare_pages=rows)

    def _cost_for(self, rows: int) -> DraftCost:
        size_class = round(2 * math.log2(rows))
        if size_class not in self._costs:
            self._costs[size_class] = DraftCost(rows, on_gpu=self._overlaps)
        return self._costs[size_class]


def _extra_tokens(plan: Sequence[ScheduledTokens]) -> int:
    """Drafts, and what rejections have left to replay."""
    return sum(each.end_token - each.start_token for each in plan) - len(plan)
