"""A scheduler of either role, driven as its worker would, with requests of several tenants."""

from collections import Counter
from itertools import count

from engine.scheduler.base import RUNNING
from engine.scheduler.request import Request
from kvstore.request_state import RequestCacheState
from prefill.scheduler import PrefillScheduler
from tests.scheduling import PAGE, decode_scheduler, prefill_scheduler
from wire.keys import page_keys
from wire.tenants import TenantShare

SCHEDULERS = {"prefill": prefill_scheduler, "decode": decode_scheduler}
A, B, C = (TenantShare(name, 1.0) for name in "abc")


class Worker:
    def __init__(self, role, pages, chunk_tokens=16, **options):
        self.scheduler = SCHEDULERS[role](pages, chunk_tokens, **options)
        self.is_prefill = isinstance(self.scheduler, PrefillScheduler)
        self.computed = Counter()  # tokens, by request and by tenant
        self.keys = {}  # of each request's prompt and answer
        self._numbers = count()

    def add(self, tokens, tenant=A, max_tokens=1, *, text=None, handed_off=False, **more):
        """Requests of one tenant with the same `text` begin alike."""
        name = str(next(self._numbers))
        keys = page_keys(f"{tenant.name} {text or name}".encode(), range(tokens + max_tokens), PAGE)
        state = RequestCacheState(tenant)
        request = Request(
            name, tokens, max_tokens, keys[: tokens // PAGE], cache_state=state, **more
        )
        self.keys[request] = keys
        self.scheduler.add(request)
        if self.is_prefill:
            self.scheduler.reserved(request, 0)
        elif handed_off:
            self.scheduler.expect_handoff(request)
        return request

    def step(self):
        """Returns each request's tokens in the step, and releases those that it ends."""
        plan = self.scheduler.plan()
        for scheduled in plan:
            self.scheduler.record(scheduled)
            if scheduled.samples:
                self.draw(scheduled.request)
        tokens = {request: end - start for request, start, end, *_ in plan}
        for request, each in tokens.items():
            self.computed.update({request: each, request.tenant: each})
        return tokens

    def steps(self, steps):
        return [self.step() for _ in range(steps)]

    def draw(self, request):
        request.output_tokens += 1
        request.keys += self.keys[request][len(request.keys) : request.total_tokens // PAGE]
        if self.is_prefill or request.output_tokens == request.max_tokens:
            self.scheduler.release(request)

    def top_up(self, requests, tokens, tenant=A, max_tokens=1, **more):
        """Keeps so many of the tenant's requests of that size open."""
        queues = self.scheduler.queues.values()
        kinds = [(r.tenant, r.prompt_tokens) for queue in queues for r in queue.values()]
        for _ in range(requests - kinds.count((tenant, tokens))):
            self.add(tokens, tenant, max_tokens, **more)

    def running(self):
        return Counter(request.tenant for request in self.scheduler.queues[RUNNING].values())
