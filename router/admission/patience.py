"""Learns how long a tenant's clients wait, from when they leave.

A timeout shows as several requests that are left at the same age. That is enough to set aside those
that would be too late, which costs a patient client little. Refusing one takes more: that its own
client goes on leaving at that age, and has not lately stayed longer.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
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


class Stay(NamedTuple):
    age_s: float
    client_id: Hashable
    time_s: float  # at which it had that age


class LearnedTimeout(NamedTuple):
    timeout_s: float
    last_left_s: float
    unanimous_since_s: float  # infinite if somebody has stayed longer

    def is_certain(self, now_s: float) -> bool:
        """A batch that began as the first leaver did would have outlasted the timeout by now."""
        proof_s = 2 * (outlasted_s(self.timeout_s) - self.timeout_s)
        is_fresh = now_s - self.last_left_s <= _FRESH_AGES * self.timeout_s
        return is_fresh and self.last_left_s - self.unanimous_since_s >= proof_s


class Patience:
    def __init__(self) -> None:
        self._leaves: deque[Stay] = deque(maxlen=_MOST_REMEMBERED)
        self._stays: deque[Stay] = deque(maxlen=_MOST_REMEMBERED)  # that ended in a reply
        self._shortest_leave_s = 0.0
        self._by_client: dict[Hashable, LearnedTimeout | None] = {}
        self._common: LearnedTimeout | None = None

    @property
    def has_evidence(self) -> bool:
        return bool(self._leaves)

    def left(self, leave: Stay) -> None:
        earlier_s = self._shortest_leave_s if self._leaves else math.inf
        self._shortest_leave_s = min(earlier_s, leave.age_s)
        self._leaves.append(leave)

    def stayed(self, stay: Stay) -> None:
        if self._leaves and stay.age_s > self._shortest_leave_s:
            self._stays.append(stay)

    def timeout_of(self, client_id: Hashable) -> LearnedTimeout | None:
        return self._by_client.get(client_id) or self._common

    def review(self, open_stays: Iterable[Stay], now_s: float) -> None:
        for ended in (self._leaves, self._stays):
            recent = [e for e in ended if now_s - e.time_s <= _MEMORY_AGES * (e.age_s + 1)]
            ended.clear()
            ended += recent
        leaves = sorted(self._leaves, key=attrgetter("age_s"))
        longer = (stay for stay in open_stays if stay.age_s > self._shortest_leave_s)
        stays = sorted([*leaves, *self._stays, *longer], key=attrgetter("age_s"))
        # It is never certain, since the next client may differ from all before it.
        common = _learn(leaves, stays, _COMMON_CLIENTS, None)
        self._common = common and common._replace(unanimous_since_s=math.inf)
        own_stays = _by_client(stays)
        self._by_client = {
            client_id: _learn(own_leaves, own_stays[client_id], 1, self._by_client.get(client_id))
            for client_id, own_leaves in _by_client(leaves).items()
        }


def _by_client(stays: Iterable[Stay]) -> dict[Hashable, list[Stay]]:
    grouped: dict[Hashable, list[Stay]] = {}
    for stay in stays:
        grouped.setdefault(stay.client_id, []).append(stay)
    return grouped


def _learn(
    leaves: Sequence[Stay], stays: Sequence[Stay], least_clients: int, before: LearnedTimeout | None
) -> LearnedTimeout | None:
    """The longest timeout that shows, since clients with shorter ones leave while they queue.

    Both lists are sorted by age, and `stays` includes `leaves`.
    """
    if len({leave.client_id for leave in leaves}) < least_clients:
        return None
    age_of = attrgetter("age_s")
    end = len(leaves)
    while end >= _LEAST_LEAVERS:
        shortest_s = (leaves[end - 1].age_s - _SPREAD_S) / (1 + _SPREAD_SHARE)
        start = bisect_left(leaves, shortest_s, key=age_of)
        alike, end = leaves[start:end], start
        timeout_s = alike[len(alike) // 2].age_s
        longer = len(stays) - bisect_right(stays, outlasted_s(timeout_s), key=age_of)
        if len(alike) < max(_LEAST_LEAVERS, _LEAST_LEAVING_SHARE * (len(alike) + longer)):
            continue
        if len({leave.client_id for leave in alike}) < least_clients:
            continue
        since_s = last_left_s = max(leave.time_s for leave in alike)
        if before and timeout_s <= outlasted_s(before.timeout_s):
            since_s = min(since_s, before.unanimous_since_s)
        return LearnedTimeout(timeout_s, last_left_s, math.inf if longer else since_s)
    return None
