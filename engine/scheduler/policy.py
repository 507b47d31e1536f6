"""The order of each tenant's queued requests.

The schedule policy orders a queue, and the cache evicts queued prefixes in the reverse of that
order. With in-batch prefix caching, a request also waits for another that is computing its prefix.
"""

import math
import random
from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

from engine.scheduler.request import Request
from engine.scheduler.shares import FairQueue
from kvstore.radix.node import QueuedPrefix
from kvstore.radix.queued_prefixes import QueuedPrefixes
from wire.keys import PageKey, equal_pages
from wire.settings import PrefixRefresh, SchedulePolicy, Settings

REFRESH_INTERVAL_S = 0.1
# A long queue is refreshed less often, so that refreshes take a fixed share of the time.
REFRESH_INTERVAL_PER_REQUEST_S = 0.001
# After this many have been admitted ahead of it, the oldest request goes next. So none starves.
MOST_OVERTAKES = 16
# Sharing fewer than this is not worth the step that waiting for another request costs.
LEAST_SHARED_TOKENS = 32

_Rank = tuple[bool, Any, int]  # whether it is new, the policy's key, and its arrival


class Policies(NamedTuple):
    schedule: SchedulePolicy = "fcfs"
    prefix_refresh: PrefixRefresh = "all"
    in_batch_prefix: bool = True

    @classmethod
    def of(cls, settings: Settings) -> "Policies":
        return cls(settings.schedule_policy, settings.prefix_refresh, settings.in_batch_prefix)


class _SortedQueue:
    """Kept in order, since every plan reads it."""

    def __init__(self, rank: Callable[[Request], _Rank]) -> None:
        self.requests: list[Request] = []
        self.ranks: dict[Request, _Rank] = {}
        self._rank = rank

    def add(self, request: Request) -> None:
        self.ranks[request] = self._rank(request)
        insort(self.requests, request, key=self.ranks.__getitem__)

    def discard(self, request: Request) -> None:
        if request in self.ranks:
            rank_of = self.ranks.__getitem__
            del self.requests[bisect_left(self.requests, rank_of(request), key=rank_of)]
            del self.ranks[request]

    def sort(self) -> None:
        self.ranks = {request: self._rank(request) for request in self.requests}
        self.requests.sort(key=self.ranks.__getitem__)


@dataclass(slots=True)
class _TenantQueue:
    """One tenant's requests that can be admitted, in two orders."""

    by_policy: _SortedQueue
    by_size: _SortedQueue
    overtakes: int = 0

    @property
    def oldest(self) -> Request:
        return min(self.by_policy.requests, key=attrgetter("arrival"))


