"""How a pool's pages get to and from a transport: directly, or staged through host memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Protocol

from torch import Tensor

from kvstore.transport import Transport, pieces_of


class Port(Protocol):
    """Its methods belong to the event loop. No step may be using a page that they are to fill."""

    pool: Tensor
    endpoint: str
    most_lent_pages: int  # in one call of `lend`

    def lend(self, pages: Sequence[int]) -> AbstractAsyncContextManager[Sequence[int]]:
        """Yields the indices at which a peer can read `pages`, until the block ends."""

    async def fetch(self, endpoint: str, lent: Sequence[int], pages: Sequence[int]) -> None:
        """Fills `pages` with what a peer has lent, or raises TransferError. Never cancel it."""


class DirectPort:
    """The transport's memory is the pool itself."""

    def __init__(self, pool: Tensor, transport: Transport) -> None:
        self.pool = pool
        self.endpoint = transport.endpoint
        self.most_lent_pages = len(pool)
        self._transport = transport

    def lend(self, pages: Sequence[int]) -> AbstractAsyncContextManager[Sequence[int]]:
        return nullcontext(pages)

    async def fetch(self, endpoint: str, lent: Sequence[int], pages: Sequence[int]) -> None:
        pieces = pieces_of(lent, pages, self.pool[0].nbytes)
        await asyncio.to_thread(self._transport.read, endpoint, pieces)


class StagedPort:
    """The transport cannot reach the pool, so pages pass through slots of a small host buffer."""

    SLOTS = 8
    # One thread copies host memory far slower than a GPU does, so a fetch is read by several.
    STRANDS = 4

    def __init__(
        self,
        pool: Tensor,
        staging: DirectPort,
        copy: Callable[[Iterable[tuple[Tensor, Tensor]]], None],
    ) -> None:
        """`copy` takes (source, target) pairs, and blocks until they have landed."""
        self.pool = pool
        self.endpoint = staging.endpoint
        self.most_lent_pages = len(staging.pool) // self.SLOTS
        self._staging = staging
        self._copy = copy
        # One thread, so the copy of a cancelled `lend` ends before the slot's next copy begins.
        self._copier = ThreadPoolExecutor(1, thread_name_prefix="copy")
        self._free_slots: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(self.SLOTS):
            self._free_slots.put_nowait(slot)

    @asynccontextmanager
    async def lend(self, pages: Sequence[int]) -> AsyncIterator[Sequence[int]]:
        async with self._slot(len(pages)) as staged:
            await self._move(self.pool, pages, self._staging.pool, staged)
            yield staged

    async def fetch(self, endpoint: str, lent: Sequence[int], pages: Sequence[int]) -> None:
        async def fill(part: slice) -> None:
            async with self._slot(len(pages[part])) as staged:
                await self._staging.fetch(endpoint, lent[part], staged)
                await self._move(self._staging.pool, staged, self.pool, pages[part])

        size = min(-(-len(pages) // self.STRANDS), self.most_lent_pages)
        parts = [slice(start, start + size) for start in range(0, len(pages), size)]
        # Every strand ends before any failure is raised, so that nothing is written afterwards.
        for error in await asyncio.gather(*map(fill, parts), return_exceptions=True):
            if error is not None:
                raise error

    @asynccontextmanager
    async def _slot(self, size_pages: int) -> AsyncIterator[range]:
        assert size_pages <= self.most_lent_pages
        slot = await self._free_slots.get()
        try:
            yield range(slot * self.most_lent_pages, slot * self.most_lent_pages + size_pages)
        finally:
            self._free_slots.put_nowait(slot)

    async def _move(
        self, source: Tensor, source_pages: Sequence[int], target: Tensor, pages: Sequence[int]
    ) -> None:
        runs = pieces_of(source_pages, pages, 1)  # in pages, not bytes
        pairs = [(source[at : at + size], target[to : to + size]) for at, to, size in runs]
        await asyncio.get_running_loop().run_in_executor(self._copier, self._copy, pairs)
