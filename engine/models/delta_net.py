"""Qwen's gated delta net, a mixer that keeps a state of fixed size in place of KV."""

import math
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from engine.kernels.delta import DeltaHead, DeltaWeights
from engine.kernels.interface import Matrix
from engine.kernels.weight import Weight, can_stack, select_rows, stack_rows
from engine.models.mixer import ForwardContext, Mixer
from engine.models.parallel import Split
from engine.models.recurrent import RecurrentOutput, rows_by_head
from engine.models.weights import WeightLoader
from kvstore.memory.layout import Shard, StateLayout
from kvstore.memory.page_ids import STATE
from wire.errors import StartupError

_HF_NAMES = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_tokens": "linear_conv_kernel_dim",
}


@dataclass(frozen=True)
class DeltaNetConfig:
    """A RecurrentConfig. The state's heads are its key heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_tokens: int
    # Qwen3.5 has four input projections, where Qwen3-Next has two that go by key head.
    separate_projections: bool = False

    @classmethod
    def from_hf(cls, hf: Any) -> "DeltaNetConfig":
        for name in _HF_NAMES.values():
            if (size := getattr(hf, name)) < 1:
                raise StartupError(f"{name} {size} is not supported; only positive sizes are")
        config = cls(**{field: getattr(hf, name) for field, name in _HF_NAMES.items()})
        if config.value_heads % config.key_heads:
            raise StartupError(
                f"linear_num_value_heads {config.value_heads} is not supported; "
                f"only multiples of linear_num_key_heads ({config.key_heads}) are"
            )
        # It makes a head's floats even, as StateLayout needs.
        if config.value_dim % 2:
            raise StartupError(
                f"linear_value_head_dim {config.value_dim} is not supported; only even sizes are"
            )
        return config

    @property
    def head(self) -> DeltaHead:
        group = self.value_heads // self.key_heads
        return DeltaHead(group, self.key_dim, self.value_dim, self.conv_tokens)

    def state_layout(self, layers: int) -> StateLayout:
        """The whole model's, given its recurrent layers. `DeltaHead` says what the floats are."""
        return StateLayout(self.key_heads, layers, self.head.floats)

    def fits(self, ranks: int) -> bool:
        copied = ranks % self.key_heads == 0 and ranks <= self.value_heads * self.value_dim
        return copied or self.key_heads % ranks == 0

    def module_weights(self, hidden_size: int, ranks: int) -> dict[str, int]:
        head, heads = self.head, len(Shard(0, ranks).kv_heads(self.key_heads))
        large, small = ("qkv", "b") if self.separate_projections else ("qkvz", "ba")
        return {
            f"in_proj_{large}": heads * (head.channels + head.value_channels) * hidden_size,
            f"in_proj_{small}": heads * 2 * head.group * hidden_size,
            "out_proj": math.ceil(self.value_heads * self.value_dim / ranks) * hidden_size,
        }

    def build(
        self, hidden_size: int, norm_eps: float, load: WeightLoader[Any], name: str, layer: int
    ) -> Mixer:
        return DeltaNet(self, hidden_size, norm_eps, load, name, layer)


class DeltaNet(Generic[Matrix]):
    def __init__(
        self,
        config: DeltaNetConfig,
        hidden_size: int,
        norm_eps: float,
        load: WeightLoader[Matrix],
        name: str,
        layer: int,
    ) -> None:
        head = config.head

        def by_heads(head_size: int) -> Split:
            return Split.by_heads(config.key_heads, head_size, load.shard)

        def of_value_heads(tensor: str) -> Tensor:
            heads = by_heads(head.group)
            held = load.checkpoint.take(f"{name}.{tensor}", (heads.size,), (heads.held,))
            return held.float().view(-1, head.group)

        self._linear = load.kernels.linear
        self._kernels = load.kernels.delta
        self._layer = layer
        # Quantised checkpoints often leave the second, small projection in floats.
        parts = _projections(config, hidden_size, load, name)
        self._inputs = [
            load.kernels.pack(part, None)
            for part in ([stack_rows(parts)] if can_stack(parts) else parts)
        ]
        self._weights = DeltaWeights(
            head,
            conv=_conv_by_heads(config, load, f"{name}.conv1d.weight"),
            decay_rate=of_value_heads("A_log").exp(),
            step_bias=of_value_heads("dt_bias"),
            norm=load.norm(f"{name}.norm", head.value_dim),
            norm_eps=norm_eps,
        )
        mixed = by_heads(head.value_channels)
        self._output = RecurrentOutput(load, name, hidden_size, mixed, bias=False)

    def forward(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        parts = [self._linear(x, matrix) for matrix in self._inputs]
        projected = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        batch, pool = context.batches[STATE], context.pools[STATE]
        mixed = self._kernels.mix(projected, self._weights, batch, pool, self._layer)
        return self._output.forward(mixed, residual)


def _projections(
    config: DeltaNetConfig, hidden_size: int, load: WeightLoader[Matrix], name: str
) -> list[Weight]:
    """This rank's rows for the two parts of what `DeltaKernels.mix` takes, each by key head."""
    head, heads = config.head, config.key_heads

    def read(module: str, head_rows: int) -> Weight:
        rows = Split.by_heads(heads, head_rows, load.shard)
        return load.weight(f"{name}.{module}", (rows.size, hidden_size), rows.held)

    def interleaved(modules: dict[str, list[int]]) -> Weight:
        """Each module holds its parts one after another. Takes a head's rows of each part."""
        weights = [
            load.weight(f"{name}.{module}", (heads * sum(sizes), hidden_size))
            for module, sizes in modules.items()
        ]
        sizes = [size for each in modules.values() for size in each]
        rows = torch.cat(rows_by_head(heads, sizes, load.shard), 1)
        return select_rows(load.stack(weights), rows.flatten())

    if not config.separate_projections:
        qkvz = read("in_proj_qkvz", head.channels + head.value_channels)
        return [qkvz, read("in_proj_ba", 2 * head.group)]
    qkv = [head.key_dim, head.key_dim, head.value_channels]
    return [
        interleaved({"in_proj_qkv": qkv, "in_proj_z": [head.value_channels]}),
        interleaved({"in_proj_b": [head.group], "in_proj_a": [head.group]}),
    ]


def _conv_by_heads(config: DeltaNetConfig, load: WeightLoader[Matrix], name: str) -> Tensor:
    """The stored convolution lists all queries, all keys, all values."""
    head, heads = config.head, config.key_heads
    whole = load.checkpoint.take(name, (heads * head.channels, 1, head.conv_tokens)).float()
    parts = rows_by_head(heads, [head.key_dim, head.key_dim, head.value_channels], load.shard)
    return whole[torch.cat(parts, 1), 0].mT.contiguous()
