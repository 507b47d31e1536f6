"""Finds which keys a query sees from the function that makes a layer's mask."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.plain import window_starts
from wire.errors import StartupError

_LEAST_KEYS = 64


class Reach(NamedTuple):
    """The arguments of `Kernels.attend` that say which keys a query sees."""

    window_tokens: int | None = None
    chunked: bool = False


def reach_of(
    is_visible: Callable[..., Tensor], local_tokens: int | None, context_tokens: int
) -> Reach:
    """Tries the function on queries around the edges of windows."""
    keys = torch.arange(min(context_tokens, 2 * (local_tokens or 0) + _LEAST_KEYS))
    edges = [0, local_tokens or 0, 2 * (local_tokens or 0), len(keys) - 1]
    near_edges = [edge + step for edge in edges for step in (-1, 0, 1)]
    queries = torch.tensor(near_edges).clamp(0, len(keys) - 1)[:, None]
    zero = torch.zeros(1, 1, dtype=torch.int64)
    visible = is_visible(zero, zero, queries, keys[None]).expand(len(queries), -1)
    causal = keys <= queries
    if (visible & ~causal).any():
        raise StartupError("its attention is not causal: a token sees later ones")
    if torch.equal(visible, causal):
        return Reach()
    for chunked in (False, True) if local_tokens and local_tokens > 0 else ():
        assert local_tokens
        if torch.equal(visible, causal & (keys >= window_starts(queries, local_tokens, chunked))):
            return Reach(local_tokens, chunked)
    raise StartupError("its attention mask is neither causal, a sliding window nor chunks")
