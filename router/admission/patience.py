"""Learns how long a tenant's clients wait, from when they leave.

A timeout shows as several clients that leave at the same age. That is enough to set aside the
requests that would be too late, which costs a patient client little. Refusing one takes more: that
clients go on leaving at that age, and that none has stayed longer.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

# Clients with one timeout leave within this share of it, and this much more, of each other.
_SPREAD_SHARE = 0.1
_SPREAD_S = 0.1
_LEAST_LEAVERS = 2
# Of the clients that reach an age, at least this share must leave at it.
_LEAST_LEAVING_SHARE = 0.25
# From this many different clients on, a timeout is taken to be the whole tenant's.
_COMMON_CLIENTS = 3
# In multiples of the age in question.
_MEMORY_AGES = 6
_FRESH_AGES = 1.5
_MOST_REMEMBERED = 256


def outlasted_s(timeout_s: float) -> float:
    """The age at which a client has shown that this is not its timeout."""
    return timeout_s * (1 + _SPREAD_SHARE) + _SPREAD_S


class _Ending(NamedTuple):
    age_s: float
    time_s: float
    client_id: Hashable = None


class Patience:
    def __init__(self) -> None:
        self._leaves: deque[_Ending] = deque(maxlen=_MOST_REMEMBERED)
        self._stays: deque[_Ending] = deque(maxlen=_MOST_REMEMBERED)
        self._shortest_leave_s = 0.0
        self._timeout_s: float | None = None
        self._client_ids: set[Hashable] = set()  # that left at it
        self._last_left_s = 0.0
        self._unanimous_since_s: float | None = None

    @property
    def has_evidence(self) -> bool:
        return bool(self._leaves)

    def left(self, age_s: float, client_id: Hashable, now_s: float) -> None:
        self._shortest_leave_s = min(self._shortest_leave_s, age_s) if self._leaves else age_s
        self._leaves.append(_Ending(age_s, now_s, client_id))

    def stayed(self, age_s: float, now_s: float) -> None:
        if self._leaves and age_s > self._shortest_leave_s:
            self._stays.append(_Ending(age_s, now_s))

    def timeout_s(self, client_id: Hashable) -> float | None:
        is_its = client_id in self._client_ids or len(self._client_ids) >= _COMMON_CLIENTS
        return self._timeout_s if is_its else None

    def is_certain(self, now_s: float) -> bool:
        """A batch that began as the first leaver did would have outlasted the timeout by now."""
        if self._timeout_s is None or self._unanimous_since_s is None:
            return False
        proof_s = 2 * (outlasted_s(self._timeout_s) - self._timeout_s)
        is_fresh = now_s - self._last_left_s <= _FRESH_AGES * self._timeout_s
        return is_fresh and self._last_left_s - self._unanimous_since_s >= proof_s

    def review(self, open_ages_s: Iterable[float], now_s: float) -> None:
        """Takes the longest timeout that shows. Those with shorter ones leave at no cost."""
        for endings in (self._leaves, self._stays):
            recent = [e for e in endings if now_s - e.time_s <= _MEMORY_AGES * (e.age_s + 1)]
            endings.clear()
            endings += recent
        leaves = sorted(self._leaves, key=lambda leave: leave.age_s)
        leave_ages_s = [leave.age_s for leave in leaves]
        ages_s = sorted([*leave_ages_s, *(stay.age_s for stay in self._stays), *open_ages_s])
        before_s, self._timeout_s = self._timeout_s, None
        for end in range(len(leaves), 0, -1):
            shortest_s = (leave_ages_s[end - 1] - _SPREAD_S) / (1 + _SPREAD_SHARE)
            alike = leaves[bisect_left(leave_ages_s, shortest_s) : end]
            timeout_s = alike[len(alike) // 2].age_s
            longer = len(ages_s) - bisect_right(ages_s, outlasted_s(timeout_s))
            if len(alike) >= max(_LEAST_LEAVERS, _LEAST_LEAVING_SHARE * (len(alike) + longer)):
                self._timeout_s = timeout_s
                self._client_ids = {leave.client_id for leave in alike}
                self._last_left_s = max(leave.time_s for leave in alike)
                break
        if self._timeout_s is None or longer:
            self._unanimous_since_s = None
        elif self._unanimous_since_s is None or self._timeout_s > outlasted_s(before_s or 0):
            self._unanimous_since_s = self._last_left_s
