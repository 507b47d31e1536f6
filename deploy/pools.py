"""Allocates a worker's pool, and chooses its way to the transport."""

import logging

import torch

from engine.cuda.gpu import Gpu
from engine.model import Model
from kvstore import mooncake_transport
from kvstore.memory import private_memory
from kvstore.mooncake_transport import MooncakeTransport
from kvstore.ports import DirectPort, Port, StagedPort
from kvstore.shm_transport import ShmTransport
from wire.errors import StartupError
from wire.settings import Role, Settings

STAGING_SLOT_BYTES = 32 << 20

_log = logging.getLogger(__name__)


def uses_mooncake(settings: Settings) -> bool:
    # Mooncake listens on every interface, so it is not started where nothing is handed off.
    return settings.transport == "mooncake" and settings.prefill > 0


def open_port(
    model: Model, pool_pages: int, role: Role, host: str, settings: Settings, gpu: Gpu | None
) -> Port:
    def in_host_memory(pages: int) -> DirectPort:
        size_bytes = pages * model.layout.page_bytes
        if uses_mooncake(settings):
            return _through_mooncake(model.view_pages(private_memory(size_bytes)), host)
        shm = ShmTransport(size_bytes, lends=role == "prefill")
        return DirectPort(model.view_pages(shm.memory), shm)

    if gpu is None:
        return in_host_memory(pool_pages)
    pool = torch.empty(pool_pages, *model.layout.page_shape, dtype=model.dtype, device=gpu.device)
    if uses_mooncake(settings) and mooncake_transport.has_rdma():
        try:
            return _through_mooncake(pool, host)
        except StartupError as error:
            _log.warning("%s; without GPUDirect RDMA, pages pass through host memory", error)
    slot_pages = max(1, STAGING_SLOT_BYTES // model.layout.page_bytes)
    staging = in_host_memory(StagedPort.SLOTS * slot_pages)
    gpu.pin(staging.pool)
    return StagedPort(pool, staging, gpu.copy)


def _through_mooncake(pool: torch.Tensor, host: str) -> DirectPort:
    return DirectPort(pool, MooncakeTransport(host, pool.data_ptr(), pool.nbytes))
