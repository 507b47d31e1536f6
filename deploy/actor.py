"""The Ray actor that hosts a worker. Ray starts and stops it; requests come over gRPC."""

import asyncio
import logging
import os

from deploy.workers import WorkerSpec, build_worker


class WorkerActor:
    async def start(self, worker_id: str, spec: WorkerSpec) -> str:
        """Loads the model, starts stepping, and returns the worker's gRPC address."""
        logging.basicConfig(format=f"{worker_id}: %(message)s")
        worker = build_worker(spec)
        address = await worker.listen(spec.host)
        self._stepping = asyncio.create_task(worker.run())
        self._stepping.add_done_callback(_exit_on_failure)
        return address


def _exit_on_failure(stepping: asyncio.Task[None]) -> None:
    # After a failed step the pool's books cannot be trusted, so the worker must not look alive.
    if not stepping.cancelled():
        logging.critical("the step loop failed", exc_info=stepping.exception())
        os._exit(1)
