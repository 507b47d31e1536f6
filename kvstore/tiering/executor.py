"""Carries out ops for one rank, on threads of its own."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from kvstore.memory.host_pool import HostPool
from kvstore.storage.base import StoreError
from kvstore.storage.records import PageStorage
from kvstore.tiering.inflight import MOST_INFLIGHT_OPS
from kvstore.tiering.ops import (
    Backup,
    Clear,
    FanOut,
    Fetch,
    FindCheckpoint,
    LoadBack,
    Lookup,
    Op,
    OpStatus,
    Read,
    Stage,
    Trial,
    Unpair,
    Write,
)
from kvstore.transfer.agent import TransferAgent
from kvstore.transfer.base import TransferError
from kvstore.transfer.trial import TRIAL_SLOTS

# Threads by kind, so that a frozen store or peer holds up no other kind. One keeps ops in order.
_THREADS: dict[type[Op], int] = {
    Backup: 1,
    LoadBack: 1,
    Stage: 1,
    Fetch: 16,
    FanOut: 2,
    Unpair: 1,
    Lookup: 2 * MOST_INFLIGHT_OPS,  # the prefetcher's, with FindCheckpoint, and the verifier's
    Read: MOST_INFLIGHT_OPS,
    Write: MOST_INFLIGHT_OPS,
    Clear: 1,
}
_WARNING_INTERVAL_S = 10

_log = logging.getLogger(__name__)


class OpExecutor:
    def __init__(
        self, agent: TransferAgent | None, host: HostPool, storage: PageStorage | None
    ) -> None:
        """A rank that only loads from a shared host pool has no agent."""
        self.agent = agent
        self._agents = agent.with_fallbacks() if agent else {}
        self._host = host
        self._storage = storage
        self._executors = {
            kind: ThreadPoolExecutor(threads, kind.__name__.lower())
            for kind, threads in _THREADS.items()
        }
        # By transport, so that one that stalls leaves threads for the trials of the next.
        self._trials = {name: ThreadPoolExecutor(TRIAL_SLOTS, "trial") for name in self._agents}
        self._last_backup: Future[OpStatus] = Future()
        self._last_backup.set_result(OpStatus())
        self._active: set[int] = set()  # started, and neither ended nor cancelled
        self._warned_s = -float("inf")

    def start(
        self, op: Op, report: Callable[[OpStatus], None], pass_on: Callable[[], None] | None = None
    ) -> None:
        """Returns at once. `report` is called from another thread, last with `ended`.

        Rank 0 of a shared host pool gives `pass_on`. If the other ranks have a part in the op,
        that thread calls it before any report, once the pool holds what they are to load.
        """
        self._active.add(op.id)
        if isinstance(op, Trial):
            executor = self._trials[op.transport]
        else:
            executor = self._executors[Lookup if isinstance(op, FindCheckpoint) else type(op)]
        future = executor.submit(self._run, op, self._last_backup, report, pass_on)
        if isinstance(op, Backup):
            self._last_backup = future

    def cancel(self, op_id: int) -> None:
        self._active.discard(op_id)

    def await_backups(self) -> None:
        _check_backup(self._last_backup)

    def close(self) -> None:
        for executor in [*self._executors.values(), *self._trials.values()]:
            executor.shutdown(wait=False, cancel_futures=True)

    def _run(
        self,
        op: Op,
        backup: Future[OpStatus],
        report: Callable[[OpStatus], None],
        pass_on: Callable[[], None] | None,
    ) -> OpStatus:
        pages, error = 0, ""
        started_s = time.monotonic()
        try:
            if not isinstance(op, Lookup | FindCheckpoint | Trial | Unpair):
                _check_backup(backup)
            started_s = time.monotonic()
            for pages in self._work(op, pass_on):
                if op.id not in self._active:
                    break
                report(OpStatus(pages=pages))
        except TransferError as failure:
            error = str(failure)
        except StoreError as failure:
            error = str(failure)
            self._warn(f"the store failed a {type(op).__name__}: {error}")
        except Exception as failure:  # an op that never ended would hold its pages for ever
            error = repr(failure)
            _log.exception("a %s raised", type(op).__name__)
        self._active.discard(op.id)
        report(status := OpStatus(True, pages, error, time.monotonic() - started_s))
        return status

    def _work(self, op: Op, pass_on: Callable[[], None] | None) -> Iterable[int]:
        storage = self._storage
        match op:
            case Backup():
                self._host.back_up(op.device_pages, op.host_pages)
            case FanOut() if pass_on:
                self._host.back_up(op.device_pages, op.host_pages)
                pass_on()
            case LoadBack() | FanOut():
                if pass_on:
                    pass_on()
                self._host.load(op.host_pages, op.device_pages)
            case Stage():
                next(agent for agent in self._agents.values() if agent.staging_pages).stage(op)
            case Fetch():
                self._agents[op.transport].fetch(op)
            case Trial():
                self._agents[op.transport].try_reading(op.endpoints)
            case Unpair():
                self._agents[op.transport].unpair(op.endpoints)
            case Lookup() if storage:
                return storage.renew(op.pages) if op.renews else storage.look_up(op.pages)
            case FindCheckpoint() if storage:
                return storage.find_checkpoint(op)
            case Read() if storage:
                return storage.read(op.pages, op.host_pages)
            case Write() if storage:
                return storage.write(op.pages, op.host_pages)
            case Clear() if storage:
                storage.clear()
        return ()

    def _warn(self, text: str) -> None:
        if time.monotonic() - self._warned_s > _WARNING_INTERVAL_S:
            self._warned_s = time.monotonic()
            _log.warning("%s", text)


def _check_backup(backup: Future[OpStatus]) -> None:
    # The tree already counts on its pages, so nothing after a failed one may succeed.
    if error := backup.result().error:
        raise RuntimeError(f"an earlier copy to host memory failed: {error}")
