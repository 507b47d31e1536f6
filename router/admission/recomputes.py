"""Keeps conversations that have lost their pages from evicting all the others in turn.

When the live conversations outgrow the cache, each recomputed prompt evicts a conversation that is
about to return, and slows those whose turns hit. So such prompts wait here, in order, and go one at
a time to a worker that has no other prompt of their tenant's. Meanwhile they hold no room anywhere.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic

from router.dispatch.request import RequestT
from router.routing.policy import Route

# A prompt with less than this share to compute is as good as whole.
_WHOLE_SHARE = 0.2
# A prompt thrashes if it would lose so many later hits for each token that it computes.
_LEAST_DISPLACED_SHARE = 0.4
# However busy the workers are, a line gets this share of their time. So nobody in it starves.
_LEAST_TIME_SHARE = 0.25
# One that lasts for several turns of those that it displaces and delays loses more turns than it
# wins. Such prompts get only this share of the time, even on a worker that is free.
_SLOW_TURNS = 2
_SLOW_TIME_SHARE = 0.5


def must_wait(route: Route, prompt_tokens: int, *, is_busy: bool, has_line: bool) -> bool:
    """`is_busy` is of the worker that would compute it, and `has_line` of its tenant.

    Only a recomputation begins a line, since only that shows that the cache is too small.
    """
    if route.work_tokens < _WHOLE_SHARE * prompt_tokens:
        return False
    lacking_tokens = prompt_tokens - route.local_tokens
    lost_tokens = route.seen_tokens - route.local_tokens if route.prefix_history.turns else 0
    thrashes = _thrashes(route, prompt_tokens)
    if 2 * lost_tokens > lacking_tokens:
        return has_line or (is_busy and thrashes)
    return has_line and thrashes


def time_share(route: Route, prompt_tokens: int, turns: float, *, is_busy: bool) -> float:
    """Of the workers' time, for a line whose first prompt takes as long as so many `turns`."""
    if is_busy:
        return _LEAST_TIME_SHARE
    is_slow = turns > _SLOW_TURNS and _thrashes(route, prompt_tokens)
    return _SLOW_TIME_SHARE if is_slow else math.inf


def _thrashes(route: Route, prompt_tokens: int) -> bool:
    return route.displaced_tokens >= _LEAST_DISPLACED_SHARE * (prompt_tokens - route.local_tokens)


@dataclass(slots=True)
class _TenantLine(Generic[RequestT]):
    moved_s: float  # when its first was last placed
    latest_s: dict[RequestT, float] = field(default_factory=dict)  # to go at. The oldest is first


class RecomputeQueue(Generic[RequestT]):
    """Each tenant has a line of its own, since the workers share their time between tenants."""

    def __init__(self) -> None:
        self._lines: dict[str, _TenantLine[RequestT]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[RequestT]:
        return (request for line in self._lines.values() for request in line.latest_s)

    def has_line(self, request: RequestT) -> bool:
        return request.tenant.name in self._lines

    def add(self, request: RequestT, latest_s: float, now_s: float) -> None:
        line = self._lines.setdefault(request.tenant.name, _TenantLine(now_s))
        line.latest_s[request] = latest_s

    def take(self, request: RequestT, now_s: float) -> None:
        """To place it. Only the first moves the line, or those that pass it would starve it."""
        if request is self.first(request.tenant.name):
            self._lines[request.tenant.name].moved_s = now_s
        self.discard(request)

    def discard(self, request: RequestT) -> None:
        if line := self._lines.get(request.tenant.name):
            line.latest_s.pop(request, None)
            if not line.latest_s:
                del self._lines[request.tenant.name]

    def tenant_names(self) -> list[str]:
        return list(self._lines)

    def first(self, tenant_name: str) -> RequestT | None:
        line = self._lines.get(tenant_name)
        return next(iter(line.latest_s)) if line else None

    def overdue(self, now_s: float) -> list[RequestT]:
        lines = self._lines.values()
        return [each for line in lines for each, due_s in line.latest_s.items() if due_s <= now_s]

    def still_s(self, first: RequestT, now_s: float) -> float:
        """For how long its line has not moved."""
        return now_s - self._lines[first.tenant.name].moved_s
