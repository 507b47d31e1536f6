"""Allocates a rank's pools, and joins them to the transport and the store."""

from collections.abc import Mapping
from functools import partial

import torch

from deploy.store.registry import store_kind_of
from engine.cuda.gpu import Gpu
from engine.fallbacks import Fallbacks
from engine.model_loader.loader import LoadedModel
from kvstore.memory.buffers import PoolBlock, private_memory
from kvstore.memory.host_pool import HostPool, HostSharing
from kvstore.memory.layout import Layout, shares_host_pool
from kvstore.memory.page_ids import FULL
from kvstore.memory.pinning import HostCopier
from kvstore.memory.pool_sizes import device_pages_of, host_pages_of
from kvstore.memory.sizes import TierSizes
from kvstore.rdma_adapters import rdma_adapters
from kvstore.storage.records import PageStorage
from kvstore.transfer.agent import TransferAgent
from kvstore.transfer.builder import MooncakeOptions, TransferAgentBuilder
from kvstore.transfer.connector import StagedConnector
from wire.keys import pages_for
from wire.settings import Role, Settings

STAGING_SLOT_BYTES = StagedConnector.SLOT_BYTES


def uses_mooncake(settings: Settings) -> bool:
    """For the hand-off. Mooncake listens on every interface, so it is not started without one."""
    return settings.transport_kind == "mooncake" and settings.prefill > 0


def open_agent(
    model: LoadedModel,
    sizes: TierSizes,
    chunk_tokens: int,
    role: Role,
    host: str,
    settings: Settings,
    fallbacks: Fallbacks,
    gpu: Gpu | None,
) -> TransferAgent:
    builder = TransferAgentBuilder(
        model.layouts,
        device_pages_of(sizes),
        model.shard,
        _total_heads(model, settings),
        role == "prefill",
        MooncakeOptions(host, rdma_adapters(settings.rdma_devices))
        if uses_mooncake(settings)
        else None,
        partial(fallbacks.add, "transport"),
    )
    if gpu is None:
        return builder.on_cpu()
    slot_pages = _slot_pages(model.layouts, sizes)
    ranks = model.shard.ranks
    if role == "prefill" and ranks > 1 and not shares_host_pool(model.layouts, ranks):
        # Ranks agree once a step that a slot is filled, so it must hold what a step computes.
        slot_pages[FULL] = max(slot_pages[FULL], pages_for(chunk_tokens, settings.page_size))
    return builder.on_gpu(gpu, slot_pages)


def open_unserved_pools(
    model: LoadedModel, sizes: TierSizes, gpu: Gpu | None
) -> Mapping[str, torch.Tensor]:
    """For a rank that no transport reads or fills."""
    block = PoolBlock(model.layouts, device_pages_of(sizes))
    if gpu:
        return block.pools(torch.empty(block.size_bytes, dtype=torch.uint8, device=gpu.device))
    return block.pools(torch.frombuffer(private_memory(block.size_bytes), dtype=torch.uint8))


def open_host_pool(
    model: LoadedModel,
    sizes: TierSizes,
    pools: Mapping[str, torch.Tensor],
    sharing: HostSharing | None,
    fallbacks: Fallbacks,
    gpu: Gpu | None,
) -> HostPool:
    copier = HostCopier(gpu) if gpu else None
    pool = HostPool(model.layouts, host_pages_of(sizes), pools, copier, sharing)
    if copier and (warning := copier.pin_and_check(pool.block, pool.round_trips, "the host tier")):
        fallbacks.add("host_tier", warning)
    return pool


def open_records(
    model: LoadedModel, pool: HostPool, host: str, settings: Settings
) -> PageStorage | None:
    kind = store_kind_of(settings)
    if not kind.stores_pages:
        return None
    store = kind.open(settings, host, pool.memory, pool.record_bytes)
    return PageStorage(store, pool, model.chain_seed, model.shard, _total_heads(model, settings))


def _total_heads(model: LoadedModel, settings: Settings) -> dict[str, int]:
    whole = model.config.layouts(settings)
    return {component: layout.kv_heads for component, layout in whole.items()}


def _slot_pages(layouts: Mapping[str, Layout], sizes: TierSizes) -> dict[str, int]:
    pages = {
        component: max(1, STAGING_SLOT_BYTES // max(1, layout.page_bytes))
        for component, layout in layouts.items()
    }
    for hybrid in sizes.hybrid:
        # A hand-off moves only the window or state, which may end within a page.
        pages[hybrid.name] = min(pages[hybrid.name], hybrid.reach_pages + 1)
    return pages
