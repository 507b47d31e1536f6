"""Assembles a worker from its parts. Ray is not needed for this.

It takes two stages, because a GPU's pools can be sized only once every model on it is loaded.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from decode.scheduler import DecodeScheduler
from decode.worker import DecodeWorker
from deploy.pools import open_port
from deploy.sizing import check_weights_fit, gib
from engine.cuda.gpu import Gpu
from engine.kernels import best_kernels
from engine.model import Model
from engine.models.config import read_config
from engine.runner import CpuRunner, Runner
from kvstore.full_attention import FullAttention
from kvstore.tree import RadixTree
from prefill.scheduler import PrefillScheduler
from prefill.worker import PrefillWorker
from wire.errors import StartupError
from wire.settings import Role, Settings

# Each takes a fraction of a second on its device.
_CPU_CHUNK_TOKENS = 512
_GPU_CHUNK_TOKENS = 4096


@dataclass(frozen=True)
class WorkerSpec:
    role: Role
    folder: Path  # the model's
    host: str  # where its peers reach it
    settings: Settings
    gpu_sharers: int = 0  # the workers on its GPU, itself included; 0 on a CPU


class LoadedWorker:
    def __init__(self, spec: WorkerSpec, gpu: Gpu | None) -> None:
        settings = spec.settings
        self.gpu = gpu
        self._spec = spec
        if gpu is None:
            self._chunk_tokens = settings.chunk_tokens or _CPU_CHUNK_TOKENS
            kernels = best_kernels(settings.threads or len(os.sched_getaffinity(0)))
            self._model = Model(spec.folder, settings, kernels)
        else:
            self._chunk_tokens = settings.chunk_tokens or _GPU_CHUNK_TOKENS
            self._model = self._load_onto(gpu)

    def build(self, pool_pages: int) -> PrefillWorker | DecodeWorker:
        role, settings = self._spec.role, self._spec.settings
        try:
            port = open_port(self._model, pool_pages, role, self._spec.host, settings, self.gpu)
            runner = self._runner(port.pool)
        except (OSError, torch.OutOfMemoryError) as error:
            raise StartupError(
                f"no memory for a KV pool of {gib(pool_pages * self._model.layout.page_bytes)}; "
                f"lower --{role}-cache-tokens{' or --gpu-memory-utilization' if self.gpu else ''}"
            ) from error
        tree = RadixTree([FullAttention(pool_pages)])
        limits = (settings.page_size, self._chunk_tokens, settings.max_running_requests)
        if role == "prefill":
            return PrefillWorker(PrefillScheduler(tree, *limits), runner, port)
        return DecodeWorker(DecodeScheduler(tree, *limits), runner, port)

    def _load_onto(self, gpu: Gpu) -> Model:
        # Triton comes only with torch's CUDA builds.
        from engine.cuda.runner import rehearse
        from engine.kernels.triton_ops import TritonKernels

        settings = self._spec.settings
        config = read_config(self._spec.folder)
        dtype = config.page_layout(settings.page_size, settings.dtype).dtype
        weight_bytes, memory = config.weight_bytes(dtype), gpu.memory()
        check_weights_fit(settings, weight_bytes, self._spec.gpu_sharers, memory)
        try:
            kernels = TritonKernels(getattr(torch, dtype))
            model = Model(self._spec.folder, settings, kernels, gpu.device)
            rehearse(model, gpu, self._chunk_tokens, settings.max_running_requests)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"a GPU with {gib(memory.free_bytes)} free of {gib(memory.total_bytes)} ran out "
                f"for {self._spec.gpu_sharers} workers' weights of {gib(weight_bytes)} and their "
                "steps; stop its other users, or lower --chunk-tokens or --max-running-requests"
            ) from error
        return model

    def _runner(self, pool: torch.Tensor) -> Runner:
        if self.gpu is None:
            return CpuRunner(self._model, pool)
        from engine.cuda.runner import CudaRunner

        decodes = self._spec.role == "decode"
        graph_rows = self._spec.settings.max_running_requests if decodes else 0
        return CudaRunner(self._model, pool, self.gpu, graph_rows)
