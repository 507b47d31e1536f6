import asyncio
from types import SimpleNamespace

import pytest
import torch

from deploy.resources.pool_sizing import PoolCosts
from deploy.worker import pools
from engine.fallbacks import Fallbacks
from kvstore.memory.layout import PageLayout, Shard, StateLayout
from kvstore.memory.page_ids import FULL, STATE, WINDOW, page_ids
from kvstore.tiering.executor import OpExecutor
from kvstore.tiering.ops import OpStatus
from kvstore.transfer.base import SHM
from kvstore.transfer.connector import StagedConnector
from tests.deploy.configs import config_of
from tests.gpu.emulation.gpu import EmulatedGpu
from wire.settings import Settings

LAYOUTS = {
    FULL: PageLayout(2, 0, 16, 8, "bfloat16"),
    WINDOW: PageLayout(2, 1, 16, 8, "bfloat16"),
    STATE: StateLayout(4, 1, 1000),
}
CONFIG = config_of(LAYOUTS, window=2, state=1)
MODEL = SimpleNamespace(config=CONFIG, layouts=LAYOUTS, shard=Shard())
SETTINGS = Settings("m")
COSTS = PoolCosts(SETTINGS, CONFIG, on_gpus=True)


def open_agent(role, gpu):
    sizes = COSTS.sizes(100, 50)
    return pools.open_agent(MODEL, sizes, 64, role, "127.0.0.1", SETTINGS, Fallbacks(), gpu)


@pytest.mark.parametrize("gpu", [None, EmulatedGpu()], ids=["cpu", "gpu"])
def test_pools_take_the_memory_that_was_counted(gpu):
    agent = open_agent("decode", gpu)
    assert sum(pool.nbytes for pool in agent.pools.values()) == COSTS.device_bytes("decode", 100)
    host = pools.open_host_pool(MODEL, COSTS.sizes(100, 50), agent.pools, None, Fallbacks(), gpu)
    headers_bytes = 64 * (100 * 2 + 32 * 2 + 16 * 4)
    assert len(host.memory) == COSTS.host_bytes("decode", 100, 50) + headers_bytes


def test_a_state_larger_than_a_slot_is_staged_with_its_full_attention_pages_and_window(monkeypatch):
    monkeypatch.setattr(pools, "STAGING_SLOT_BYTES", 4096)
    prefill, decode = (open_agent(role, EmulatedGpu()).fallback for role in ("prefill", "decode"))
    for pool in prefill.pools.values():
        pool.copy_(torch.randn_like(pool))
    pages = [*range(100), *page_ids(WINDOW, range(3)), *page_ids(STATE, [0])]

    def connector_of(agent):
        async def run(op):
            ended = asyncio.Queue[OpStatus]()
            loop = asyncio.get_running_loop()
            executor.start(op, lambda status: loop.call_soon_threadsafe(ended.put_nowait, status))
            return await ended.get()

        executor = OpExecutor(agent, None, None)
        return StagedConnector(run, agent.staging_pages)

    async def hand_off():
        assert connector_of(prefill).parts(pages) == [pages]
        async with connector_of(prefill).expose(pages) as remote:
            await connector_of(decode).fetch([prefill.endpoint], remote, pages, SHM)

    asyncio.run(hand_off())
    assert decode.pools[WINDOW][:3].equal(prefill.pools[WINDOW][:3])
    assert decode.pools[STATE][0].equal(prefill.pools[STATE][0])
