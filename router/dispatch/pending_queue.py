"""The requests that have no workers, kept so that an event visits only those that it may help."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from heapq import merge
from itertools import chain, takewhile
from typing import Generic

from router.dispatch.quarantine import is_suspect
from router.dispatch.request import RequestT, RoutedRequest


def _rank(request: RoutedRequest) -> tuple[bool, int]:
    """Those that lost a worker in quarantine first, then by age. It is fixed while one waits."""
    return not request.quarantine_losses, request.arrival


class PendingQueue(Generic[RequestT]):
    def __init__(self) -> None:
        self.oversized: dict[RequestT, None] = {}  # too large for every decode worker's pool
        self._pool_tokens = 0
        self._suspects: list[RequestT] = []  # by rank; each needs a worker with no other suspect
        self._ready: set[RequestT] = set()
        self._blocked: set[RequestT] = set()  # kept apart from a quarantined request

    def __iter__(self) -> Iterator[RequestT]:
        return chain(self.oversized, self._suspects, self._ready, self._blocked)

    def add(self, request: RequestT) -> None:
        self.discard(request)
        if request.prompt_tokens + request.max_tokens > self._pool_tokens:
            self.oversized[request] = None
        elif is_suspect(request):
            insort(self._suspects, request, key=_rank)
        else:
            self._ready.add(request)

    def discard(self, request: RequestT) -> None:
        self.oversized.pop(request, None)
        self._ready.discard(request)
        self._blocked.discard(request)
        place = bisect_left(self._suspects, _rank(request), key=_rank)
        if self._suspects[place : place + 1] == [request]:
            del self._suspects[place]

    def fit_to(self, pool_tokens: int) -> None:
        """`pool_tokens` is that of the largest decode worker that takes requests."""
        if pool_tokens != self._pool_tokens:
            self._pool_tokens = pool_tokens
            for request in sorted(self, key=_rank):
                self.add(request)

    def unblock(self) -> None:
        """Call it when a quarantine leaves a worker, or a worker is added."""
        self._ready |= self._blocked
        self._blocked.clear()

    def offer(self, place: Callable[[RequestT], bool], can_quarantine: Callable[[], bool]) -> None:
        """Drops those that `place` takes. `can_quarantine`: is any worker free for a suspect?"""
        if not (self._ready or self._suspects):
            return
        ready, self._ready = sorted(self._ready, key=_rank), set()
        self._blocked.update(ready)
        suspects = takewhile(lambda _: can_quarantine(), self._suspects)
        for request in list(filter(place, merge(suspects, ready, key=_rank))):
            self.discard(request)
