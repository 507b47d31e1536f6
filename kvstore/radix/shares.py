"""Which tenant a pool evicts from. Each tenant's own pages go in the pool's own order.

What a tenant holds above its share is *borrowed*, and so are idle pages that have expired. Pages go
in this order:

1. borrowed idle pages, by the eviction policy, whoever has them;
2. borrowed queued prefixes, by urgency;
3. idle pages within a share, from the tenant with the most for its weight;
4. queued prefixes within a share, by urgency.

So the policy decides all that it can, which keeps most of the hit rate of one undivided pool.
"""

import heapq
import math
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from kvstore.radix.node import IDLE
from kvstore.radix.tenants import CacheTenant

# A share keeps a page this long after its last use. It is a time, so a flood cannot shorten it.
EXPIRY_S = 30 * 60.0
# Of a pool, the most that all shares but the largest keep. No less gives two equals a half each.
_SMALLER_SHARES = 0.5
# Dividing the pool visits every tenant. It is done so seldom that an eviction pays for this many.
_TENANTS_PER_EVICTION = 8

_Rank = tuple[Any, ...]  # the least goes first. It starts with the urgency
_Order = tuple[bool, _Rank]


class _Evictable(Protocol):
    @property
    def used_s(self) -> float: ...


T = TypeVar("T", bound=_Evictable)


class HostClaim(NamedTuple):
    """A copy's claim to room in host memory."""

    tenant: CacheTenant
    most_urgency: float = math.inf  # of what it may evict, except to get its tenant's own share
    takes_shares: bool = False  # whether other tenants' shares give way, when nothing else is left


class PoolShares(Generic[T]):
    """Locked and private pages count too, so running more requests earns a tenant no more cache.

    As in eviction.py, raising a rank costs nothing; whoever lowers one calls `rerank`.
    """

    def __init__(
        self,
        total_pages: int,
        first: Callable[[CacheTenant], T | None],
        rank: Callable[[T], _Rank],
        forget: Callable[[CacheTenant], object],
    ) -> None:
        """`first` gives what a tenant would lose next. `forget` is told of one with no pages."""
        self.total_pages = total_pages  # that are divided
        self.now_s = 0.0
        self.pages: dict[CacheTenant, int] = {}
        self._first = first
        self._rank = rank
        self._forget = forget
        self._pages_per_weight = 0.0
        self._evictions_left = 0  # until the pool is divided again
        self._entries = count()
        self._heap: list[tuple[_Order, int, CacheTenant]] = []
        self._changed: dict[CacheTenant, None] = {}

    def charge(self, tenant: CacheTenant, pages: int) -> None:
        """Charge pages before evicting for them, so that a tenant at its share evicts its own."""
        if held_pages := self.pages.get(tenant, 0) + pages:
            self.pages[tenant] = held_pages
            self._changed[tenant] = None
        elif pages:
            del self.pages[tenant]
            self._changed.pop(tenant, None)
            self._forget(tenant)
            if len(self.pages) < 2:
                self._heap, self._evictions_left = [], 0

    def rerank(self, tenant: CacheTenant) -> None:
        self._changed[tenant] = None

    def next_to_evict(self, pages: int, claim: HostClaim | None = None) -> tuple[T, int]:
        """What goes next, and how many of `pages` may come from it. Something must be evictable.

        Only a claim can be given none.
        """
        if len(self.pages) == 1:
            [tenant] = self.pages
            first = self._first(tenant)
            assert first is not None
            return first, 0 if claim and self._rank(first)[0] > claim.most_urgency else pages
        tenant, first = self._next_tenant()
        borrowed_pages = min(pages, self._borrowed_pages(tenant, first))
        if claim and self._rank(first)[0] > claim.most_urgency:
            owed_pages = pages - self._excess_pages(claim.tenant)
            return first, 0 if tenant is claim.tenant else max(0, min(borrowed_pages, owed_pages))
        if claim and not claim.takes_shares and tenant is not claim.tenant:
            return first, borrowed_pages
        return first, borrowed_pages or pages

    def check(self, pages: Mapping[CacheTenant, int]) -> None:
        assert self.pages == {tenant: held for tenant, held in pages.items() if held}
        assert self._changed.keys() <= self.pages.keys()
        if self._evictions_left:
            ranked = self._changed.keys() | {tenant for _, _, tenant in self._heap}
            assert all(tenant in ranked or not self._first(tenant) for tenant in self.pages)

    def _next_tenant(self) -> tuple[CacheTenant, T]:
        if self._evictions_left:
            self._evictions_left -= 1
        else:
            self._evictions_left = len(self.pages) // _TENANTS_PER_EVICTION
            self._pages_per_weight = self._divide()
            self._heap, self._changed = [], dict.fromkeys(self.pages)
        for tenant in self._changed:
            if first := self._first(tenant):
                self._push(tenant, first)
        self._changed.clear()
        while True:
            order, _, tenant = self._heap[0]
            first = self._first(tenant) if tenant in self.pages else None
            if first and self._order(tenant, first) <= order:
                return tenant, first
            heapq.heappop(self._heap)
            if first:
                self._push(tenant, first)

    def _divide(self) -> float:
        """The pages that a share has for each unit of weight.

        A plain division would let many tenants with a few pages each shrink every share to nothing.
        So it is at least what one more tenant would get by weighted max-min fairness. Without that
        newcomer only the largest tenant would ever be over its share, whatever the policy.

        But shares fill up with pages that nobody comes back for, and many would leave busy tenants
        no room. So all but the largest of them together keep only a part of the pool.
        """
        held = sorted(
            (pages / each.weight, pages, each.weight) for each, pages in self.pages.items()
        )
        total_weight = sum(weight for _, _, weight in held)
        newcomers = _max_min(held, self.total_pages, total_weight / len(held))
        level = max(self.total_pages / total_weight, newcomers)
        held.remove(max(held, key=lambda each: (min(each[1], each[2] * level), each[2])))
        return min(level, _max_min(held, _SMALLER_SHARES * self.total_pages, 0))

    def _excess_pages(self, tenant: CacheTenant) -> int:
        # Rounding must not take a page from a share that is a whole number.
        return self.pages[tenant] - int(tenant.weight * self._pages_per_weight + 1e-6)

    def _borrowed_pages(self, tenant: CacheTenant, first: T) -> int:
        if self.now_s - first.used_s > EXPIRY_S and self._rank(first)[0] == IDLE:
            return self.pages[tenant]
        return max(0, self._excess_pages(tenant))

    def _order(self, tenant: CacheTenant, first: T) -> _Order:
        if self._borrowed_pages(tenant, first):
            return False, self._rank(first)
        return True, (self._rank(first)[0], -self.pages[tenant] / tenant.weight)

    def _push(self, tenant: CacheTenant, first: T) -> None:
        heapq.heappush(self._heap, (self._order(tenant, first), next(self._entries), tenant))


def _max_min(held: list[tuple[float, int, float]], total_pages: float, more_weight: float) -> float:
    """The pages for each unit of weight, beside `more_weight` that takes all it can get.

    `held` has each tenant's pages for its weight, its pages and its weight, and is sorted.
    """
    left_weight = more_weight + sum(weight for _, _, weight in held)
    for pages_per_weight, pages, weight in held:
        if pages_per_weight * left_weight > total_pages:
            return total_pages / left_weight
        total_pages, left_weight = total_pages - pages, left_weight - weight
    return total_pages / more_weight if more_weight else math.inf
