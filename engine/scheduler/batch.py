"""Shares a step among the running requests: between tenants, and between short and long prompts."""

import math
from collections.abc import Container, Iterable, Sequence
from operator import attrgetter

from engine.scheduler.request import Request, ScheduledTokens
from engine.scheduler.shares import FairQueue
from engine.scheduler.timing import StepTimes
from kvstore.cache_manager import CacheManager
from kvstore.tiering.rates import MeasuredRate
from wire.tenants import PASSING_RATIO, PASSING_SHARE, SHARED_STEP_RATIO

# A small prompt takes up to three steps: the one under way, one while the store is asked, and its
# own. So the last two are cut short, to no less than this share of a chunk.
_SHORT_STEP_SHARE = 1 / 8
# Each step has a fixed cost. One short step for this much computing wastes about 1% of a GPU.
_SHORT_STEP_EVERY_S = 0.5
_MOST_SAVED_SHORT_STEPS = 4
# A request that arrives during a warming waits for its step, so that is short in tokens and time.
_WARMING_STEP_SHARE = 1 / 4  # of a chunk
_WARMING_STEP_S = 0.1
_LEAST_WARMING_TOKENS = 32  # a step of fewer is mostly its fixed cost
_LINE_TOKENS_PER_PASSING = 1 / PASSING_SHARE - 1


