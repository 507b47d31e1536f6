"""The real router and workers on threads of this process, which start in a blink without Ray."""

import asyncio
import contextlib
import functools
import socket
import threading

from deploy.router_thread import running_router
from deploy.workers import LoadedWorker, WorkerSpec
from router.tokenizer import Tokenizer
from tests.cluster.api import Api
from tests.observing import wait_until
from wire.settings import Settings

POOL_TOKENS = 2048


@functools.cache
def _worker_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def on_worker_loop(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _worker_loop()).result()


class Rig(Api):
    def __init__(self, stack, folder, **options):
        settings = Settings("tiny", **{"dtype": "float32", "threads": 1} | options)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.workers, self.addresses, self._tasks = {}, {}, {}
        stack.callback(self._stop_all)
        add_worker = stack.enter_context(running_router(settings, Tokenizer(folder), listener))
        for role in ("prefill", "decode"):
            pages = (getattr(settings, f"{role}_cache_tokens") or POOL_TOKENS) // settings.page_size
            for index in range(getattr(settings, role)):
                name = f"{role}-{index}"
                on_worker_loop(
                    self._start(name, WorkerSpec(role, folder, "127.0.0.1", settings), pages)
                )
                add_worker(name, role, self.addresses[name])
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}", folder)

    async def _start(self, name, spec, pages):
        worker = self.workers[name] = LoadedWorker(spec, None).build(pages)
        self.addresses[name] = await worker.listen(spec.host)
        self._tasks[name] = asyncio.create_task(worker.run())

    def stop_worker(self, name):
        """Raises whatever ended the worker's step loop, if anything did."""

        async def stop(task):
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        on_worker_loop(stop(self._tasks.pop(name)))

    @contextlib.contextmanager
    def paused(self, name):
        """Holds a worker between two steps, as a long step would."""
        stopped, resume = threading.Event(), threading.Event()
        self.workers[name].post(lambda: (stopped.set(), resume.wait()))
        assert stopped.wait(60)
        try:
            yield
        finally:
            resume.set()

    def together(self, threads, prompts, max_tokens, **options):
        """A tiny model could finish one request before the next one's thread has sent it."""
        with self.paused("decode-0"):
            futures = [threads.submit(self.complete, p, max_tokens, **options) for p in prompts]
            wait_until(lambda: self.metric("open_requests", worker="decode-0") == len(prompts))
        return [future.result() for future in futures]

    def _stop_all(self):
        for name in list(self._tasks):
            with self.paused(name):
                self.workers[name].scheduler.tree.check()
            self.stop_worker(name)