class SchedulePolicyQueue:
    """The requests that can be admitted, and those that await their decode worker, by tenant."""

    def __init__(self, policies: Policies, queued_prefixes: QueuedPrefixes, page_size: int) -> None:
        self._policy = policies.schedule
        self._queued_prefixes = queued_prefixes
        self._page_size = page_size
        self._admissible: dict[str, _TenantQueue] = {}
        self._bootstrapping: dict[str, _SortedQueue] = {}
        self._fair_queue = FairQueue()
        self._refreshes_admissible = policies.prefix_refresh != "off"
        self._refreshes_bootstrapping = policies.prefix_refresh == "all"
        self._refreshed_s = -math.inf
        self._queued: set[Request] = set()

    @property
    def tenant_names(self) -> Collection[str]:
        """Of those with a request that can be admitted."""
        return self._admissible

    def add(self, request: Request, *, admissible: bool) -> None:
        """Its prefix is protected at once, and gets its urgency at the next refresh."""
        name = request.tenant.name
        self._queued.add(request)
        if admissible:
            if name not in self._admissible:
                self._admissible[name] = _TenantQueue(
                    _SortedQueue(self._rank), _SortedQueue(self._size)
                )
            self._admissible[name].by_policy.add(request)
            self._admissible[name].by_size.add(request)
        else:
            self._bootstrapping.setdefault(name, _SortedQueue(self._rank)).add(request)
        if self._refreshes_admissible if admissible else self._refreshes_bootstrapping:
            self._queued_prefixes.protect(_queued_prefix(request))

    def discard(self, request: Request) -> None:
        name = request.tenant.name
        self._queued.discard(request)
        if admissible := self._admissible.get(name):
            admissible.by_policy.discard(request)
            admissible.by_size.discard(request)
            if not admissible.by_policy.requests:
                del self._admissible[name]
            if not self._admissible:
                self._fair_queue.clear()
        if bootstrapping := self._bootstrapping.get(name):
            bootstrapping.discard(request)
            if not bootstrapping.requests:
                del self._bootstrapping[name]

    def admitted(self, request: Request, uncached_tokens: int) -> None:
        """Call it before `discard`."""
        self._fair_queue.charge(request.tenant, uncached_tokens)
        queue = self._admissible[request.tenant.name]
        if request is queue.oldest:
            queue.overtakes = 0
        elif not request.overtook:
            queue.overtakes += 1

    def turn_of(self, tenant_name: str) -> float:
        """The lower, the fewer tokens it has lately had admitted for its weight."""
        return self._fair_queue.start_of(tenant_name)

    def in_order(self, tenant_name: str) -> list[Request]:
        queue = self._admissible[tenant_name]
        requests = queue.by_policy.requests.copy()
        if queue.overtakes >= MOST_OVERTAKES:
            requests.insert(0, requests.pop(requests.index(queue.oldest)))
        return requests

    def shortest_first(self, tenant_name: str) -> Iterator[tuple[Request, int]]:
        """Each with its uncached tokens. The order is that of the last refresh."""
        for request in self._admissible[tenant_name].by_size.requests.copy():
            yield request, self.uncached_tokens(request)

    def uncached_tokens(self, request: Request) -> int:
        cached_pages = self._queued_prefixes.match_pages(_queued_prefix(request))
        return request.total_tokens - cached_pages * self._page_size

    def refresh(self, now_s: float) -> None:
        """Sorts the queues again, and has their prefixes evicted in reverse order of admission."""
        interval_s = max(REFRESH_INTERVAL_S, len(self._queued) * REFRESH_INTERVAL_PER_REQUEST_S)
        if not self._queued or now_s - self._refreshed_s < interval_s:
            return
        self._refreshed_s = now_s
        stale = [queue.by_size for queue in self._admissible.values()]
        if self._policy in ("lpm", "dfs-weight"):
            stale += [queue.by_policy for queue in self._admissible.values()]
            stale += self._bootstrapping.values()
        for queue in stale:
            queue.sort()
        requests: list[Request] = []
        if self._refreshes_admissible:
            requests += _in_turns(map(self.in_order, self._admissible))
        if self._refreshes_bootstrapping:
            requests += _in_turns(queue.requests for queue in self._bootstrapping.values())
        self._queued_prefixes.touch(map(_queued_prefix, reversed(requests)))

    def _size(self, request: Request) -> _Rank:
        return False, (request.priority, self.uncached_tokens(request)), request.arrival

    def _rank(self, request: Request) -> _Rank:
        return request.is_new, self._key(request) if request.is_new else 0, request.arrival

    def _key(self, request: Request) -> Any:
        match self._policy:
            case "fcfs":
                return 0
            case "priority":
                return request.priority
            case "lof":
                return -request.max_tokens
            case "random":
                return random.Random(request.arrival).random()
            case "lpm":
                return -self._queued_prefixes.match_pages(_queued_prefix(request))
            case "dfs-weight":
                return self._queued_prefixes.branch_weights(_queued_prefix(request))


class InBatchPrefixes:
    """The admitted requests that still have whole pages to compute, during one plan.

    They hold all their pages and wait for nobody, so waits cannot cycle. Nothing is remembered
    between plans, so once one is aborted or retracted, the next in the queue takes over.
    """

    def __init__(self, queued_prefixes: QueuedPrefixes, page_size: int) -> None:
        self._queued_prefixes = queued_prefixes
        self._page_size = page_size
        self._least_pages = _least_pages(page_size)
        self._computing: list[tuple[Request, int]] = []  # each with a page that must be shared

    def add(self, *requests: Request) -> None:
        for request in requests:
            assert request.found_pages is not None
            next_page = request.computed_tokens // self._page_size
            page = max(next_page, request.found_pages + self._least_pages - 1)
            if page < len(request.keys):
                self._computing.append((request, page))

    def would_share_with(self, request: Request) -> bool:
        prefix = _queued_prefix(request)
        return any(
            _both_have(prefix.keys, other.keys, page)
            and _both_have(prefix.keys, other.keys, self._queued_prefixes.match_pages(prefix))
            for other, page in self._computing
        )


def fork_pages(
    admitted: Iterable[Request], queued: Iterable[Request], page_size: int
) -> Iterator[tuple[Request, int]]:
    """Each admitted request, with each count of its pages that a queued one could resume after."""
    prefixes = [prefix for request in queued if (prefix := request.cache_state.queued_prefix)]
    for request in admitted:
        assert request.found_pages is not None
        least_pages = request.found_pages + _least_pages(page_size)
        for prefix in prefixes:
            if _both_have(request.keys, prefix.keys, least_pages - 1):
                yield request, equal_pages(request.keys, prefix.keys)


def _in_turns(lines: Iterable[list[Request]]) -> Iterator[Request]:
    return filter(None, chain.from_iterable(zip_longest(*lines)))


def _both_have(ours: Sequence[PageKey], theirs: Sequence[PageKey], page: int) -> bool:
    """Keys are chained, so one stands for all before it."""
    return page < min(len(ours), len(theirs)) and ours[page] == theirs[page]


def _least_pages(page_size: int) -> int:
    return max(1, LEAST_SHARED_TOKENS // page_size)


def _queued_prefix(request: Request) -> QueuedPrefix:
    assert request.cache_state.queued_prefix is not None
    return request.cache_state.queued_prefix
