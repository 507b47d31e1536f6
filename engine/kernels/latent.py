"""What latent attention (MLA) asks of a device, and the same in plain torch.

A `cache` is one layer's [page, token, dim] view of a pool, whose pages lie further apart than their
size. Its slots past a row's context hold anything, NaN included. In FP8 it has a scale of 1.
"""

from collections.abc import Iterator
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels import fp8_kv
from wire.keys import pages_for

# A matrix for each head, in the form that a back end multiplies fastest.
HeadMatrices = TypeVar("HeadMatrices")


class LatentKernels(Protocol[HeadMatrices]):
    """Activations are contiguous, and a result has the type of the first argument."""

    def pack_heads(self, weights: Tensor) -> HeadMatrices:
        """Takes [heads, out, in] in float32, bfloat16 or float16."""

    def multiply_heads(self, x: Tensor, matrices: HeadMatrices) -> Tensor:
        """[tokens, heads, in] to [tokens, heads, out], each head by its own matrix."""

    def store(self, values: Tensor, batch: Batch, cache: Tensor) -> None:
        """Writes [tokens, dim] to the batch's slots. For FP8 it saturates them first."""

    def select(
        self, queries: Tensor, weights: Tensor, batch: Batch, cache: Tensor, count: int
    ) -> Tensor:
        """For each token, the `count` positions up to its own whose keys score highest.

        `queries` is [tokens, heads, dim], and `weights` float32 [tokens, heads]. A key scores
        sum(weight * relu(query . key)) over the heads, and of equal scores the earlier wins.
        Returns int32 [tokens, count], ascending, and then -1 where a token has fewer.
        """

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        cache: Tensor,
        value_dim: int,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of [tokens, heads, dim], in which all heads share each key.

        A key's first `value_dim` elements are its value, so it returns [tokens, heads, value_dim].
        Scores are multiplied by `scale`. With `selected`, which is as `select` returns it, a token
        sees those positions alone.
        """


class PlainLatent:
    def pack_heads(self, weights: Tensor) -> Tensor:
        return weights.float()

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        return torch.einsum("thi,hoi->tho", x, matrices).contiguous()

    def store(self, values: Tensor, batch: Batch, cache: Tensor) -> None:
        if cache.dtype == fp8_kv.DTYPE:
            values = fp8_kv.saturate(values)
        page_size = cache.shape[1]
        cache[batch.slots // page_size, batch.slots % page_size] = values.to(cache.dtype)

    def select(
        self, queries: Tensor, weights: Tensor, batch: Batch, cache: Tensor, count: int
    ) -> Tensor:
        selected = torch.full((len(queries), count), -1, dtype=torch.int32)
        for token, keys in _contexts(batch, cache):
            scores = (weights[token, :, None] * (queries[token] @ keys.T).relu_()).sum(0)
            best = scores.sort(descending=True, stable=True).indices[:count]
            selected[token, : len(best)] = best.sort().values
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
        out = queries.new_empty(*queries.shape[:2], value_dim)
        for token, keys in _contexts(batch, cache):
            seen = keys if selected is None else keys[selected[token, : len(keys)]]
            out[token] = (scale * queries[token] @ seen.T).softmax(1) @ seen[:, :value_dim]
        return out


def _contexts(batch: Batch, cache: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each token of the batch, with the keys up to its own in float32."""
    starts, ends = batch.row_starts.tolist(), batch.context_tokens.tolist()
    for start, stop, end, table in zip(starts, starts[1:], ends, batch.page_tables, strict=False):
        keys = cache[table[: pages_for(end, cache.shape[1])]].flatten(0, 1).float()
        for token in range(start, stop):
            yield token, keys[: end - (stop - token) + 1]
