"""Large blocks of memory, and how a rank's pools lie in one, which a transport serves whole."""

import contextlib
import math
import mmap
import os
from collections.abc import Mapping

import torch
from torch import Tensor

from kvstore.memory.layout import Layout

# Each pool starts as well aligned as an allocation of its own would.
_ALIGNMENT_BYTES = 4096


def private_memory(size_bytes: int) -> mmap.mmap:
    """Zeroed, on huge pages, and taken from the system only as it is touched.

    Kernels read a few kilobytes here and there, and would otherwise miss the TLB on each.
    """
    return _on_huge_pages(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE))


def shared_memory(descriptor: int, size_bytes: int) -> mmap.mmap:
    """Maps a memfd. All who share it give the same size, so they may come in any order.

    It is writable even for those who only read, since CUDA pins no other memory on some GPUs.
    """
    os.ftruncate(descriptor, size_bytes)
    return _on_huge_pages(mmap.mmap(descriptor, size_bytes))


def _on_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    with contextlib.suppress(OSError):  # Linux can be built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class PoolBlock:
    def __init__(self, layouts: Mapping[str, Layout], pages: Mapping[str, int]) -> None:
        self._layouts = layouts
        self._pages = pages
        self._byte_ranges: dict[str, slice] = {}
        self.size_bytes = 0
        for component, layout in layouts.items():
            start = math.ceil(self.size_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            self.size_bytes = start + pages[component] * layout.page_bytes
            self._byte_ranges[component] = slice(start, self.size_bytes)

    def pools(self, block: Tensor) -> dict[str, Tensor]:
        """Views of `block`, which is `size_bytes` of uint8."""
        return {
            component: block[self._byte_ranges[component]]
            .view(getattr(torch, layout.dtype))
            .view(self._pages[component], *layout.page_shape)
            for component, layout in self._layouts.items()
        }
