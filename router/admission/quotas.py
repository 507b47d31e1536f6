"""The limits that count requests and tokens: a router's queue places, and each tenant's own."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from router.admission.refusal import Refusal
from router.tenants.tenant import Tenant
from wire.settings import Role

MOST_RETRY_AFTER_S = 30


@dataclass(slots=True)
class _TenantPlaces:
    weight: float
    open: int = 0
    queued: dict[Hashable, float] = field(default_factory=dict)  # since when, the oldest first


@dataclass(slots=True)
class _TokenBucket:
    """In tokens, not seconds, so that a reloaded limit applies to what was used before it."""

    tokens_per_minute: int
    drained_s: float
    used_tokens: float = 0.0

    def drain(self, now_s: float) -> None:
        drained_tokens = (now_s - self.drained_s) * self.tokens_per_minute / 60
        self.used_tokens, self.drained_s = max(self.used_tokens - drained_tokens, 0), now_s


class Quotas:
    """Each of a request's prompts and choices counts as one. They are admitted together."""

    def __init__(self, max_queued_requests: int) -> None:
        self._max_queued_requests = max_queued_requests
        self._places: dict[str, _TenantPlaces] = {}
        self._queued = 0
        self._buckets: dict[str, _TokenBucket] = {}

    def opened(self, request: Hashable, tenant: Tenant, now_s: float) -> None:
        places = self._places.setdefault(tenant.name, _TenantPlaces(tenant.weight))
        places.weight = tenant.weight
        places.open += 1
        places.queued[request] = now_s
        self._queued += 1

    def answered(self, request: Hashable, tenant: Tenant) -> None:
        self._queued -= self._places[tenant.name].queued.pop(request, None) is not None

    def closed(self, request: Hashable, tenant: Tenant) -> None:
        self.answered(request, tenant)
        self._places[tenant.name].open -= 1
        if not self._places[tenant.name].open:
            del self._places[tenant.name]

    def charge(self, tenant: Tenant, tokens: int, now_s: float) -> None:
        if bucket := self._buckets.get(tenant.name):
            bucket.drain(now_s)
            bucket.used_tokens += tokens

    def queued_requests(self, tenant: Tenant) -> int:
        """Of a tenant that has a request open."""
        return len(self._places[tenant.name].queued)

    def is_full(self, tenant: Tenant) -> bool:
        """A tenant within its share still gets a place, so that nobody's request is thrown out."""
        if self._queued < self._max_queued_requests or tenant.name not in self._places:
            return False
        weights = (p.weight for name, p in self._places.items() if p.queued and name != tenant.name)
        share = tenant.weight / (tenant.weight + sum(weights))
        return len(self._places[tenant.name].queued) >= share * self._max_queued_requests

    def refuse_full(self, tenant: Tenant, role: Role, now_s: float) -> Refusal:
        places = self._places[tenant.name]
        message = f"{len(places.queued)} requests are queued already. Try again later."
        return Refusal("queue_full", _turnover_s(places, now_s), message, role)

    def check_limits(self, tenant: Tenant, now_s: float) -> Refusal | None:
        if limit := tenant.tokens_per_minute:
            bucket = self._buckets.setdefault(tenant.name, _TokenBucket(limit, now_s))
            bucket.drain(now_s)
            bucket.tokens_per_minute = limit
            if (owed_s := 60 * (bucket.used_tokens - limit) / limit) >= 0:
                message = f"This tenant has used its {limit} tokens a minute."
                return Refusal("tenant_limit", math.floor(owed_s) + 1, message)
        else:
            self._buckets.pop(tenant.name, None)
        if places := self._places.get(tenant.name):
            for count, most, state in (
                (places.open, tenant.max_concurrent_requests, "open"),
                (len(places.queued), tenant.max_queued_requests, "queued"),
            ):
                if most is not None and count >= most:
                    message = f"This tenant has reached its limit of {most} {state} requests."
                    return Refusal("tenant_limit", _turnover_s(places, now_s), message)
        return None


def _turnover_s(places: _TenantPlaces, now_s: float) -> int:
    """The oldest has waited about as long as the queue takes to turn over."""
    waited_s = now_s - next(iter(places.queued.values()), now_s)
    return max(1, min(math.ceil(waited_s), MOST_RETRY_AFTER_S))
