"""Decides what is written to the store, in order of arrival."""

import math
from typing import NamedTuple

from kvstore.radix.allocation import HostLock
from kvstore.radix.hybrid_pool import HybridPage
from kvstore.radix.node import TreeNode
from kvstore.radix.tree import RadixTree
from kvstore.tiering.backups import Backups
from kvstore.tiering.inflight import InflightOps
from kvstore.tiering.ops import OpStatus, Write, stored_pages


class _Due(NamedTuple):
    """The node may be split, grow or shrink while it waits, so its extent is noted."""

    ticket: int
    start_page: int = 0
    end_page: int = 0


class _WriteBatch(NamedTuple):
    first_ticket: int
    host_locks: list[HostLock]
    hybrid: list[HybridPage]


class StoreWriter:
    """What waits here locks nothing, so a slow store loses writes and never holds up a request."""

    def __init__(self, tree: RadixTree, backups: Backups) -> None:
        self.last_ticket = 0
        self.inflight: InflightOps[_WriteBatch] = InflightOps()
        self._tree = tree
        self._backups = backups
        self._backlog: dict[TreeNode | HybridPage, _Due] = {}

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def queue(self, node: TreeNode) -> int:
        """Returns a ticket for `has_finished`."""
        self.last_ticket += 1
        due = self._backlog.get(node) or _Due(self.last_ticket, node.start_page, 0)
        end_page = node.start_page + self._tree.structure.cached_pages(node)
        self._backlog[node] = due._replace(end_page=end_page)
        return due.ticket

    def queue_hybrid(self, page: HybridPage) -> int:
        self.last_ticket += 1
        return self._backlog.setdefault(page, _Due(self.last_ticket)).ticket

    def has_finished(self, ticket: int) -> bool:
        """Whether every write up to the ticket's has landed, failed or stalled."""
        open_tickets = [f.task.first_ticket for f in self.inflight.ops.values() if not f.stalled]
        if self._backlog:
            open_tickets.append(next(iter(self._backlog.values())).ticket)
        return all(ticket < open_ticket for open_ticket in open_tickets)

    def take(self, now_s: float) -> list[Write]:
        writes = []
        while self._backlog and self.inflight.has_capacity and (write := self._next_write(now_s)):
            writes.append(write)
        # Stalled writes may hold the very room that the backlog waits for.
        if self._backlog and 0 < self.inflight.stalled_ops == len(self.inflight.ops):
            self._backlog.clear()
            self.inflight.errors += 1
        return writes

    def report(self, write: Write, status: OpStatus, now_s: float) -> None:
        batch = self.inflight.report(write, status, now_s)
        if not status.ended:
            return
        if status.error:  # so that their next use tries again
            for node in (node for host_lock in batch.host_locks for node in host_lock.nodes()):
                node.in_store_pages = 0
            for page in batch.hybrid:
                page.in_store = False
        for host_lock in batch.host_locks:
            self._tree.unlock_host(host_lock)

    def _next_write(self, now_s: float) -> Write | None:
        write, batch = Write([], []), _WriteBatch(next(iter(self._backlog.values())).ticket, [], [])
        # A stalled write keeps its pages, so it must not have the whole pool.
        most_pages = self._tree.host.allocator.total_pages // 4
        while self._backlog and len(write.pages) - len(batch.hybrid) <= most_pages:
            last, due = next(iter(self._backlog.items()))
            if isinstance(last, HybridPage):
                if not self._add_hybrid(last, write, batch):
                    break
                del self._backlog[last]
                continue
            nodes = last.path_from(due.start_page)
            if not all(self._add(node, write, batch) for node in nodes):
                break
            del self._backlog[last]
            if sum(map(self._tree.structure.cached_pages, nodes)) < due.end_page - due.start_page:
                self.inflight.errors += 1  # evicted before its turn came
        if not write.pages:
            return None
        self.inflight.start(write, batch, now_s)
        return write

    def _add(self, node: TreeNode, write: Write, batch: _WriteBatch) -> bool:
        """Returns False if the host pool has no room for the node yet."""
        tree, in_store_pages = self._tree, node.in_store_pages
        if in_store_pages >= tree.structure.cached_pages(node):
            return True
        host_lock = tree.lock_host(node, node.start_page)
        if self._backups.lacking_pages(node) <= tree.host.obtainable_pages:
            self._backups.back_up(node, math.inf, takes_shares=self._is_alone(batch))
        if self._backups.lacking_pages(node):
            tree.unlock_host(host_lock)
            return False
        batch.host_locks.append(host_lock)
        host_pages = tree.host.pages(node)
        keys = node.keys[in_store_pages : len(host_pages)]
        write.pages += stored_pages(keys, node.key_before(in_store_pages))
        write.host_pages += host_pages[in_store_pages:]
        node.in_store_pages = len(host_pages)
        return True

    def _add_hybrid(self, page: HybridPage, write: Write, batch: _WriteBatch) -> bool:
        """Returns False if it must wait for a later write."""
        if page.in_store:
            return True
        if not (page.device or page.host):
            self.inflight.errors += not page.superseded  # evicted before its turn came
            return True
        if len(batch.hybrid) > self._tree.hybrid[page.name.component].sizes.host_pages // 4:
            return False
        self._backups.back_up_hybrid(page, math.inf, takes_shares=self._is_alone(batch))
        if page.host is None:
            return False
        batch.host_locks.append(host_lock := self._tree.lock_host(self._tree.root, 0))
        host_lock.add(page.host)
        batch.hybrid.append(page)
        write.pages.append(page.name)
        write.host_pages.append(page.host.id)
        page.in_store = True
        return True

    def _is_alone(self, batch: _WriteBatch) -> bool:
        """If not, a write will soon give back room, so no tenant's share need make way."""
        return not (self.inflight.ops or batch.host_locks)
