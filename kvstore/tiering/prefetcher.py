"""Decides what is read from the store into host memory, and how long a request waits for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvstore.radix.allocation import HostLock
from kvstore.radix.hybrid_pool import HybridSlot
from kvstore.radix.shares import HostClaim
from kvstore.radix.tenants import CacheTenant
from kvstore.radix.tree import RadixTree
from kvstore.tiering.inflight import InflightOps
from kvstore.tiering.ops import (
    Cancel,
    FindCheckpoint,
    Lookup,
    Op,
    OpStatus,
    Order,
    Read,
    StoredPage,
    stored_pages,
)
from kvstore.tiering.rates import Rates
from wire.keys import PageKey
from wire.settings import PrefetchPolicy

# Under `timeout`, a request waits this long, plus the time that computing its pages would take.
TIMEOUT_BASE_S = 1.0
# Stands for that time until a step has been measured.
_ASSUMED_PAGE_S = 0.005


@dataclass(eq=False, slots=True)
class Prefetch:
    """One request's Lookup, then a FindCheckpoint if the model is hybrid, and then its Read."""

    keys: Sequence[PageKey]
    tenant: CacheTenant
    done: bool = False
    op: Op | None = None  # in flight
    local_pages: int = 0  # matched in the tree when the last op began
    full_attn_pages: int = 0  # likewise, ignoring hybrid components
    expected_pages: int = 0  # in the tree, or found in the store
    found_pages: int | None = None  # as far as the store has said that it could go; None before
    unresumable_pages: int = 0  # likewise, ignoring hybrid components, if there are any
    read_pages: range = range(0)
    # Where its read puts hybrid pages, by component and position. They come last in the read.
    slots: dict[str, dict[int, HybridSlot]] = field(default_factory=dict)
    turn_s: float | None = None  # since when it alone has kept the request from admission
    retried: bool = False
    timed_out: bool = False
    host_lock: HostLock | None = None


