"""What a worker knows of a request's tenant."""

from typing import NamedTuple


class TenantShare(NamedTuple):
    """A tenant's latest request gives its weight, so a reloaded file needs no other message."""

    name: str
    weight: float


# Everyone, on a router that needs no key.
DEFAULT_SHARE = TenantShare("default", 1.0)
