"""The compiled CPU kernels of latent attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.batch import Batch
from engine.kernels.compiled import (
    DTYPES,
    Compiled,
    LatentBatchFields,
    LatentCacheFields,
    NativeMatrix,
    Team,
    address,
    rows_fields,
)

# A task of csrc/linear.c has at most this many outputs, which must all be one head's.
_TASK_OUTPUTS = 64


class NativeHeads(NamedTuple):
    # The heads' matrices one above the other, each padded to whole tasks.
    stacked: NativeMatrix
    heads: int
    out_size: int


class NativeLatent:
    def __init__(
        self, module: Compiled, team: Team, pack: Callable[[Tensor, None], NativeMatrix]
    ) -> None:
        self._module = module
        self._team = team
        self._pack = pack

    def pack_heads(self, weights: Tensor) -> NativeHeads:
        heads, out_size, _ = weights.shape
        padded = functional.pad(weights, (0, 0, 0, -out_size % _TASK_OUTPUTS))
        return NativeHeads(self._pack(padded.flatten(0, 1).contiguous(), None), heads, out_size)

    def multiply_heads(self, x: Tensor, matrices: NativeHeads) -> Tensor:
        (stacked, heads, out_size), tokens = matrices, len(x)
        source = address(x, tokens * heads * stacked.in_size)
        out = x.new_empty(tokens, heads, stacked.out_size // heads)
        self._module.multiply_heads(
            self._team, stacked.fields, source, out.data_ptr(), tokens, heads
        )
        return out[..., :out_size].contiguous() if out_size % _TASK_OUTPUTS else out

    def store(self, values: Tensor, batch: Batch, cache: Tensor) -> None:
        tokens = batch.slots.numel()
        self._module.store_latent(
            _cache_fields(cache),
            address(values, tokens * cache.shape[2]),
            address(batch.slots, tokens, torch.int64),
            tokens,
        )

    def select(
        self, queries: Tensor, weights: Tensor, batch: Batch, cache: Tensor, count: int
    ) -> Tensor:
        tokens, heads, _ = queries.shape
        if count < 1:
            raise ValueError(f"expected to select at least 1 position, but got {count}")
        selected = torch.empty(tokens, count, dtype=torch.int32)
        self._module.select_keys(
            self._team,
            _batch_fields(queries, batch, cache),
            address(weights, tokens * heads),
            selected.data_ptr(),
            count,
        )
        return selected

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        cache: Tensor,
        value_dim: int,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        tokens, heads, dim = queries.shape
        if not 0 < value_dim <= dim:
            raise ValueError(f"expected values of 1 to {dim} elements, but got {value_dim}")
        selected_at = count = 0
        if selected is not None:
            if not (count := selected.shape[-1]):
                raise ValueError("expected at least 1 selected position for each token")
            selected_at = address(selected, tokens * count, torch.int32)
        out = queries.new_empty(tokens, heads, value_dim)
        fields = _batch_fields(queries, batch, cache)
        self._module.attend_latent(
            self._team, fields, selected_at, count, value_dim, scale, out.data_ptr()
        )
        return out


def _cache_fields(cache: Tensor) -> LatentCacheFields:
    pages, page_size, dim = cache.shape
    if cache.dtype not in DTYPES or not cache.numel() or not cache[0].is_contiguous():
        raise ValueError(
            f"expected a cache with contiguous pages of one of {list(DTYPES)}, but got "
            f"{cache.dtype} with shape {tuple(cache.shape)} and strides {cache.stride()}"
        )
    page_stride_bytes = cache.stride(0) * cache.itemsize
    return cache.data_ptr(), DTYPES[cache.dtype], pages, page_stride_bytes, page_size, dim


def _batch_fields(queries: Tensor, batch: Batch, cache: Tensor) -> LatentBatchFields:
    tokens, (_, heads, dim) = batch.slots.numel(), queries.shape
    if not heads or (len(queries), dim) != (tokens, cache.shape[2]):
        raise ValueError(
            f"expected queries with shape ({tokens}, heads, {cache.shape[2]}), "
            f"but got {tuple(queries.shape)}"
        )
    source = address(queries, tokens * heads * dim)
    return _cache_fields(cache), source, tokens, heads, rows_fields(batch)
