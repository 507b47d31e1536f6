"""The router's refusals, by reason and by the role whose capacity was short."""

import time
from collections import deque
from itertools import product

from prometheus_client import CollectorRegistry, Counter

from router.admission.refusal import Refusal
from wire import metrics as names

# A refusal keeps a queue short, and an autoscaler would take that for spare capacity. So a refused
# request counts as queued for about as long as its client would have waited, which spans a scrape.
_COUNTS_AS_QUEUED_S = 30
_MOST_COUNTED = 1024  # for each role, as clients may retry without a pause


class RefusalMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._refused = Counter(
            names.REFUSED_REQUESTS,
            "Requests refused at arrival, and the role that lacked capacity",
            ["reason", "role"],
            registry=registry,
        )
        for reason, role in product(("wait", "queue_full"), names.ROLE_QUEUES):
            self._refused.labels(reason, role)
        self._refused.labels("tenant_limit", "")
        self._refused_s = {role: deque[float](maxlen=_MOST_COUNTED) for role in names.ROLE_QUEUES}

    def count(self, refusal: Refusal) -> None:
        self._refused.labels(refusal.reason, refusal.role or "").inc()
        if refusal.role:
            self._refused_s[refusal.role].append(time.monotonic())

    def recent_requests(self, role: str) -> int:
        since_s = time.monotonic() - _COUNTS_AS_QUEUED_S
        return sum(refused_s > since_s for refused_s in self._refused_s[role])
