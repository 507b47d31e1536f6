"""The shape of a KV pool, and which heads each rank keeps in its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

FP8 = "float8_e4m3fn"
# By torch's names.
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, FP8: 1}


class Shard(NamedTuple):
    """One rank of a worker. `ranks` divides the model's KV heads, or is a multiple of them."""

    rank: int = 0
    ranks: int = 1

    def kv_heads(self, total_heads: int) -> range:
        """With more ranks than heads, neighbouring ranks hold copies of one."""
        first = self.rank * total_heads // self.ranks
        return range(first, first + max(1, total_heads // self.ranks))

    def copies(self, total_heads: int) -> int:
        """How many ranks hold each head."""
        return max(1, self.ranks // total_heads)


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

    @property
    def head_bytes(self) -> int:
        return self.page_bytes // self.kv_heads

    def of(self, shard: Shard) -> "PageLayout":
        """The layout of one rank's pool, given the whole model's."""
        return replace(self, kv_heads=len(shard.kv_heads(self.kv_heads)))


@dataclass(frozen=True)
class StateLayout:
    """A pool is [page][key head][layer][float]. A page is a sequence's whole recurrent state.

    The layer decides what a head's floats mean.
    """

    kv_heads: int
    layers: int
    floats: int  # even, since copies move 8-byte words
    # A state sums every token so far, so 16 bits would round it at each.
    dtype: ClassVar[str] = "float32"

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return (self.kv_heads, self.layers, self.floats)

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * self.head_bytes

    @property
    def head_bytes(self) -> int:
        return self.layers * self.floats * DTYPE_BYTES[self.dtype]

    def of(self, shard: Shard) -> "StateLayout":
        return replace(self, kv_heads=len(shard.kv_heads(self.kv_heads)))


@dataclass(frozen=True)
class LatentLayout:
    """Of latent attention. A page is [layer][token][dim], then the same for an indexer's keys.

    It counts as one head, so every rank's device holds a copy. Other tiers hold it once.
    """

    layers: int
    page_size: int
    dim: int
    index_layers: int
    index_dim: int
    dtype: str
    kv_heads: ClassVar[int] = 1

    @property
    def page_shape(self) -> tuple[int, int]:
        token_values = self.layers * self.dim + self.index_layers * self.index_dim
        return (1, self.page_size * token_values)

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * DTYPE_BYTES[self.dtype]

    @property
    def head_bytes(self) -> int:
        return self.page_bytes

    def of(self, shard: Shard) -> "LatentLayout":
        return self


# Of a component whose pages hold tokens.
TokenLayout = PageLayout | LatentLayout
Layout = TokenLayout | StateLayout


def shares_host_pool(layouts: Mapping[str, Layout], ranks: int) -> bool:
    """Whether a worker's ranks map one host pool, and only rank 0 talks to stores and peers."""
    return ranks > 1 and all(isinstance(layout, LatentLayout) for layout in layouts.values())
