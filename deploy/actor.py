"""The Ray actor that hosts one rank. Ray starts and stops it; requests come over gRPC.

torch is imported late: an actor must first be able to choose its GPU, and to report on a node
that has no memory for it.
"""

import asyncio
import importlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ray._private.utils import estimate_available_memory

from wire.settings import Settings

if TYPE_CHECKING:
    from deploy.workers import WorkerSpec
    from engine.cuda.gpu import GpuMemory


class WorkerActor:
    """The controller calls these in order."""

    async def visible_gpu(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]

    async def use_gpu(self, device: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = device

    async def free_bytes(self) -> int:
        """On this node. Ray's figure heeds a container's limit."""
        return int(estimate_available_memory())

    async def prepare(self, name: str, settings: Settings, on_gpu: bool) -> None:
        logging.basicConfig(format=f"{name}: %(message)s")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        importlib.import_module("deploy.workers")  # now, so that all ranks take the seconds at once
        from deploy.prerequisites import check_mooncake

        check_mooncake(settings, on_gpu)

    async def fetch_model(self, settings: Settings) -> Path:
        """One rank of each node is asked."""
        from deploy.prerequisites import fetch_model

        return fetch_model(settings)

    async def load(self, spec: "WorkerSpec") -> None:
        """Returns only once the worker's other ranks have called it too."""
        from deploy.workers import LoadedWorker
        from engine.cuda.gpu import Gpu

        self._spec = spec
        self._loaded = LoadedWorker(spec, Gpu() if spec.gpu_sharers else None)

    async def gpu_memory(self) -> "GpuMemory":
        assert self._loaded.gpu is not None
        return self._loaded.gpu.memory()

    async def serve(self, pool_pages: int, host_pages: int) -> str | None:
        """Starts stepping. Rank 0 returns the worker's gRPC address."""
        from engine.worker import Worker

        rank = self._loaded.build(pool_pages, host_pages)
        address = await rank.listen(self._spec.host) if isinstance(rank, Worker) else None
        self._stepping = asyncio.create_task(rank.run())
        self._stepping.add_done_callback(_exit)
        return address


def _exit(stepping: asyncio.Task[None]) -> None:
    # After a failed step or a lost rank the books cannot be trusted, so no rank may look alive.
    if not stepping.cancelled():
        logging.critical("the step loop ended", exc_info=stepping.exception())
        os._exit(1)
