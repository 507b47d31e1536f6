"""Gemma 4's per-layer embeddings: a small, further embedding of each token for every layer."""

from typing import Generic

import torch
from torch import Tensor

from engine.kernels.interface import Matrix
from engine.models.config import ModelConfig
from engine.models.parallel import Split
from engine.models.weights import WeightLoader


class LayerInputs(Generic[Matrix]):
    def __init__(self, config: ModelConfig, load: WeightLoader[Matrix], name: str) -> None:
        size, hidden = config.arch.layer_input_size, config.hidden_size
        self._config = config
        self._kernels = load.kernels
        width = config.layers * size
        self._table = load.token_table(f"{name}.embed_tokens_per_layer", config.vocab_size, width)
        # Rounded to the weights' type, as it was in training.
        self._table_scale = torch.tensor(size**0.5, dtype=load.dtype).item()
        self._projection = load.matrix(
            {f"{name}.per_layer_model_projection": Split.whole(width)}, hidden, bias=False
        )
        self._norm = load.norm(f"{name}.per_layer_projection_norm", size)

    def forward(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """[tokens, layers, size]"""
        config, kernels = self._config, self._kernels
        projected = kernels.linear(embedded, self._projection).mul_(config.hidden_size**-0.5)
        normed = kernels.rms_norm(projected.view(-1, len(self._norm)), self._norm, config.norm_eps)
        own = self._table.embed(token_ids).mul_(self._table_scale).view_as(normed)
        return normed.add_(own).mul_(0.5**0.5).view(len(token_ids), config.layers, -1)