class Prefetcher:
    """Before a request's turn, what it reads is ordinary cache.

    A request that still waits for its decode worker must hold nothing that another needs. From its
    turn on it locks its pages, and it reads again what was evicted meanwhile.
    """

    def __init__(self, tree: RadixTree, policy: PrefetchPolicy, rates: Rates) -> None:
        self.lookups: InflightOps[Prefetch] = InflightOps()
        self.reads: InflightOps[Prefetch] = InflightOps()
        self.starved = False  # a request's turn has come, and its read has no room
        # Those that have begun a read and are not yet admitted, with its full-attention pages.
        self.readers: dict[Prefetch, int] = {}
        self._tree = tree
        self._policy = policy
        self._rates = rates
        self._to_look_up: dict[Prefetch, None] = {}
        self._to_read: dict[Prefetch, None] = {}
        self._at_turn: dict[Prefetch, None] = {}
        self._orders: list[Order] = []

    @property
    def has_waiters(self) -> bool:
        return bool(self._at_turn)

    def begin(self, keys: Sequence[PageKey], tenant: CacheTenant) -> Prefetch:
        prefetch = Prefetch(keys, tenant)
        self._to_look_up[prefetch] = None
        return prefetch

    def is_ready(self, prefetch: Prefetch, now_s: float) -> bool:
        """Asked when nothing else keeps the request from admission."""
        if self._policy == "best-effort":
            return True
        if prefetch.turn_s is None:
            prefetch.turn_s = now_s
            self._at_turn[prefetch] = None
        if prefetch.done and not prefetch.retried and self._has_lost_pages(prefetch):
            prefetch.done, prefetch.retried, prefetch.turn_s = False, True, now_s
            self._unlock_host(prefetch)
            self._to_look_up[prefetch] = None
        if prefetch in self._to_look_up and self._local_or_skip(prefetch, now_s) is None:
            del self._to_look_up[prefetch]
        return prefetch.done or prefetch.timed_out

    def end(self, prefetch: Prefetch) -> None:
        """The request is admitted or gone. What a read has brought so far stays cached."""
        self.reads.errors += prefetch.timed_out and not prefetch.done
        if isinstance(prefetch.op, Read):
            self._orders.append(Cancel(prefetch.op.id))
        for queue in (self._to_look_up, self._to_read, self._at_turn, self.readers):
            queue.pop(prefetch, None)
        self._unlock_host(prefetch)
        prefetch.done = True

    def expire(self, checked_s: float) -> None:
        for inflight in (self.lookups, self.reads):
            for prefetch in inflight.newly_stalled(checked_s):
                prefetch.done = prefetch.retried = True
        if self._policy == "timeout":
            page_s = self._rates.compute.page_s or _ASSUMED_PAGE_S
            for prefetch in self._at_turn:
                assert prefetch.turn_s is not None
                pages = max(0, prefetch.expected_pages - prefetch.local_pages)
                if checked_s - prefetch.turn_s > TIMEOUT_BASE_S + pages * page_s:
                    prefetch.timed_out = not prefetch.done

    def take(self, now_s: float, *, stalled_writes: bool) -> list[Order]:
        self.starved = False
        while self._to_look_up and (self.lookups.has_capacity or self.lookups.blocked):
            self._look_up(self._next(self._to_look_up), now_s)
        # A stalled op may never return its pages, so nobody waits for room behind one.
        may_wait = not (stalled_writes or self.reads.stalled_ops)
        while self._to_read and (self.reads.has_capacity or self.reads.blocked):
            if not self._read(self._next(self._to_read), now_s, may_wait=may_wait):
                break
        orders, self._orders = self._orders, []
        return orders

    def looked_up(self, op: Lookup | FindCheckpoint, status: OpStatus, now_s: float) -> None:
        prefetch = self.lookups.report(op, status, now_s)
        if not status.ended:
            return
        prefetch.op = None
        found_pages = status.pages + (prefetch.full_attn_pages if isinstance(op, Lookup) else 0)
        is_deeper = found_pages > prefetch.local_pages
        if isinstance(op, Lookup) and self._tree.hybrid and is_deeper:
            prefetch.unresumable_pages = found_pages
            if not prefetch.done:
                reach_pages = {name: c.sizes.reach_pages for name, c in self._tree.hybrid.items()}
                pages = _stored(prefetch.keys, 0, found_pages)
                find = FindCheckpoint(pages, reach_pages, prefetch.local_pages)
                self._start(prefetch, find, self.lookups, now_s)
            return
        if not status.error:
            prefetch.found_pages = max(prefetch.found_pages or 0, found_pages)
        if is_deeper and not prefetch.done:
            prefetch.expected_pages = found_pages
            self._to_read[prefetch] = None
        else:
            prefetch.done = True

    def read(self, read: Read, status: OpStatus, now_s: float) -> None:
        tree, full_attn_host_pages = self._tree, self._full_attn_host_pages(read)
        had_pages = self.reads.ops[read].pages
        prefetch = self.reads.report(read, status, now_s)
        full_attn_pages = min(status.pages, len(full_attn_host_pages))
        end_page = prefetch.full_attn_pages + full_attn_pages
        if pages := full_attn_host_pages[had_pages : status.pages]:
            tree.insert_host(prefetch.keys[:end_page], pages, prefetch.tenant)
        if status.ended:
            tree.host.free(prefetch.tenant, full_attn_host_pages[status.pages :])
        if status.ended and status.pages == len(read.pages):  # part of a window is of no use
            for name, slots in prefetch.slots.items():
                tree.insert_hybrid(name, prefetch.keys[: prefetch.expected_pages], slots)
        if pages or status.ended:
            keys = prefetch.keys[: min(end_page, prefetch.expected_pages)]
            resumable_pages = tree.resumable_pages(keys, len(keys), on_device=False)
            prefetch.read_pages = range(prefetch.read_pages.start, resumable_pages)
            if prefetch in self._at_turn:
                self._lock_host(prefetch, len(keys))
        if status.ended:
            for slot in _slots(prefetch):
                slot.pool.unlock(slot)
            self._rates.note_read(full_attn_pages, status.elapsed_s, now_s)
            prefetch.op, prefetch.done, prefetch.slots = None, True, {}
            prefetch.expected_pages = prefetch.read_pages.stop

    def filling_pages(self) -> tuple[dict[int, CacheTenant], list[HybridSlot]]:
        """What reads are still filling in host memory: full-attention pages, and hybrid slots."""
        ops = self.reads.ops.items()
        reads = [(op, entry) for op, entry in ops if isinstance(op, Read)]
        return (
            {
                page: entry.task.tenant
                for read, entry in reads
                for page in self._full_attn_host_pages(read)[entry.pages :]
            },
            [slot for _, entry in ops for slot in _slots(entry.task)],
        )

    def _full_attn_host_pages(self, read: Read) -> list[int]:
        hybrid_pages = len(_slots(self.reads.ops[read].task))
        return read.host_pages[: len(read.pages) - hybrid_pages]

    def _next(self, queue: dict[Prefetch, None]) -> Prefetch:
        return next((each for each in self._at_turn if each in queue), None) or next(iter(queue))

    def _has_lost_pages(self, prefetch: Prefetch) -> bool:
        return self._tree.match_pages(prefetch.keys) < prefetch.expected_pages

    def _local_or_skip(self, prefetch: Prefetch, now_s: float) -> int | None:
        """The pages that need no store. None, with the prefetch done, if it is not worth asking."""
        local_pages = prefetch.expected_pages = self._tree.match_pages(prefetch.keys)
        if local_pages < len(prefetch.keys) and not self._skips(now_s):
            return local_pages
        prefetch.done = True
        return None

    def _skips(self, now_s: float) -> bool:
        return self._policy != "wait-complete" and self._rates.computing_is_faster(now_s)

    def _look_up(self, prefetch: Prefetch, now_s: float) -> None:
        del self._to_look_up[prefetch]
        local_pages = self._local_or_skip(prefetch, now_s)
        if local_pages is not None and not self._gives_up(prefetch, self.lookups):
            prefetch.local_pages = local_pages
            prefetch.full_attn_pages = self._tree.structure.full_attn_pages(prefetch.keys)
            lookup = Lookup(_stored(prefetch.keys, prefetch.full_attn_pages, len(prefetch.keys)))
            self._start(prefetch, lookup, self.lookups, now_s)

    def _read(self, prefetch: Prefetch, now_s: float, *, may_wait: bool) -> bool:
        """Returns False if it must wait for room."""
        local_pages = self._tree.match_pages(prefetch.keys)
        lacks = local_pages < prefetch.expected_pages and not self._skips(now_s)
        if lacks and not self._gives_up(prefetch, self.reads):
            had_room = self._start_read(prefetch, local_pages, now_s, may_wait=may_wait)
            if not (had_room and prefetch in self._at_turn):
                self._unlock_host(prefetch)
            if not had_room:
                return False
        del self._to_read[prefetch]
        if prefetch.op is None:
            prefetch.done, prefetch.expected_pages = True, local_pages
        return True

    def _start_read(
        self, prefetch: Prefetch, local_pages: int, now_s: float, *, may_wait: bool
    ) -> bool:
        """Returns False if it must wait for room. One that cannot wait reads what fits."""
        tree, keys = self._tree, prefetch.keys[: prefetch.expected_pages]
        start_page = tree.structure.full_attn_pages(keys)
        pages, at_turn = len(keys) - start_page, prefetch in self._at_turn
        lacking = {
            each: [at for at in each.resume_positions(len(keys)) if keys[at] not in each.pages]
            for each in tree.hybrid.values()
        }
        if not at_turn and self.readers and self._is_too_far_ahead(pages):
            return False
        self._lock_host(prefetch, start_page)
        if pages > tree.host.obtainable_pages or any(
            len(positions) > component.host.obtainable_pages
            for component, positions in lacking.items()
        ):
            if may_wait:
                self.starved = at_turn
                return False
            if lacking or not (pages := tree.host.obtainable_pages):
                return True
        # Or a prompt that is longer than its tenant's share could never be read.
        claim = HostClaim(prefetch.tenant, takes_shares=True)
        read = Read(_stored(keys, start_page, start_page + pages), tree.allocate_host(pages, claim))
        for component, positions in lacking.items():
            for position in positions:
                slot = component.allocate_host(claim)
                assert slot is not None
                prefetch.slots.setdefault(component.name, {})[position] = slot
                read.pages.append(component.stored_page(keys, position))
                read.host_pages.append(slot.id)
        self._start(prefetch, read, self.reads, now_s)
        self.readers[prefetch] = pages
        prefetch.local_pages, prefetch.full_attn_pages = local_pages, start_page
        prefetch.read_pages = range(min([local_pages, *prefetch.read_pages[:1]]), local_pages)
        return True

    def _is_too_far_ahead(self, pages: int) -> bool:
        """Whether it would evict what was read for those in front."""
        tree, readers = self._tree, len(self.readers) + 1
        return sum(self.readers.values()) + pages > tree.host.allocator.total_pages // 2 or any(
            readers * component.sizes.reach_pages > component.sizes.host_pages // 2
            for component in tree.hybrid.values()
        )

    def _gives_up(self, prefetch: Prefetch, inflight: InflightOps[Prefetch]) -> bool:
        if inflight.blocked:
            inflight.errors += 1
            prefetch.done = True
        return inflight.blocked

    def _start(
        self, prefetch: Prefetch, op: Op, inflight: InflightOps[Prefetch], now_s: float
    ) -> None:
        prefetch.op = op
        inflight.start(op, prefetch, now_s)
        self._orders.append(op)

    def _lock_host(self, prefetch: Prefetch, full_attn_pages: int) -> None:
        host_lock = self._tree.lock_host_prefix(prefetch.keys[:full_attn_pages])
        self._tree.lock_host_hybrid(host_lock, prefetch.keys[: prefetch.expected_pages])
        self._unlock_host(prefetch)
        prefetch.host_lock = host_lock

    def _unlock_host(self, prefetch: Prefetch) -> None:
        if prefetch.host_lock is not None:
            self._tree.unlock_host(prefetch.host_lock)
            prefetch.host_lock = None


def _slots(prefetch: Prefetch) -> list[HybridSlot]:
    return [slot for slots in prefetch.slots.values() for slot in slots.values()]


def _stored(keys: Sequence[PageKey], start_page: int, end_page: int) -> list[StoredPage]:
    return stored_pages(keys[start_page:end_page], keys[start_page - 1] if start_page else b"")
