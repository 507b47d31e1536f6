"""Decode steps as CUDA graphs, since launching their kernels takes longer than running them."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from engine.batch import Batch
from engine.cuda.gpu import Gpu


def bucket_sizes(most_rows: int) -> list[int]:
    """The batch sizes to capture. They grow by 8 rows, and later by a quarter."""
    sizes = [1]
    while sizes[-1] < most_rows:
        size = sizes[-1]
        sizes.append(min(size + min(size, max(8, size // 32 * 8)), most_rows))
    return sizes


class DecodeGraphs:
    """A graph reads fixed addresses, so a batch is copied into buffers and padded to a bucket."""

    def __init__(
        self, gpu: Gpu, forward: Callable[[Batch], Tensor], most_rows: int, most_pages: int
    ) -> None:
        zeros = partial(torch.zeros, device=gpu.device)
        self._sizes = bucket_sizes(most_rows)
        self._token_ids = zeros(most_rows, dtype=torch.int64)
        self._positions = zeros(most_rows, dtype=torch.int64)
        # Every row starts as padding, so capturing writes nothing to the pool.
        self._slots = zeros(most_rows, dtype=torch.int64) - 1
        self._context_tokens = zeros(most_rows, dtype=torch.int32)
        self._page_tables = zeros(most_rows, most_pages, dtype=torch.int32)
        self._row_starts = torch.arange(most_rows + 1, dtype=torch.int32, device=gpu.device)
        # Largest first, so that the others fit in the memory that it leaves.
        self._replays = {
            size: gpu.capture(partial(forward, self._buffers(size))) for size in self._sizes[::-1]
        }

    def takes(self, batch: Batch) -> bool:
        return batch.most_row_tokens == 1 and batch.single_token_rows <= self._sizes[-1]

    def forward(self, batch: Batch) -> Tensor:
        rows, pages = batch.page_tables.shape
        size = self._sizes[bisect_left(self._sizes, rows)]
        self._token_ids[:rows].copy_(batch.token_ids)
        self._positions[:rows].copy_(batch.positions)
        self._slots[:rows].copy_(batch.slots)
        self._context_tokens[:rows].copy_(batch.context_tokens)
        self._page_tables[:rows, :pages].copy_(batch.page_tables)
        # What an earlier batch left here would overwrite the KV of whoever has those pages now.
        self._slots[rows:size].fill_(-1)
        self._context_tokens[rows:size].zero_()
        return self._replays[size]()[:rows]

    def _buffers(self, rows: int) -> Batch:
        return Batch(
            token_ids=self._token_ids[:rows],
            positions=self._positions[:rows],
            slots=self._slots[:rows],
            row_starts=self._row_starts[: rows + 1],
            context_tokens=self._context_tokens[:rows],
            page_tables=self._page_tables[:rows],
            most_row_tokens=1,
            single_token_rows=rows,
        )
