"""What each tenant has had of a worker, for its weight. The one that has had least goes next."""

from collections import Counter
from collections.abc import Iterable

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

    def charge(self, tenant: TenantShare, tokens: int) -> None:
        self._now = self.start_of(tenant.name)
        self._next_starts[tenant.name] = self._now + tokens / tenant.weight
        if len(self._next_starts) > self._prune_at:
            starts = self._next_starts.items()
            self._next_starts = {name: start for name, start in starts if start > self._now}
            self._prune_at = 2 * len(self._next_starts)


class RoomShares:
    """The rows and tokens that admitted requests hold, during one plan.

    A tenant's share is that of whichever it holds more of. A shared prefix counts for each request.
    """

    def __init__(self, admitted: Iterable[Request], most_rows: int, pool_tokens: int) -> None:
        self._most_rows = max(most_rows, 1)
        self._pool_tokens = pool_tokens
        self._rows: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._weights: dict[str, float] = {}
        self._overtaker_rows = self._overtaker_tokens = 0
        for request in admitted:
            self.add(request)

    def add(self, request: Request, sign: int = 1) -> None:
        name, self._weights[name] = request.tenant
        self._rows[name] += sign
        self._tokens[name] += sign * request.total_tokens
        if request.overtook:
            self._overtaker_rows += sign
            self._overtaker_tokens += sign * request.total_tokens

    def remove(self, request: Request) -> None:
        self.add(request, -1)

    def is_shared(self, request: Request) -> bool:
        return any(name != request.tenant.name for name in self._weights)

    def of(self, tenant_name: str) -> float:
        return self._share(tenant_name, 0, 0, self._weights.get(tenant_name, 1.0))

    def including(self, request: Request) -> float:
        return self._share(request.tenant.name, 1, request.total_tokens, request.tenant.weight)

    def excluding(self, request: Request) -> float:
        return self._share(request.tenant.name, -1, -request.total_tokens, request.tenant.weight)

    def may_overtake(self, request: Request, overtaken: Request) -> bool:
        """All that overtake must fit beside the one that waits, so its turn is sure to come."""
        tokens = self._overtaker_tokens + request.total_tokens + overtaken.total_tokens
        return (
            self._overtaker_rows < _OVERTAKERS_SHARE * (self._most_rows - 1)
            and self._overtaker_tokens < _OVERTAKERS_SHARE * self._pool_tokens
            and tokens <= self._pool_tokens
        )

    def _share(self, name: str, more_rows: int, more_tokens: int, weight: float) -> float:
        rows, tokens = self._rows[name] + more_rows, self._tokens[name] + more_tokens
        return max(rows / self._most_rows, tokens / self._pool_tokens) / weight
