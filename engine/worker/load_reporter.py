"""Tells each router what it needs to predict waits, and cannot know from its own requests."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Protocol

from engine.scheduler.base import RUNNING, Scheduler
from engine.scheduler.request import Request, ScheduledTokens
from wire.forecast import EvictionRun
from wire.load import LoadReport, TenantLoad

# Many requests are counted less often, so that counting takes a fixed share of the time.
_COUNT_INTERVAL_PER_REQUEST_S = 0.0002
_ALWAYS_COUNTED_REQUESTS = 32
# What would be evicted next is looked up when a request comes or goes, and otherwise this often.
_PREVIEW_INTERVAL_S = 1.0


class RoutedState(Protocol):
    @property
    def request(self) -> Request: ...

    @property
    def router(self) -> Hashable: ...


class LoadReporter:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.next_evictions: Sequence[EvictionRun] = ()
        self._report = LoadReport()
        self._loads: dict[tuple[Hashable, str], TenantLoad] = {}  # by router and tenant
        self._counted_s = self._previewed_s = -math.inf
        self._previewed_state = 0, 0, 0

    def update(
        self, plan: Sequence[ScheduledTokens], requests: Collection[RoutedState], routers: int
    ) -> None:
        """Call it once `plan` has begun, and before it is recorded."""
        scheduler, times = self._scheduler, self._scheduler.step_times
        stepping = {
            request: times.work(start, end)
            for request, start, end, *_ in plan
            if start < request.prompt_tokens and not request.warms
        }
        started = {
            request.id: max(scheduler.work_left(request) - stepping.get(request, 0), 0)
            for request in scheduler.queues[RUNNING].values()
            if request.computed_tokens < request.prompt_tokens and not request.warms
        }
        pages = scheduler.cache.tree.page_counts()
        free_pages = sum(pages) if scheduler.warming else pages.free + pages.cached
        self._preview_evictions()
        self._report = LoadReport(
            attention_share=times.attention_share,
            work_token_s=times.work_token_s,
            decode_step_s=times.decode_step_s,
            decode_rows=times.decode_rows,
            least_step_s=times.least_step_s,
            row_s=times.row_s,
            max_requests=scheduler.max_running_requests,
            admitted_requests=scheduler.admitted_requests,
            free_tokens=free_pages * scheduler.page_size,
            step_s=sum(stepping.values()) * times.work_token_s,
            started=started,
            next_evictions=self.next_evictions,
        )
        interval_s = _COUNT_INTERVAL_PER_REQUEST_S * (len(requests) - _ALWAYS_COUNTED_REQUESTS)
        if routers == 1:
            self._loads = {}
        elif scheduler.now_s >= self._counted_s + interval_s:
            self._counted_s = scheduler.now_s
            self._count(requests, stepping)

    def report_for(self, router: Hashable) -> LoadReport:
        others = [load for (sender, _), load in self._loads.items() if sender is not router]
        return self._report._replace(other_routers=others) if others else self._report

    def _preview_evictions(self) -> None:
        scheduler, now_s = self._scheduler, self._scheduler.now_s
        state = scheduler.admitted_requests, scheduler.released_warmings, scheduler.cache.revisions
        if state != self._previewed_state or now_s >= self._previewed_s + _PREVIEW_INTERVAL_S:
            self._previewed_state, self._previewed_s = state, now_s
            self.next_evictions = scheduler.cache.next_evictions(scheduler.page_size)

    def _count(self, requests: Collection[RoutedState], stepping: dict[Request, float]) -> None:
        self._loads = {}
        for routed in requests:
            request = routed.request
            key = routed.router, request.tenant.name
            load = self._loads.get(key) or TenantLoad(*request.tenant, 0, 0, 0.0)
            work = max(self._scheduler.work_left(request) - stepping.get(request, 0), 0)
            unanswered = load.unanswered + (not request.output_tokens)
            self._loads[key] = TenantLoad(
                *request.tenant, load.requests + 1, unanswered, load.work + work
            )
