"""Mamba-2, a mixer that keeps a state of fixed size in place of KV."""

import math
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from engine.kernels.interface import Matrix
from engine.kernels.mamba import MambaGroup, MambaWeights
from engine.kernels.weight import select_rows
from engine.models.mixer import ForwardContext, Mixer
from engine.models.parallel import Split
from engine.models.recurrent import RecurrentOutput, rows_by_head
from engine.models.weights import WeightLoader
from kvstore.memory.layout import Shard, StateLayout
from kvstore.memory.page_ids import STATE


@dataclass(frozen=True)
class MambaConfig:
    """A RecurrentConfig. The state's heads are its groups, since a group's heads share a norm."""

    groups: int
    heads: int
    head_dim: int
    state_dim: int
    conv_tokens: int
    conv_bias: bool
    projection_bias: bool

    @property
    def group(self) -> MambaGroup:
        heads = self.heads // self.groups
        return MambaGroup(heads, self.head_dim, self.state_dim, self.conv_tokens)

    def state_layout(self, layers: int) -> StateLayout:
        return StateLayout(self.groups, layers, self.group.floats)

    def fits(self, ranks: int) -> bool:
        copied = ranks % self.groups == 0 and ranks <= self.heads * self.head_dim
        return copied or self.groups % ranks == 0

    def module_weights(self, hidden_size: int, ranks: int) -> dict[str, int]:
        groups = len(Shard(0, ranks).kv_heads(self.groups))
        return {
            "in_proj": groups * self.group.projected_channels * hidden_size,
            "out_proj": math.ceil(self.heads * self.head_dim / ranks) * hidden_size,
        }

    def build(
        self, hidden_size: int, norm_eps: float, load: WeightLoader[Any], name: str, layer: int
    ) -> Mixer:
        return MambaMixer(self, hidden_size, norm_eps, load, name, layer)


class MambaMixer(Generic[Matrix]):
    def __init__(
        self,
        config: MambaConfig,
        hidden_size: int,
        norm_eps: float,
        load: WeightLoader[Matrix],
        name: str,
        layer: int,
    ) -> None:
        group, groups = config.group, config.groups

        def by_group(*sizes: int) -> list[Tensor]:
            return rows_by_head(groups, sizes, load.shard)

        def take(tensor: str, rows: Tensor, *row_shape: int) -> Tensor:
            shape = (groups * rows.shape[1], *row_shape)
            return load.checkpoint.take(f"{name}.{tensor}", shape).float()[rows]

        self._linear = load.kernels.linear
        self._kernels = load.kernels.mamba
        self._layer = layer
        convolved = (group.value_channels, group.state_dim, group.state_dim)
        gates, *inputs, steps = by_group(group.value_channels, *convolved, group.heads)
        rows, size = torch.cat([*inputs, gates, steps], 1).flatten(), group.projected_channels
        weight = load.weight(f"{name}.in_proj", (groups * size, hidden_size))
        bias = load.bias(f"{name}.in_proj", groups * size)[rows] if config.projection_bias else None
        self._input = load.kernels.pack(select_rows(weight, rows), bias)

        channels, (heads,) = torch.cat(by_group(*convolved), 1), by_group(group.heads)
        conv = take("conv1d.weight", channels, 1, group.conv_tokens)[:, :, 0].mT.contiguous()
        self._weights = MambaWeights(
            group,
            conv=conv,
            conv_bias=take("conv1d.bias", channels) if config.conv_bias else 0 * conv[:, 0],
            decay_rate=take("A_log", heads).exp(),
            step_bias=take("dt_bias", heads),
            skip=take("D", heads),
            norm=take("norm.weight", by_group(group.value_channels)[0]),
            norm_eps=norm_eps,
        )
        mixed = Split.by_heads(groups, group.value_channels, load.shard)
        self._output = RecurrentOutput(load, name, hidden_size, mixed, config.projection_bias)

    def forward(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        projected = self._linear(x, self._input)
        batch, pool = context.batches[STATE], context.pools[STATE]
        mixed = self._kernels.mix(projected, self._weights, batch, pool, self._layer)
        return self._output.forward(mixed, residual)
