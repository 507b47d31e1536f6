import asyncio
import threading

import pytest
import torch

from kvstore.ports import DirectPort, StagedPort
from kvstore.shm_transport import ShmTransport
from kvstore.transport import TransferError
from tests.gpu.emulated import EmulatedGpu

PAGE_BYTES = 8


def staged_port(pool, slot_pages, copy=None):
    shm = ShmTransport(StagedPort.SLOTS * slot_pages * PAGE_BYTES, lends=True)
    staging = torch.frombuffer(shm.memory, dtype=torch.int64)[:, None]
    return StagedPort(pool, DirectPort(staging, shm), copy or EmulatedGpu().copy)


def test_more_transfers_than_slots_all_arrive_whatever_the_slot_sizes():
    lender = staged_port(torch.arange(200)[:, None], slot_pages=5)
    reader = staged_port(torch.zeros(200, 1, dtype=torch.int64), slot_pages=2)
    order = torch.randperm(200, generator=torch.Generator().manual_seed(0)).tolist()

    async def move(start):
        async with lender.lend(order[start : start + 5]) as lent:
            await reader.fetch(lender.endpoint, lent, range(start, start + 5))

    async def move_all():
        await asyncio.gather(*map(move, range(0, 200, 5)))

    asyncio.run(move_all())
    assert reader.pool.flatten().tolist() == order


def test_a_cancelled_loans_copy_cannot_land_in_the_next_loan(monkeypatch):
    monkeypatch.setattr(StagedPort, "SLOTS", 1)
    started, go, landed = threading.Event(), threading.Event(), threading.Event()

    def copy(pairs):
        first = not started.is_set()
        started.set()
        if first:
            go.wait()
        EmulatedGpu().copy(pairs)
        if first:
            landed.set()

    lender = staged_port(torch.arange(4)[:, None], slot_pages=1, copy=copy)
    reader = staged_port(torch.zeros(1, 1, dtype=torch.int64), slot_pages=1)

    async def lend(page):
        async with lender.lend([page]) as lent:
            await asyncio.to_thread(landed.wait)
            await reader.fetch(lender.endpoint, lent, [0])

    async def story():
        cancelled = asyncio.create_task(lend(1))
        await asyncio.to_thread(started.wait)
        cancelled.cancel()
        asyncio.get_running_loop().call_later(0.2, go.set)
        await lend(2)

    asyncio.run(story())
    assert reader.pool.item() == 2


def test_a_failed_fetch_ends_only_when_all_its_strands_have():
    lender = staged_port(torch.arange(1, 5)[:, None], slot_pages=4)
    reader = staged_port(torch.zeros(4, 1, dtype=torch.int64), slot_pages=4)

    async def story():
        async with lender.lend(range(4)) as lent:
            with pytest.raises(TransferError):
                await reader.fetch(lender.endpoint, [10**6, *lent[1:]], range(4))
            return reader.pool.flatten().tolist()

    assert asyncio.run(story()) == [0, 2, 3, 4]
