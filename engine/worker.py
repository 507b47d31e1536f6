"""The shell around a scheduler: the step loop, and the routers' way into it.

Two threads share a worker. The step thread owns the scheduler, the jobs and the model. The event
loop owns every socket, and reaches the step thread only through `post`.
"""

import asyncio
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import grpc

from engine.job import Job, token_message
from engine.routers import RouterLink, Routers
from engine.runner import Runner
from engine.scheduler import Refusal, Scheduler, Span
from kvstore.transport import Transport
from wire import relay_pb2 as pb
from wire import rpc

SchedulerT = TypeVar("SchedulerT", bound=Scheduler)


class Worker(ABC, Generic[SchedulerT]):
    """Create it on the event loop, then await `listen` and `run`."""

    def __init__(
        self, scheduler: SchedulerT, runner: Runner, transport: Transport, max_model_len: int
    ) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._transport = transport
        self._pool = runner.view_pool(transport.memory)
        self._info = pb.WorkerInfo(
            chain_seed=runner.chain_seed,
            page_size=scheduler.page_size,
            pool_tokens=scheduler.pool_tokens,
            max_model_len=max_model_len,
            vocab_size=runner.config.vocab_size,
            node=socket.gethostname(),
            pids=[os.getpid()],
        )
        self._routers = Routers(scheduler, self._info)
        self._jobs: dict[str, Job] = {}
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None stops the thread
        self._loop = asyncio.get_running_loop()
        self._server = rpc.new_server()

    async def listen(self, host: str) -> str:
        """Opens a free port, and returns its address."""
        self._add_services(self._server)
        port = self._server.add_insecure_port(f"{host}:0")
        await self._server.start()
        return f"{host}:{port}"

    async def run(self) -> None:
        """Steps until cancelled. If a step raises, every call ends, so that no peer waits on."""
        # Not the loop's own executor, whose few threads are for transfers.
        thread = ThreadPoolExecutor(1, thread_name_prefix="step")
        try:
            await self._loop.run_in_executor(thread, self._step_loop)
        finally:
            self._inbox.put(None)
            thread.shutdown(wait=False)
            await self._server.stop(grace=None)

    def post(self, event: Callable[..., None], *args: object) -> None:
        """Has the step thread call `event` between two steps."""
        self._inbox.put(partial(event, *args))

    # ---- On the event loop

    def _add_services(self, server: grpc.aio.Server) -> None:
        rpc.ATTACH.serve(server, self._attach)

    async def _attach(self, commands: AsyncIterator[pb.Command], context: Any) -> None:
        updates: asyncio.Queue[pb.Update] = asyncio.Queue()
        link = RouterLink(partial(self._send, updates))

        async def write_updates() -> None:
            while True:
                await context.write(await updates.get())

        self.post(self._routers.attach, link)
        writer = asyncio.create_task(write_updates())
        try:
            async for command in commands:
                self.post(self._obey, link, command)
        finally:
            self.post(self._detach, link)
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    # ---- On the step thread

    def _send(self, queue: asyncio.Queue[Any], message: object) -> None:
        self._loop.call_soon_threadsafe(queue.put_nowait, message)

    def _step_loop(self) -> None:
        steps = 0
        spans: list[Span] = []
        while self._handle_events(wait=not spans):
            spans = self.scheduler.plan()
            # Peers hear before the step, so that transfers and streaming overlap it.
            self._start_io()
            self._routers.publish(steps)
            if spans:
                self._step(spans)
                steps += 1

    def _handle_events(self, *, wait: bool) -> bool:
        for _ in range(max(self._inbox.qsize(), wait)):
            event = self._inbox.get()
            if event is None:
                return False
            self.scheduler.now_s = time.monotonic()
            event()
        return True

    def _step(self, spans: list[Span]) -> None:
        jobs = [self._jobs[span.request.id] for span in spans]
        rows = [job.row(span) for job, span in zip(jobs, spans, strict=True)]
        tokens = iter(self._runner.run(rows, self._pool))
        self.scheduler.now_s = time.monotonic()
        for job, span in zip(jobs, spans, strict=True):
            self.scheduler.record(span)
            if span.samples:
                self._sampled(job, token_message(next(tokens)))

    def _obey(self, link: RouterLink, command: pb.Command) -> None:
        for submit in command.submit:
            try:
                self._check(submit)
                job = Job(submit, link, self._info)
                self.scheduler.add(job.request)
            except Refusal as refusal:
                link.outputs.append(
                    pb.Output(request_id=submit.request_id, finish=pb.REFUSED, error=str(refusal))
                )
            else:
                self._jobs[submit.request_id] = job
                self._added(job)
        for request_id in command.abort:
            if request_id in self._jobs:
                self._release(self._jobs[request_id])

    def _check(self, submit: pb.Submit) -> None:
        """The router checks all this for its clients. Kernels rely on it, so it is not assumed."""
        if submit.request_id in self._jobs:
            raise Refusal("The request's id is in use.")
        if not submit.prompt or max(submit.prompt) >= self._info.vocab_size:
            raise Refusal(f"The prompt must be token ids below {self._info.vocab_size}.")
        if len(submit.prompt) + submit.max_tokens > self._info.max_model_len:
            raise Refusal(f"The prompt and max_tokens exceed {self._info.max_model_len} tokens.")

    def _detach(self, link: RouterLink) -> None:
        self._routers.detach(link)
        for job in [job for job in self._jobs.values() if job.link is link]:
            self._release(job)

    def _release(self, job: Job) -> None:
        del self._jobs[job.request.id]
        self.scheduler.release(job.request)

    @abstractmethod
    def _added(self, job: Job) -> None:
        """The scheduler has just queued the job."""

    @abstractmethod
    def _start_io(self) -> None:
        """Starts the transfers that the scheduler has decided on."""

    @abstractmethod
    def _sampled(self, job: Job, token: pb.Token) -> None: ...
