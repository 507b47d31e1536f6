"""What the cache manager knows of a request, and what it answers when that is admitted."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvstore.radix.allocation import HostLock, KVAllocation
from kvstore.radix.node import QueuedPrefix
from kvstore.radix.reuse import ReuseOutlook
from kvstore.radix.tenants import CacheTenant
from kvstore.tiering.ops import LoadBack
from kvstore.tiering.prefetcher import Prefetch
from wire.reports import PotentialHitTokens
from wire.tenants import DEFAULT_SHARE, TenantShare


@dataclass(eq=False, slots=True)
class RequestCacheState:
    tenant: TenantShare = DEFAULT_SHARE
    outlook: ReuseOutlook = field(default_factory=ReuseOutlook)
    cache_tenant: CacheTenant | None = None  # from when the cache first sees the request
    queued_prefix: QueuedPrefix | None = None  # while it is queued
    prefetch: Prefetch | None = None
    offloaded: HostLock | None = None  # from a retraction until its next admission
    used_pages: int = 0  # that the write policy has seen
    write_ticket: int = 0  # for `CacheManager.has_written`

    def potential_hits(self, hit_pages: int, full_attn_pages: int) -> "PotentialHits":
        local_pages = max(hit_pages, self.queued_prefix.held_pages if self.queued_prefix else 0)
        if self.prefetch is None or local_pages >= len(self.prefetch.keys):
            return PotentialHits(local_pages, local_pages, False, full_attn_pages)
        found_pages = self.prefetch.found_pages
        return PotentialHits(
            local_pages,
            max(local_pages, found_pages or 0),
            store_unanswered=found_pages is None,
            unresumable_pages=max(full_attn_pages, self.prefetch.unresumable_pages),
        )


class Hits(NamedTuple):
    device: int = 0
    host: int = 0
    store: int = 0


class PotentialHits(NamedTuple):
    """As wire.reports.PotentialHitTokens, in pages."""

    local_pages: int
    store_pages: int
    store_unanswered: bool
    unresumable_pages: int

    def in_tokens(self, page_size: int) -> PotentialHitTokens:
        return PotentialHitTokens(
            self.local_pages * page_size,
            self.store_pages * page_size,
            self.store_unanswered,
            self.unresumable_pages * page_size,
        )


class AllocationResult(NamedTuple):
    allocation: KVAllocation
    hit_pages: Hits
    potential_hits: PotentialHits
    load: LoadBack | None  # brings the hits that are not on the device. Release only after it
