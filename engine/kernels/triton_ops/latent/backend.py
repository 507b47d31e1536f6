"""Latent attention's kernels for GPUs."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels import fp8_kv
from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.latent import attention, head_products, indexer, pages


class TritonLatent:
    def __init__(
        self, dtype: torch.dtype, gpu: Architecture, workspace: Callable[[torch.device], Tensor]
    ) -> None:
        self._dtype = dtype
        self._gpu = gpu
        self._workspace = workspace

    def pack_heads(self, weights: Tensor) -> Tensor:
        return weights.to(self._dtype).contiguous()

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        return head_products.multiply_heads(x.contiguous(), matrices)

    def store(self, values: Tensor, batch: Batch, cache: Tensor) -> None:
        self._check_cache(cache, values)
        pages.store(values.contiguous(), batch.slots, cache)

    def select(
        self, queries: Tensor, weights: Tensor, batch: Batch, cache: Tensor, count: int
    ) -> Tensor:
        self._check_cache(cache, queries)
        workspace = self._workspace(queries.device)
        return indexer.select(
            queries.contiguous(), weights.contiguous(), batch, cache, count, workspace, self._gpu
        )

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        cache: Tensor,
        value_dim: int,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        self._check_cache(cache, queries)
        workspace = self._workspace(queries.device)
        return attention.attend(
            queries.contiguous(), batch, cache, value_dim, scale, selected, workspace, self._gpu
        )

    def _check_cache(self, cache: Tensor, activations: Tensor) -> None:
        dim = activations.shape[-1]
        is_readable = cache.dtype in (self._dtype, fp8_kv.DTYPE)
        if not (is_readable and cache.shape[2:] == (dim,) and cache[0].is_contiguous()):
            raise ValueError(
                f"expected a cache of {self._dtype} or FP8 with contiguous pages of "
                f"[token, {dim}], but got {cache.dtype} with shape {tuple(cache.shape)} and "
                f"strides {cache.stride()}"
            )
