"""The Ray actor that hosts a worker. Ray starts and stops it; requests come over gRPC."""

import asyncio
import logging
import os

from deploy.workers import LoadedWorker, WorkerSpec
from engine.cuda.gpu import Gpu, GpuMemory


class WorkerActor:
    """The controller calls these in order."""

    async def load(self, worker_id: str, spec: WorkerSpec) -> None:
        logging.basicConfig(format=f"{worker_id}: %(message)s")
        self._host = spec.host
        # Ray has hidden every GPU but this worker's.
        self._loaded = LoadedWorker(spec, Gpu() if spec.gpu_sharers else None)

    async def gpu_memory(self) -> GpuMemory:
        assert self._loaded.gpu is not None
        return self._loaded.gpu.memory()

    async def serve(self, pool_pages: int) -> str:
        """Starts stepping, and returns the worker's gRPC address."""
        worker = self._loaded.build(pool_pages)
        address = await worker.listen(self._host)
        self._stepping = asyncio.create_task(worker.run())
        self._stepping.add_done_callback(_exit_on_failure)
        return address


def _exit_on_failure(stepping: asyncio.Task[None]) -> None:
    # After a failed step the pool's books cannot be trusted, so the worker must not look alive.
    if not stepping.cancelled():
        logging.critical("the step loop failed", exc_info=stepping.exception())
        os._exit(1)
