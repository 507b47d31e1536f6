"""How the recurrent mixers divide their weights among ranks, by the heads of their state."""

from collections.abc import Sequence
from typing import Generic

import torch
from torch import Tensor

from engine.kernels.interface import Matrix
from engine.models.parallel import Split
from engine.models.weights import WeightLoader
from kvstore.memory.layout import Shard


def rows_by_head(heads: int, head_sizes: Sequence[int], shard: Shard) -> list[Tensor]:
    """For each consecutive part of a tensor, this rank's rows as [held heads, a head's size]."""
    held, sizes = shard.kv_heads(heads), [heads * size for size in head_sizes]
    parts = torch.arange(sum(sizes)).split(sizes)
    return [part.view(heads, -1)[held.start : held.stop] for part in parts]


class RecurrentOutput(Generic[Matrix]):
    """Ranks with copies of one head each project a part of its output, so the sum has it once."""

    def __init__(
        self, load: WeightLoader[Matrix], name: str, hidden_size: int, mixed: Split, bias: bool
    ) -> None:
        """`mixed` are the channels that this rank computes."""
        own = Split.evenly(mixed.size, load.shard)
        self._own_channels = slice(own.start - mixed.start, own.stop - mixed.start)
        self._projection = load.row_parallel(f"{name}.out_proj", hidden_size, own, bias)

    def forward(self, mixed: Tensor, residual: Tensor | None) -> Tensor:
        return self._projection.forward(mixed[:, self._own_channels].contiguous(), residual)
