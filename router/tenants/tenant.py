"""A tenant as admission sees it: a name, a weight and limits, and no keys."""

from dataclasses import dataclass

from wire.tenants import DEFAULT_SHARE, TenantShare


@dataclass(frozen=True, slots=True)
class Tenant:
    """Each router applies the limits to its own requests. None means no limit."""

    name: str
    weight: float = 1.0
    max_concurrent_requests: int | None = None
    max_queued_requests: int | None = None
    tokens_per_minute: int | None = None  # computed for prompts, and generated

    @property
    def share(self) -> TenantShare:
        return TenantShare(self.name, self.weight)


DEFAULT_TENANT = Tenant(*DEFAULT_SHARE)
