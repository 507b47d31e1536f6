"""The shape of a KV pool."""

import math
from dataclasses import dataclass

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class PageLayout:
    """A pool is [page][KV head][layer][K or V][token][dim].

    One head of one page is contiguous because a rank holds whole heads, and a page is contiguous
    because Mooncake charges per piece moved.
    """

    kv_heads: int
    layers: int
    page_size: int
    head_dim: int
    dtype: str

    @property
    def page_shape(self) -> tuple[int, int, int, int, int]:
        return (self.kv_heads, self.layers, 2, self.page_size, self.head_dim)

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * DTYPE_BYTES[self.dtype]
