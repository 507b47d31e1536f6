"""One rank's pages in host memory, laid out as the records that a store keeps."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvstore.memory.buffers import private_memory, shared_memory
from kvstore.memory.layout import Layout, Shard
from kvstore.memory.page_ids import FULL, MOST_POOL_PAGES, component_of, page_ids
from kvstore.transfer.base import page_runs
from kvstore.transfer.trial import random_bytes

HEADER_BYTES = 64
# Bounds what a copy takes of a GPU's memory while it adds or strips headers.
_MOST_RUN_BYTES = 32 << 20
_HEADER_WORDS = HEADER_BYTES // 8

# Takes (source, target) pairs, and blocks until they have landed.
Copy = Callable[[Iterable[tuple[Tensor, Tensor]]], None]


def copy_on_host(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for source, target in pairs:
        target.copy_(source)


class HostSharing(NamedTuple):
    """How the ranks of a latent model map one pool. Once they serve, only rank 0 writes to it."""

    descriptor: int  # of a memfd that all have open
    shard: Shard
    fan_out_pages: int  # beyond the tier's, for kvstore/transfer/fan_out.py


class HostPool:
    """[component][page][head][header, then KV]. So a store moves a record where it lies.

    Pages are named by their ids.
    """

    def __init__(
        self,
        layouts: Mapping[str, Layout],
        total_pages: Mapping[str, int],
        pools: Mapping[str, Tensor],
        gpu_copy: Copy | None,
        sharing: HostSharing | None = None,
    ) -> None:
        self.fan_out_pages = range(0)
        self._rank = 0  # among those that map it
        if sharing:
            self.fan_out_pages = range(total_pages[FULL], total_pages[FULL] + sharing.fan_out_pages)
            self._rank = sharing.shard.rank
            total_pages = {FULL: max(self.fan_out_pages.stop, sharing.shard.ranks)}
        self.record_bytes = {name: HEADER_BYTES + each.head_bytes for name, each in layouts.items()}
        self._layouts = layouts
        self._gpu_copy = gpu_copy
        self._byte_ranges: dict[str, slice] = {}
        size_bytes = 0
        for name, layout in layouts.items():
            start = size_bytes
            size_bytes += max(1, total_pages[name]) * layout.kv_heads * self.record_bytes[name]
            self._byte_ranges[name] = slice(start, size_bytes)
        self.memory = (
            shared_memory(sharing.descriptor, size_bytes) if sharing else private_memory(size_bytes)
        )
        self.block = torch.frombuffer(self.memory, dtype=torch.uint8)
        # Both have a row of words for each head of each page. A component of no layers has no KV.
        self._device = {
            name: pools[name].flatten(2).flatten(0, 1).view(torch.int64)
            for name, layout in layouts.items()
            if layout.page_bytes
        }
        self._records = {
            name: self.block[byte_range].view(torch.int64).view(-1, self.record_bytes[name] // 8)
            for name, byte_range in self._byte_ranges.items()
        }

    def offset(self, page: int, head_index: int) -> int:
        name = component_of(page)
        record = page % MOST_POOL_PAGES * self._layouts[name].kv_heads + head_index
        return int(self._byte_ranges[name].start) + record * self.record_bytes[name]

    # Only contiguous memory crosses to a GPU without a detour, so headers travel too.

    def back_up(self, device_pages: Sequence[int], host_pages: Sequence[int]) -> None:
        runs = self._runs(device_pages, host_pages)
        if self._gpu_copy is None:
            copy_on_host((kv, records[:, _HEADER_WORDS:]) for kv, records in runs)
        else:
            pad = torch.nn.functional.pad
            self._gpu_copy((pad(kv, (_HEADER_WORDS, 0)), records) for kv, records in runs)

    def load(self, host_pages: Sequence[int], device_pages: Sequence[int]) -> None:
        runs = self._runs(device_pages, host_pages)
        if self._gpu_copy is None:
            copy_on_host((records[:, _HEADER_WORDS:], kv) for kv, records in runs)
        else:
            self._gpu_copy(pair for run in runs for pair in _by_way_of_gpu(*run))

    def round_trips(self) -> bool:
        """Whether a page of every component comes back as it left. No page may be in use."""
        return all(map(self._round_trips, self._device))

    def _round_trips(self, name: str) -> bool:
        # The last pages, whose offsets are the largest. Copies from and to `sent` block.
        heads = self._layouts[name].kv_heads
        kv, records = self._device[name], self._records[name]
        records = records[: len(records) - self._rank * heads]  # ranks check at the same time
        on_device, on_host = (page_ids(name, [len(rows) // heads - 1]) for rows in (kv, records))
        page, before = kv[-heads:], kv[-heads:].to("cpu", copy=True)
        sent = random_bytes(page.nbytes).view(torch.int64).view(page.shape)
        page.copy_(sent)
        self.back_up(on_device, on_host)
        page.copy_(before)
        self.load(on_host, on_device)
        returned = page.to("cpu", copy=True)
        page.copy_(before)
        return records[-heads:, _HEADER_WORDS:].equal(sent) and returned.equal(sent)

    def _runs(
        self, device_pages: Sequence[int], host_pages: Sequence[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for name, on_device, on_host, pages in page_runs(device_pages, host_pages):
            if name not in self._device:
                continue
            heads = self._layouts[name].kv_heads
            kv = self._device[name][on_device * heads : (on_device + pages) * heads]
            records = self._records[name][on_host * heads : (on_host + pages) * heads]
            # Cut between heads, since one state can be larger than a run.
            most_records = max(1, _MOST_RUN_BYTES // self._layouts[name].head_bytes)
            yield from zip(kv.split(most_records), records.split(most_records), strict=True)


def _by_way_of_gpu(kv: Tensor, records: Tensor) -> list[tuple[Tensor, Tensor]]:
    arrived = torch.empty_like(records, device=kv.device)
    return [(records, arrived), (arrived[:, _HEADER_WORDS:], kv)]
