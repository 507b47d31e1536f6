"""Shares a host's or a GPU's memory among its workers' pools. Sizes are by worker id, in pages."""

from collections.abc import Mapping

from engine.cuda.gpu import GpuMemory
from kvstore.layout import PageLayout
from wire.errors import StartupError
from wire.settings import Role, Settings

# Python, torch and a step's activations, on a CPU.
WORKER_OVERHEAD_BYTES = 512 << 20
# Of the host memory that weights and stated pools leave, default pools take this share.
HOST_POOL_SHARE = 0.5
# For a decode worker's graphs, which are captured after its pool is allocated.
GRAPH_BYTES = 512 << 20


def host_pools(
    settings: Settings,
    layout: PageLayout,
    roles: Mapping[str, Role],
    weight_bytes: int,
    free_bytes: int,
) -> dict[str, int]:
    model_bytes = len(roles) * (weight_bytes + WORKER_OVERHEAD_BYTES)
    situation = (
        f"{gib(free_bytes)} of memory is free, and {len(roles)} workers need {gib(model_bytes)} "
        "for the model"
    )
    return _share(settings, layout, roles, free_bytes - model_bytes, HOST_POOL_SHARE, situation)


def gpu_pools(
    settings: Settings,
    layout: PageLayout,
    roles: Mapping[str, Role],
    measured: Mapping[str, GpuMemory],
) -> dict[str, int]:
    """`measured` is what each worker saw once all had loaded the model and rehearsed a step."""
    pages: dict[str, int] = {}
    for gpu in {memory.uuid: memory for memory in measured.values()}.values():
        sharers = {name: role for name, role in roles.items() if measured[name].uuid == gpu.uuid}
        allowed_bytes = int(settings.gpu_memory_utilization * gpu.total_bytes)
        graph_bytes = GRAPH_BYTES * list(sharers.values()).count("decode")
        used_bytes = gpu.total_bytes - gpu.free_bytes + graph_bytes
        situation = (
            f"--gpu-memory-utilization allows {gib(allowed_bytes)} of a GPU's "
            f"{gib(gpu.total_bytes)}, and {gib(used_bytes)} is in use once {len(sharers)} workers "
            "have the model"
        )
        pages |= _share(settings, layout, sharers, allowed_bytes - used_bytes, 1.0, situation)
    return pages


def check_weights_fit(settings: Settings, weight_bytes: int, sharers: int, gpu: GpuMemory) -> None:
    """Saves loading a model that cannot fit."""
    allowed_bytes = int(settings.gpu_memory_utilization * gpu.total_bytes)
    if sharers * weight_bytes > allowed_bytes:
        remedy = "fewer workers (--prefill 0 needs one)" if sharers > 1 else "a larger GPU"
        raise StartupError(
            f"the weights take {gib(weight_bytes)} for each of {sharers} workers on a GPU, and "
            f"--gpu-memory-utilization allows {gib(allowed_bytes)} of its {gib(gpu.total_bytes)}; "
            f"use {remedy}, a smaller model or a 16-bit --dtype"
        )


def gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"


def _share(
    settings: Settings,
    layout: PageLayout,
    roles: Mapping[str, Role],
    spare_bytes: int,
    default_share: float,
    situation: str,
) -> dict[str, int]:
    stated_tokens = {
        "prefill": settings.prefill_cache_tokens,
        "decode": settings.decode_cache_tokens,
    }
    pages = {}
    for name, role in roles.items():
        if (tokens := stated_tokens[role]) is not None:
            if tokens < layout.page_size:
                raise StartupError(
                    f"--{role}-cache-tokens {tokens} is less than one page of {layout.page_size}"
                )
            pages[name] = tokens // layout.page_size
    stated_bytes = sum(pages.values()) * layout.page_bytes
    spare_pages = (spare_bytes - stated_bytes) // layout.page_bytes
    unsized = [name for name in roles if name not in pages]
    for name in unsized:
        pages[name] = int(spare_pages * default_share / len(unsized))
    if spare_bytes > 0 and spare_pages < 0:
        raise StartupError(
            f"{situation}, which leaves {gib(spare_bytes)} for pools of {gib(stated_bytes)}; "
            "lower --prefill-cache-tokens or --decode-cache-tokens"
        )
    if spare_pages < 0 or min(pages.values()) < 1:
        raise StartupError(
            f"{situation}, which leaves no room for KV; use fewer workers or a smaller model"
        )
    return pages
