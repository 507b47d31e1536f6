"""Why a request gets a 429."""

from typing import NamedTuple

from wire.metrics import RefusalReason
from wire.settings import Role


class Refusal(NamedTuple):
    reason: RefusalReason
    retry_after_s: int
    message: str  # for the client, so it tells nothing of other tenants
    role: Role | None = None  # whose capacity is short; None at a tenant's own limit