class BatchBuilder:
    def __init__(self, cache: CacheManager, chunk_tokens: int, step_times: StepTimes) -> None:
        self._cache = cache
        self._chunk_tokens = chunk_tokens
        self._step_times = step_times
        self._fair_queue = FairQueue()
        # By tenant: what its short prompts have taken beyond their share. They may owe a chunk.
        self._passing_debts: dict[str, float] = {}
        self._short_steps = 0.0
        self._steps = 0
        self._warming_work = MeasuredRate()  # apart, since short steps would make prompts seem slow

    def is_small(self, tokens: int) -> bool:
        return 2 * tokens <= self._chunk_tokens

    def prompts_took(self, elapsed_s: float) -> None:
        earned = self._short_steps + elapsed_s / _SHORT_STEP_EVERY_S
        self._short_steps = min(earned, _MOST_SAVED_SHORT_STEPS)

    def warming_took(self, scheduled: ScheduledTokens, elapsed_s: float) -> None:
        work = self._step_times.work(scheduled.start_token, scheduled.end_token)
        self._warming_work.add(work, elapsed_s)

    def build(
        self, running: Sequence[Request], queued_tenants: Container[str], *, small_awaited: bool
    ) -> list[ScheduledTokens]:
        """One token for each decoding request, and a chunk for the prompts, in `running`'s order.

        `small_awaited` says that a small prompt could run next, once an op has ended.
        """
        decoding = [request for request in running if request.is_decoding]
        ends = {r: self._end(r, r.pending_tokens) for r in self._share_rows(decoding)}
        if len(decoding) < len(running):
            prompts = _by_tenant(request for request in running if request.has_prompt_left)
            ends |= self._share_chunk(prompts, queued_tenants, small_awaited)
        elif self._passing_debts:
            self._passing_debts.clear()
            self._fair_queue.clear()
        return [
            ScheduledTokens(r, r.computed_tokens, end, end == r.total_tokens, decodes=r.is_decoding)
            for r in running
            if (end := ends.get(r)) is not None
        ]

    def build_warming(self, running: Sequence[Request]) -> list[ScheduledTokens]:
        """It stops before the last token, so it never samples."""
        return [
            ScheduledTokens(request, request.computed_tokens, self._end(request, tokens), False)
            for request in running
            if (tokens := min(request.pending_tokens - 1, self._warming_tokens(request)))
        ]

    def _warming_tokens(self, request: Request) -> int:
        """Halved, so that steps still end with pages, where a hybrid model can resume."""
        tokens, start = math.ceil(_WARMING_STEP_SHARE * self._chunk_tokens), request.computed_tokens
        most_work = _WARMING_STEP_S / (self._warming_work.page_s or math.inf)
        work = self._step_times.work
        while tokens >= 2 * _LEAST_WARMING_TOKENS and work(start, start + tokens) > most_work:
            tokens //= 2
        return tokens

    def _share_chunk(
        self, prompts: dict[str, list[Request]], queued_tenants: Container[str], is_urgent: bool
    ) -> dict[Request, int]:
        ends: dict[Request, int] = {}
        debts = self._passing_debts = {name: self._passing_debts.get(name, 0) for name in prompts}
        demands = {name: sum(r.pending_tokens for r in line) for name, line in prompts.items()}
        may_cut = self._short_steps >= 1 and sum(demands.values()) > self._chunk_tokens
        budget_tokens = self._chunk_tokens

        def take(request: Request) -> int:
            nonlocal budget_tokens
            ends[request] = self._end(request, min(request.pending_tokens, budget_tokens))
            budget_tokens -= (tokens := ends[request] - request.computed_tokens)
            return tokens

        for name in sorted(prompts, key=lambda n: (self._fair_queue.start_of(n), demands[n])):
            line, before_tokens = prompts[name], budget_tokens
            if not budget_tokens:
                break
            for request in _passing(line):
                if budget_tokens and debts[name] < self._chunk_tokens:
                    debts[name] += take(request)
                    is_urgent |= self.is_small(request.pending_tokens)
            if self.is_small(demands[name]) and name not in queued_tenants:
                is_urgent = True
            elif is_urgent and may_cut:
                may_cut, short_tokens = False, self._short_step_tokens(budget_tokens)
                self._short_steps -= short_tokens < budget_tokens
                before_tokens -= budget_tokens - short_tokens
                budget_tokens = short_tokens
            for request in line:
                if budget_tokens and request not in ends:
                    debts[name] = max(debts[name] - take(request) / _LINE_TOKENS_PER_PASSING, 0)
            self._fair_queue.charge(line[-1].tenant, before_tokens - budget_tokens)
        return ends

    def _short_step_tokens(self, budget_tokens: int) -> int:
        """For the prompts that are not urgent. They keep their share of the step."""
        share_tokens = _LINE_TOKENS_PER_PASSING * (self._chunk_tokens - budget_tokens)
        least_tokens = _SHORT_STEP_SHARE * self._chunk_tokens
        return min(budget_tokens, math.ceil(max(share_tokens, least_tokens)))

    def _share_rows(self, decoding: list[Request]) -> list[Request]:
        """If rows make a step slow, a tenant with many runs them in turns beside one with few."""
        times = self._step_times
        if not times.decode_step_s:
            return decoding
        spare_rows = (
            times.decode_rows * SHARED_STEP_RATIO * times.least_step_s / times.decode_step_s
        )
        if len(decoding) <= spare_rows or len(by_tenant := _by_tenant(decoding)) == 1:
            return decoding
        self._steps += 1
        lines = sorted(by_tenant.values(), key=lambda line: len(line) / line[-1].tenant.weight)
        weight_left = sum(line[-1].tenant.weight for line in lines)
        level = len(lines[0]) / lines[0][-1].tenant.weight  # rows for a unit of weight
        chosen: list[Request] = []
        for line in lines:
            weight = line[-1].tenant.weight
            level = max(level, (spare_rows - len(chosen)) / max(weight_left, weight))
            weight_left -= weight
            chosen += sorted(line, key=attrgetter("last_turn"))[: math.ceil(level * weight)]
        for request in chosen:
            request.last_turn = self._steps
        return chosen

    def _end(self, request: Request, tokens: int) -> int:
        start = request.computed_tokens
        if self._cache.uses_checkpoints:
            return self._cache.begin_step(request.held_allocation, start, start + tokens)
        return start + tokens


def _by_tenant(requests: Iterable[Request]) -> dict[str, list[Request]]:
    lines: dict[str, list[Request]] = {}
    for request in requests:
        lines.setdefault(request.tenant.name, []).append(request)
    return lines


def _passing(line: Sequence[Request]) -> list[Request]:
    """The prompts that are short beside one that is ahead of them, in the order that they go."""
    passing, most_tokens, best_priority = [], 0, math.inf
    for request in line:
        tokens = request.pending_tokens
        if PASSING_RATIO * tokens <= most_tokens and request.priority <= best_priority:
            passing.append(request)
        else:
            most_tokens = max(most_tokens, tokens)
            best_priority = min(best_priority, request.priority)
    return sorted(passing, key=attrgetter("priority", "pending_tokens"))


def can_pass(request: Request, tokens: int, other: Request, other_tokens: int) -> bool:
    """Of one tenant's requests, each with the tokens that it has to compute."""
    return PASSING_RATIO * tokens <= other_tokens and request.priority <= other.priority
