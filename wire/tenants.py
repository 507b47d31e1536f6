"""What a worker knows of a request's tenant, and how it shares its steps."""

from typing import NamedTuple


class TenantShare(NamedTuple):
    """A tenant's latest request gives its weight, so a reloaded file needs no other message."""

    name: str
    weight: float


# Everyone, on a router that needs no key.
DEFAULT_SHARE = TenantShare("default", 1.0)

# Workers schedule by these, and routers predict waits by them.

# A prompt may pass another that has at least this many times its tokens to compute.
PASSING_RATIO = 2
# Of a tenant's prompt tokens, the most that go to those that pass.
PASSING_SHARE = 1 / 3
# While a tenant with few requests decodes, a step takes at most this many of the shortest. Its
# fixed cost is then still a small part of it.
SHARED_STEP_RATIO = 8
