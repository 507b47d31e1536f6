"""Computes or loads the prefixes that routers expect, while the worker has nothing else to do.

One runs at a time, and only in an empty scheduler. It gives up its pages before a real request is
queued, and goes on later from what it left in the cache. This belongs to the step thread.
"""

from dataclasses import dataclass

from engine.scheduler.base import RequestRejected, Scheduler
from engine.worker.request_state import RequestState
from engine.worker.router_streams import RouterStream
from wire import relay_pb2 as pb

# A worker with more than this waiting is not idle enough. The oldest is given up.
MAX_WAITING_WARMINGS = 64


@dataclass(slots=True)
class _Warming:
    warm: pb.Warm
    router: RouterStream
    report: pb.Warmed


class WarmingQueue:
    def __init__(self, scheduler: Scheduler, info: pb.WorkerInfo) -> None:
        self.running: RequestState | None = None  # of the oldest, while it is in the scheduler
        self._scheduler = scheduler
        self._info = info
        self._warmings: dict[str, _Warming] = {}

    def __len__(self) -> int:
        return len(self._warmings)

    def add(self, warm: pb.Warm, router: RouterStream) -> None:
        """The router gets one report of it, however it ends."""
        own = pb.Warm()
        own.CopyFrom(warm)  # since a part of a command keeps all of it in memory
        warm_id, prompt = own.submit.request_id, own.submit.prompt
        self._warmings.setdefault(warm_id, _Warming(own, router, pb.Warmed(request_id=warm_id)))
        # Only whole pages are kept. A request's last token is never looked up, so it gets one more.
        del prompt[len(prompt) - len(prompt) % self._info.page_size :]
        prompt.append(0)
        if max(prompt) >= self._info.vocab_size or len(prompt) > self._info.max_model_len:
            self.end(warm_id)
        if len(self._warmings) > MAX_WAITING_WARMINGS:
            self.end(next(iter(self._warmings)))

    def end(self, warm_id: str) -> None:
        """Unknown ids are ignored."""
        if self.running and self.running.request.id == warm_id:
            self.suspend()
        if warming := self._warmings.pop(warm_id, None):
            warming.router.warmed.append(warming.report)

    def end_all(self, of_router: RouterStream | None = None) -> None:
        for warm_id, warming in list(self._warmings.items()):
            if of_router in (None, warming.router):
                self.end(warm_id)

    def suspend(self) -> None:
        if self.running is None:
            return
        request, self.running = self.running.request, None
        if (hits := request.cached_tokens) is not None:
            report = self._warmings[request.id].report
            if not report.end_token:  # a later try finds what an earlier one has left
                report.start_token, report.found_token = hits.device, sum(hits)
            report.end_token = max(report.end_token, request.computed_tokens, sum(hits))
        self._scheduler.release(request)

    def advance(self, *, is_idle: bool) -> None:
        """Call it before each plan. `is_idle` says that the worker has no real request."""
        if self.running and self.running.request.pending_tokens == 1:
            self.end(self.running.request.id)
        if not is_idle:  # with a request that is not queued, such as one whose grammar compiles
            self.suspend()
        while is_idle and self.running is None and self._warmings:
            warm_id, warming = next(iter(self._warmings.items()))
            req_state = RequestState(warming.warm.submit, warming.router, self._info, None)
            try:
                self._scheduler.add_warming(req_state.request, loads_only=warming.warm.loads_only)
            except RequestRejected:
                self.end(warm_id)
            else:
                self.running = req_state
