"""Assembles a worker from its parts. Ray is not needed for this."""

import os
from dataclasses import dataclass
from pathlib import Path

from decode.scheduler import DecodeScheduler
from decode.worker import DecodeWorker
from engine.kernels import best_kernels
from engine.runner import Runner
from kvstore.full_attention import FullAttention
from kvstore.mooncake_transport import MooncakeTransport
from kvstore.shm_transport import ShmTransport
from kvstore.transport import Transport
from kvstore.tree import RadixTree
from prefill.scheduler import PrefillScheduler
from prefill.worker import PrefillWorker
from wire.errors import StartupError
from wire.settings import Role, Settings


@dataclass(frozen=True)
class WorkerSpec:
    role: Role
    folder: Path  # the model's
    host: str  # where its peers reach it
    pool_pages: int
    settings: Settings


def uses_mooncake(settings: Settings) -> bool:
    # Mooncake listens on every interface, so it is not started where nothing is handed off.
    return settings.transport == "mooncake" and settings.prefill > 0


def build_worker(spec: WorkerSpec) -> PrefillWorker | DecodeWorker:
    settings = spec.settings
    kernels = best_kernels(settings.threads or len(os.sched_getaffinity(0)))
    runner = Runner(spec.folder, kernels, settings.dtype, settings.page_size)
    transport = _open_transport(spec, spec.pool_pages * runner.layout.page_bytes)
    tree = RadixTree([FullAttention(spec.pool_pages)])
    max_model_len = settings.max_model_len or runner.config.max_positions
    if spec.role == "prefill":
        prefill = PrefillScheduler(tree, settings.page_size, settings.chunk_tokens)
        return PrefillWorker(prefill, runner, transport, max_model_len)
    decode = DecodeScheduler(
        tree, settings.page_size, settings.chunk_tokens, settings.max_running_requests
    )
    return DecodeWorker(decode, runner, transport, max_model_len)


def _open_transport(spec: WorkerSpec, pool_bytes: int) -> Transport:
    try:
        if uses_mooncake(spec.settings):
            return MooncakeTransport(pool_bytes, spec.host)
        return ShmTransport(pool_bytes, lends=spec.role == "prefill")
    except OSError as error:
        raise StartupError(
            f"cannot map a KV pool of {pool_bytes} bytes ({error.strerror}); "
            f"lower --{spec.role}-cache-tokens"
        ) from error
