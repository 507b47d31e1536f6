"""One rank's pages in host memory, laid out as the records that a store keeps."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from kvstore.layout import PageLayout
from kvstore.memory import private_memory
from kvstore.transport import pieces_of

HEADER_BYTES = 64
# Bounds what a copy takes of a GPU's memory while it adds or strips headers.
_MOST_RUN_BYTES = 32 << 20
_HEADER_WORDS = HEADER_BYTES // 8

# Takes (source, target) pairs, and blocks until they have landed.
Copy = Callable[[Iterable[tuple[Tensor, Tensor]]], None]


def copy_on_host(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for source, target in pairs:
        target.copy_(source)


class HostPool:
    """[page][KV head][header, then KV]. So a store reads and writes a record where it lies."""

    def __init__(
        self, layout: PageLayout, total_pages: int, pool: Tensor, gpu_copy: Copy | None
    ) -> None:
        self.record_bytes = HEADER_BYTES + layout.head_bytes
        self.memory = private_memory(max(1, total_pages) * layout.kv_heads * self.record_bytes)
        self.records = torch.frombuffer(self.memory, dtype=torch.int64).view(
            -1, layout.kv_heads, self.record_bytes // 8
        )
        self._device = pool.flatten(2).view(torch.int64)
        self._gpu_copy = gpu_copy
        self._most_run_pages = max(1, _MOST_RUN_BYTES // layout.page_bytes)

    def offset(self, page: int, head_index: int) -> int:
        return (page * self.records.shape[1] + head_index) * self.record_bytes

    # Only contiguous memory crosses to a GPU without a detour, so headers travel too.

    def back_up(self, device_pages: Sequence[int], host_pages: Sequence[int]) -> None:
        runs = self._runs(device_pages, host_pages)
        if self._gpu_copy is None:
            copy_on_host((kv, records[..., _HEADER_WORDS:]) for kv, records in runs)
        else:
            pad = torch.nn.functional.pad
            self._gpu_copy((pad(kv, (_HEADER_WORDS, 0)), records) for kv, records in runs)

    def load(self, host_pages: Sequence[int], device_pages: Sequence[int]) -> None:
        (self._gpu_copy or copy_on_host)(
            (records.to(kv.device, non_blocking=True)[..., _HEADER_WORDS:], kv)
            for kv, records in self._runs(device_pages, host_pages)
        )

    def _runs(
        self, device_pages: Sequence[int], host_pages: Sequence[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for on_device, on_host, pages in pieces_of(device_pages, host_pages, 1):
            for start in range(0, pages, self._most_run_pages):
                run = slice(start, min(pages, start + self._most_run_pages))
                yield self._device[on_device:][run], self.records[on_host:][run]
