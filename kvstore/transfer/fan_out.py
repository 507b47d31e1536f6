"""Passes the latent pages that rank 0 has fetched on to its worker's other ranks."""

import asyncio

from kvstore.memory.layout import Layout
from kvstore.tiering.ops import FanOut, Fetch, Op, OpStatus
from kvstore.transfer.connector import Run

# Ranks agree once a step that a slot is free again, so together they bound what a step takes in.
SLOTS = 8
SLOT_BYTES = 32 << 20


def fan_out_pages(layout: Layout) -> int:
    """How many pages the slots add to a decode worker's host pool."""
    return SLOTS * max(1, SLOT_BYTES // layout.page_bytes)


class PageFanOut:
    """A `Run` whose Fetch ends with its pages on every rank. It belongs to the event loop.

    A slot is taken only once the pages are here, so a frozen prefill worker holds none.
    """

    def __init__(self, run: Run, host_pages: range) -> None:
        self._run = run
        self._slot_pages = size = len(host_pages) // SLOTS
        self._free_slots = [host_pages[slot * size : (slot + 1) * size] for slot in range(SLOTS)]
        self._vacancies = asyncio.Semaphore(SLOTS)

    async def __call__(self, op: Op) -> OpStatus:
        status = await self._run(op)
        if status.error or not isinstance(op, Fetch):
            return status
        pages, size = list(op.device_pages), self._slot_pages
        parts = [pages[start : start + size] for start in range(0, len(pages), size)]
        # Every part ends before a failure is known, so that nothing is written afterwards.
        ends = await asyncio.gather(*map(self._pass_on, parts))
        return next((end for end in ends if end.error), status)

    async def _pass_on(self, pages: list[int]) -> OpStatus:
        async with self._vacancies:
            slot = self._free_slots.pop()
            try:
                return await self._run(FanOut(pages, slot[: len(pages)]))
            finally:
                self._free_slots.append(slot)
