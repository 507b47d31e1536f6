"""The tenants that a worker's pages belong to, as all of its pools know them."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

from wire.tenants import TenantShare


@dataclass(eq=False)
class CacheTenant:
    weight: float


class CacheTenants:
    """One is forgotten once no page or request refers to it."""

    def __init__(self) -> None:
        self._by_name: WeakValueDictionary[str, CacheTenant] = WeakValueDictionary()

    def update(self, share: TenantShare) -> CacheTenant:
        """The tenant of that name, which has that weight from now on."""
        tenant = self._by_name.setdefault(share.name, CacheTenant(share.weight))
        tenant.weight = share.weight
        return tenant
