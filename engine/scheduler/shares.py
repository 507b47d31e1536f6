"""What each tenant has had of a worker, for its weight. The one that has had least goes next."""

from collections.abc import Iterable
from dataclasses import dataclass

from engine.scheduler.request import Request
from wire.tenants import TenantShare

# Of a worker's pages and rows, the most that go to requests that overtook longer ones.
_OVERTAKERS_SHARE = 1 / 4


class FairQueue:
    """Start-time fair queueing of tokens. A tenant saves nothing up while it is idle."""

    def __init__(self) -> None:
        self._now = 0.0  # in tokens for a unit of weight
        self._next_starts: dict[str, float] = {}
        self._prune_at = 0

    def start_of(self, tenant_name: str) -> float:
        return max(self._next_starts.get(tenant_name, 0.0), self._now)

    def clear(self) -> None:
        """Call it when nobody waits. What a tenant had then, it had at nobody's cost."""
        self._next_starts.clear()
        self._now, self._prune_at = 0.0, 0

    def charge(self, tenant: TenantShare, tokens: int) -> None:
        self._now = self.start_of(tenant.name)
        self._next_starts[tenant.name] = self._now + tokens / tenant.weight
        if len(self._next_starts) > self._prune_at:
            starts = self._next_starts.items()
            self._next_starts = {name: start for name, start in starts if start > self._now}
            self._prune_at = 2 * len(self._next_starts)


@dataclass(slots=True)
class _HeldRoom:
    weight: float
    rows: int = 0
    tokens: int = 0


class RoomShares:
    """The rows and tokens that admitted requests hold, during one plan.

    A tenant's share is that of whichever it holds more of. A shared prefix counts for each request.
    """

    def __init__(self, admitted: Iterable[Request], most_rows: int, pool_tokens: int) -> None:
        self._most_rows = max(most_rows, 1)
        self._pool_tokens = pool_tokens
        self._admitted = list(admitted)
        self._overtakers = [request for request in self._admitted if request.overtook]
        self._held: dict[str, _HeldRoom] | None = None  # counted only if tenants compete

    def add(self, request: Request) -> None:
        self._admitted.append(request)
        if request.overtook:
            self._overtakers.append(request)
        if self._held is not None:
            _count(self._held, request)

    def remove(self, request: Request) -> None:
        self._admitted.remove(request)
        self._overtakers = [other for other in self._overtakers if other is not request]
        self._held = None

    def is_shared(self, request: Request) -> bool:
        name = request.tenant.name
        return any(other.tenant.name != name for other in self._admitted)

    def of(self, tenant_name: str) -> float:
        return self._share(self._by_tenant().get(tenant_name) or _HeldRoom(1), 0, 0)

    def including(self, request: Request) -> float:
        held = self._by_tenant().get(request.tenant.name) or _HeldRoom(request.tenant.weight)
        return self._share(held, 1, request.total_tokens)

    def excluding(self, request: Request) -> float:
        return self._share(self._by_tenant()[request.tenant.name], -1, -request.total_tokens)

    def has_older(self, request: Request) -> bool:
        return any(other.arrival < request.arrival for other in self._admitted)

    def may_overtake(self, request: Request, overtaken: Request) -> bool:
        """All that overtake must fit beside the one that waits, so that they seldom delay it."""
        tokens = sum(other.total_tokens for other in self._overtakers)
        return (
            len(self._overtakers) < _OVERTAKERS_SHARE * (self._most_rows - 1)
            and tokens < _OVERTAKERS_SHARE * self._pool_tokens
            and tokens + request.total_tokens + overtaken.total_tokens <= self._pool_tokens
        )

    def _by_tenant(self) -> dict[str, _HeldRoom]:
        if self._held is None:
            self._held = {}
            for request in self._admitted:
                _count(self._held, request)
        return self._held

    def _share(self, held: _HeldRoom, more_rows: int, more_tokens: int) -> float:
        rows, tokens = held.rows + more_rows, held.tokens + more_tokens
        return max(rows / self._most_rows, tokens / self._pool_tokens) / held.weight


def _count(by_tenant: dict[str, _HeldRoom], request: Request) -> None:
    name, weight = request.tenant
    held = by_tenant.get(name) or by_tenant.setdefault(name, _HeldRoom(weight))
    held.weight = weight
    held.rows += 1
    held.tokens += request.total_tokens
