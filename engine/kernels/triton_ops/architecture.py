"""What the kernels' tiles and grids need to know of a GPU."""

from typing import Any, NamedTuple

import torch


class Architecture(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one program may have

    @classmethod
    def current(cls) -> "Architecture":
        if not torch.cuda.is_available():
            return _INTERPRETER
        gpu: Any = torch.cuda.get_device_properties(0)  # whose type stub lacks a field
        capability = 10 * gpu.major + gpu.minor
        return cls(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)

    @property
    def has_fp8(self) -> bool:
        """Tensor cores for it, and conversions. On older cards Triton refuses the type."""
        return self.capability >= 89

    @property
    def has_large_shared_memory(self) -> bool:
        """Hopper's and Blackwell's data centre cards do. An A100 has 163 KiB, and others 99."""
        return self.shared_bytes >= 227 << 10


# Triton's interpreter runs programs one by one, so it is given few.
_INTERPRETER = Architecture(90, 2, 227 << 10)
