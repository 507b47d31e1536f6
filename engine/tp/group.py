"""Rank 0's side of tensor parallelism: it runs each step and op on every rank, its own too."""

import asyncio
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from engine.batch import BatchRow
from engine.fallbacks import Fallbacks
from engine.runner import Runner, Wait
from engine.tp.messages import Check, Forward, Hello, agreed_statuses, event_vector
from engine.tp.rendezvous import RankLost, Rendezvous
from kvstore.memory.host_pool import HostPool
from kvstore.tiering.executor import OpExecutor
from kvstore.tiering.ops import Cancel, Op, OpStatus
from kvstore.transfer.agent import AgentInfo
from kvstore.transfer.fan_out import PageFanOut
from kvstore.transfer.multi_connector import MultiConnector
from wire.errors import StartupError


def hello_of(runner: Runner, executor: OpExecutor, fallbacks: Fallbacks) -> Hello:
    agents = executor.agent.with_fallbacks() if executor.agent else {}
    infos = {name: AgentInfo(agent.endpoint, agent.staging_pages) for name, agent in agents.items()}
    return Hello(os.getpid(), infos, runner.model.chain_seed, fallbacks.parts)


@dataclass(slots=True)
class _Open:
    report: Callable[[OpStatus], None]
    own: OpStatus
    agreed: OpStatus

    @property
    def may_have_moved(self) -> bool:
        """No rank's news counts until this one has got as far."""
        return self.own.ended or self.own.pages > self.agreed.pages


class TPGroup:
    def __init__(
        self,
        rendezvous: Rendezvous,
        runner: Runner,
        executor: OpExecutor,
        fallbacks: Fallbacks,
        shared_pool: HostPool | None = None,
    ) -> None:
        """Blocks until the other ranks have their pools.

        If they share a host pool, then to stores and peers this is a worker of one rank.
        """
        self.runner = runner
        self.fallbacks = fallbacks
        self.hellos: list[Hello] = [hello_of(runner, executor, fallbacks)]
        self.hellos += [pipe.recv() for pipe in rendezvous.pipes]
        if len({hello.chain_seed for hello in self.hellos}) > 1:
            raise StartupError("the ranks of a worker loaded different weights")
        for rank, hello in enumerate(self.hellos):
            for part in sorted(hello.fallbacks - fallbacks.parts):
                fallbacks.add(part, f"a slower way stands in for the {part} of rank {rank}")
        run = PageFanOut(self._run, shared_pool.fan_out_pages) if shared_pool else self._run
        self.connector = MultiConnector(run, [each.agents for each in self.hellos if each.agents])
        self.collectives = 0
        # Called, from any thread, when a check has become worth making.
        self.on_news: Callable[[], None] = lambda: None
        self._rendezvous = rendezvous
        self._executor = executor
        self._shares_host_pool = shared_pool is not None
        self._closed = False
        self._open: dict[int, _Open] = {}  # by op id; one rank needs no agreement, and keeps none
        self._lock = threading.RLock()  # so that every rank starts ops in one order

    def launch(self, rows: Sequence[BatchRow], *, fenced: bool) -> Wait:
        if self._rendezvous.pipes:
            unadjusted = partial(replace, adjustment=None, draft_adjustments=())
            self._send(Forward([unadjusted(r) if r.adjustment else r for r in rows], fenced))
        if fenced:
            self._executor.await_backups()
        return self.runner.launch(rows)

    def start(self, op: Op, report: Callable[[OpStatus], None]) -> None:
        """From any thread. `report` is called from any, with what holds for every rank."""
        if self._shares_host_pool:
            self._start_here_first(op, report)
            return
        with self._lock:
            if self._rendezvous.pipes:
                self._open[op.id] = _Open(report, OpStatus(), OpStatus())
                report = partial(self._note_own, self._open[op.id])
            self._send(op)
            self._executor.start(op, report)

    def cancel(self, cancel: Cancel) -> None:
        self._send(cancel)
        self._executor.cancel(cancel.op_id)

    def begin_check(self) -> Callable[[], bool] | None:
        """Starts the one all-reduce for all ops, unless none can have moved.

        Returns the wait for it, which makes the reports and says whether there were any.
        """
        with self._lock:
            ops = {op_id: op for op_id, op in self._open.items() if op.may_have_moved}
        if not ops:
            return None
        own = [op.own for op in ops.values()]
        self._send(Check(list(ops)))
        work = self._rendezvous.reduce_events(vector := event_vector(own))
        self.collectives += 1

        def wait() -> bool:
            work.wait()
            moved = False
            for (op_id, op), status in zip(ops.items(), agreed_statuses(vector, own), strict=True):
                if status.ended:
                    with self._lock:
                        del self._open[op_id]
                if status.ended or status.pages > op.agreed.pages:
                    op.agreed, moved = status, True
                    op.report(status)
            return moved

        return wait

    async def watch(self) -> NoReturn:
        """Raises once another rank is gone, which a step might never notice."""
        loop, lost = asyncio.get_running_loop(), asyncio.Event()
        for pipe in self._rendezvous.pipes:
            loop.add_reader(pipe, lost.set)  # they send nothing more, so it is the pipe's end
        try:
            await lost.wait()
        finally:
            for pipe in self._rendezvous.pipes:
                loop.remove_reader(pipe)
        raise RankLost("another rank of this worker has ended")

    def close(self) -> None:
        self._closed = True
        self._rendezvous.leave()
        self._executor.close()

    async def _run(self, op: Op) -> OpStatus:
        if self._closed:  # a hand-off or a pairing may end while the worker closes its port
            return OpStatus(ended=True, error="the worker is stopping")
        loop = asyncio.get_running_loop()
        ended: asyncio.Queue[OpStatus] = asyncio.Queue()

        def report(status: OpStatus) -> None:
            if status.ended:
                loop.call_soon_threadsafe(ended.put_nowait, status)

        self.start(op, report)
        return await ended.get()

    def _start_here_first(self, op: Op, report: Callable[[OpStatus], None]) -> None:
        """The other ranks never wait for this one: they hear of an op when they can begin it.

        One that they never hear of needs no agreement.
        """

        def pass_on() -> None:
            nonlocal report
            with self._lock:
                self._send(op)
                self._open[op.id] = _Open(report, OpStatus(), OpStatus())
                report = partial(self._note_own, self._open[op.id])

        def report_now(status: OpStatus) -> None:
            report(status)

        with self._lock:
            self._executor.start(op, report_now, pass_on)

    def _note_own(self, op: _Open, status: OpStatus) -> None:
        op.own = status
        self.on_news()

    def _send(self, message: object) -> None:
        if self._rendezvous.pipes:
            pickled = pickle.dumps(message)
            with self._lock:
                for pipe in self._rendezvous.pipes:
                    pipe.send_bytes(pickled)
