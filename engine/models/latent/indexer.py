"""DeepSeek's sparse attention: a small attention of its own picks the tokens that a layer sees.

Every rank holds all of it, so the ranks pick alike without meeting.
"""

from typing import Generic

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import Matrix
from engine.kernels.plain import rotate
from engine.models.latent.config import LatentConfig
from engine.models.mixer import ForwardContext
from engine.models.parallel import Split
from engine.models.weights import WeightLoader
from kvstore.memory.page_ids import FULL

_NORM_EPS = 1e-6


class Indexer(Generic[Matrix]):
    def __init__(
        self, latent: LatentConfig, hidden_size: int, load: WeightLoader[Matrix], name: str
    ) -> None:
        assert latent.indexer
        self._config = config = latent.indexer
        self._kernels, self._rope_dim = load.kernels, latent.rope_dim

        def matrix(module: str, outputs: int, inputs: int) -> Matrix:
            return load.matrix({f"{name}.{module}": Split.whole(outputs)}, inputs, bias=False)

        query_inputs = latent.query_rank or hidden_size
        self._queries = matrix("wq_b", config.heads * config.head_dim, query_inputs)
        self._key = matrix("wk", config.head_dim, hidden_size)
        self._weights = matrix("weights_proj", config.heads, hidden_size)
        self._key_norm = (
            load.norm(f"{name}.k_norm", config.head_dim),
            load.bias(f"{name}.k_norm", config.head_dim),
        )

    def select(
        self, x: Tensor, query_input: Tensor, context: ForwardContext, cache: Tensor
    ) -> Tensor:
        """Caches the batch's keys, and returns each token's picks."""
        config, kernels, batch = self._config, self._kernels, context.batches[FULL]

        def turned(heads: Tensor) -> Tensor:
            first = heads[..., : self._rope_dim]
            first = rotate(first, context.rotations[FULL], config.interleaved_rope)
            return torch.cat([first, heads[..., self._rope_dim :]], 2)

        key = kernels.linear(x, self._key).float()
        key = functional.layer_norm(key, [config.head_dim], *self._key_norm, _NORM_EPS).to(x.dtype)
        kernels.latent.store(turned(key[:, None])[:, 0], batch, cache)
        queries = turned(kernels.linear(query_input, self._queries).view(len(x), config.heads, -1))
        # The model also scales the scores by positive constants, which change no pick.
        weights = kernels.linear(x, self._weights).float()
        return kernels.latent.select(queries, weights, batch, cache, config.top_k)
