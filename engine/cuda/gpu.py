"""Every call to CUDA's runtime: streams, events, graphs and pinned memory.

The rest of the package is ordinary torch, so that it can be tested with this class replaced.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wire.errors import StartupError

_OLDEST_CAPABILITY = (8, 0)
# Kept mapped: CUDA would go on treating the addresses as pinned, whatever came to lie there.
_PINNED: list[Tensor] = []


class GpuMemory(NamedTuple):
    uuid: str  # workers that share a GPU report the same
    free_bytes: int
    total_bytes: int


class Gpu:
    """The process's first visible GPU. Steps run on its default stream."""

    def __init__(self) -> None:
        self.device = torch.device("cuda", 0)
        if (capability := torch.cuda.get_device_capability(self.device)) < _OLDEST_CAPABILITY:
            raise StartupError(
                f"{torch.cuda.get_device_name(self.device)} has compute capability "
                f"{capability[0]}.{capability[1]}, and kvrelay needs 8.0; use --device cpu"
            )
        self._copy_stream = torch.cuda.Stream(self.device)
        self._capture_stream = torch.cuda.Stream(self.device)
        self._graph_memory = torch.cuda.graph_pool_handle()

    def memory(self) -> GpuMemory:
        """What torch keeps for reuse counts as taken, so a rehearsed step's peak does too."""
        uuid = str(torch.cuda.get_device_properties(self.device).uuid)
        return GpuMemory(uuid, *torch.cuda.mem_get_info(self.device))

    def release_unused(self) -> None:
        torch.cuda.empty_cache()

    def upload(self, tensor: Tensor) -> Tensor:
        """Queues a small copy. From unpinned memory, it would wait for the GPU."""
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Queues small copies, and returns the wait for them and for all queued before them."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # into pinned memory
        done = torch.cuda.Event()
        done.record()

        def wait() -> list[Tensor]:
            done.synchronize()
            return copies

        return wait

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records `work` as a graph, and returns its replay.

        Graphs share their memory, so a replay's result lasts only until the next replay of any.
        """
        # Once uncaptured: compiling a kernel or setting cuBLAS up is not allowed in a capture.
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # Otherwise a call from another thread, such as NCCL's watchdog, would break the capture.
        with torch.cuda.graph(
            graph, self._graph_memory, self._capture_stream, capture_error_mode="thread_local"
        ):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def pin(self, memory: Tensor) -> None:
        """Pins host memory for the life of the process."""
        if status := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            raise StartupError(f"CUDA could not pin {memory.nbytes} bytes (error {status})")
        _PINNED.append(memory)

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Copies each (source, target) beside the running step, and waits for all of them."""
        with torch.cuda.stream(self._copy_stream):
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
        self._copy_stream.record_event().synchronize()
