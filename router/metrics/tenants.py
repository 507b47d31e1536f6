"""The series at /admin/metrics. They name tenants, so /metrics holds none of them."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from router.dispatch.cluster import Cluster
from router.tenants.registry import TenantRegistry
from wire import metrics as names

# Few, since each is a series for every tenant on every router.
_FIRST_TOKEN_BOUNDS_S = (0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 300.0)
_FIRST_TOKEN_BUCKETS = [*map(str, _FIRST_TOKEN_BOUNDS_S), "+Inf"]
_LABELS = ["tenant"]


class TenantUsage:
    """Plain numbers, with no locks: it belongs to the router's event loop."""

    def __init__(self) -> None:
        self.created_s = time.time()
        self.requests = Counter[str]()  # by outcome
        self.refused_requests = Counter[str]()  # by reason
        self.prompt_tokens = self.cached_tokens = self.generation_tokens = 0
        self.first_tokens = [0] * len(_FIRST_TOKEN_BUCKETS)  # by bucket
        self.waited_s = 0.0

    def count_first_token(self, waited_s: float) -> None:
        self.first_tokens[bisect_left(_FIRST_TOKEN_BOUNDS_S, waited_s)] += 1
        self.waited_s += waited_s


class TenantCollector(Collector):
    def __init__(self, cluster: Cluster, tenant_registry: TenantRegistry) -> None:
        self.usage = defaultdict[str, TenantUsage](TenantUsage)  # by name
        self._dispatcher = cluster.dispatcher
        self._tenant_registry = tenant_registry

    def collect(self) -> Iterator[Metric]:
        weights = {tenant.name: tenant.weight for tenant in self._tenant_registry.tenants}
        # A new tenant starts at 0, and a removed one is forgotten.
        self.usage = defaultdict(TenantUsage, {name: self.usage[name] for name in weights})
        yield from self._requests()
        yield from self._tokens()
        yield self._waits()
        opened = Counter(request.tenant.name for request in self._dispatcher.requests.values())
        queued = Counter(request.tenant.name for request in self._dispatcher.pending)
        for metric, meaning, values in (
            (names.TENANT_OPEN_REQUESTS, "Requests that this router has open", opened),
            (names.TENANT_QUEUED_REQUESTS, "Those that await their first token", queued),
            (names.TENANT_WEIGHT, "Its weight in the fair shares", weights),
        ):
            gauge = GaugeMetricFamily(metric, meaning, labels=_LABELS)
            for name in weights:
                gauge.add_metric([name], values[name])
            yield gauge

    def _requests(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            names.TENANT_REQUESTS, "Requests, by how they ended", labels=[*_LABELS, "outcome"]
        )
        refused = CounterMetricFamily(
            names.TENANT_REFUSED_REQUESTS,
            "Requests refused at arrival",
            labels=[*_LABELS, "reason"],
        )
        for name, usage in self.usage.items():
            for outcome in names.OUTCOMES:
                requests.add_metric([name, outcome], usage.requests[outcome])
            for reason in get_args(names.RefusalReason):
                refused.add_metric([name, reason], usage.refused_requests[reason])
        yield from (requests, refused)

    def _tokens(self) -> Iterator[Metric]:
        prompt = CounterMetricFamily(
            names.TENANT_PROMPT_TOKENS, "Tokens of prompts that got a first token", labels=_LABELS
        )
        cached = CounterMetricFamily(
            names.TENANT_CACHED_TOKENS, "Those that nobody computed", labels=_LABELS
        )
        generated = CounterMetricFamily(
            names.TENANT_GENERATION_TOKENS, "Output tokens, however requests ended", labels=_LABELS
        )
        for name, usage in self.usage.items():
            # By its time of creation, the dashboard tells one router's counters from another's.
            prompt.add_metric([name], usage.prompt_tokens, usage.created_s)
            cached.add_metric([name], usage.cached_tokens)
            generated.add_metric([name], usage.generation_tokens)
        yield from (prompt, cached, generated)

    def _waits(self) -> Metric:
        histogram = HistogramMetricFamily(
            names.TENANT_TIME_TO_FIRST_TOKEN,
            "From a request's arrival to its first token",
            labels=_LABELS,
        )
        for name, usage in self.usage.items():
            buckets = list(zip(_FIRST_TOKEN_BUCKETS, accumulate(usage.first_tokens), strict=True))
            histogram.add_metric([name], buckets, usage.waited_s)
        return histogram
