"""Large blocks of host memory."""

import contextlib
import mmap


def private_memory(size_bytes: int) -> mmap.mmap:
    """Zeroed, on huge pages, and taken from the system only as it is touched.

    Kernels read a few kilobytes here and there, and would otherwise miss the TLB on each.
    """
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Linux can be built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
