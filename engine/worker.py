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
from typing import Any, Generic, NamedTuple, TypeVar

import grpc

from engine.job import Job, token_message
from engine.routers import RouterLink, Routers
from engine.runner import Runner, Wait
from engine.scheduler import Refusal, Scheduler, Span
from kvstore.ports import Port
from wire import relay_pb2 as pb
from wire import rpc

SchedulerT = TypeVar("SchedulerT", bound=Scheduler)


class _Step(NamedTuple):
    work: list[tuple[Job, Span]]
    wait: Wait

    @property
    def drawing(self) -> list[Job]:
        return [job for job, span in self.work if span.samples]


class Worker(ABC, Generic[SchedulerT]):
    """Create it on the event loop, then await `listen` and `run`."""

    def __init__(self, scheduler: SchedulerT, runner: Runner, port: Port) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._port = port
        self._info = pb.WorkerInfo(
            chain_seed=runner.model.chain_seed,
            page_size=scheduler.page_size,
            pool_tokens=scheduler.pool_tokens,
            max_model_len=runner.model.max_model_len,
            vocab_size=runner.model.config.vocab_size,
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
        """On a GPU, each step is planned and queued while the one before it runs."""
        steps = 0
        running: _Step | None = None
        idle = True
        while self._handle_events(wait=idle):
            launched = self._launch(self.scheduler.plan())
            idle = launched is None and running is None
            if running is not None:
                self._finish(running)
            # Only here does the scheduler know of no step but finished ones. So the pages that it
            # offers are written, and no step is still writing those that it gives to a pull.
            self._start_io()
            self._routers.publish(steps)
            running = launched
            if launched is not None:
                steps += 1
                self._record(launched)
                if not self._runner.overlaps:
                    self._finish(launched)
                    running = None

    def _handle_events(self, *, wait: bool) -> bool:
        for _ in range(max(self._inbox.qsize(), wait)):
            event = self._inbox.get()
            if event is None:
                return False
            self.scheduler.now_s = time.monotonic()
            event()
        return True

    def _launch(self, spans: list[Span]) -> _Step | None:
        if not spans:
            return None
        work = [(self._jobs[span.request.id], span) for span in spans]
        return _Step(work, self._runner.launch([job.row(span) for job, span in work]))

    def _record(self, step: _Step) -> None:
        for job, span in step.work:
            if not job.released:  # by a stop token from the step before
                self.scheduler.record(span)
        for draw_index, job in enumerate(step.drawing):
            job.anticipate(draw_index)

    def _finish(self, step: _Step) -> None:
        tokens = step.wait()
        self.scheduler.now_s = time.monotonic()
        for job, token in zip(step.drawing, tokens, strict=True):
            if not job.released:
                self._sampled(job, token_message(token))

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
