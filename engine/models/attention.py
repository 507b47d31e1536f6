"""A layer's attention, over its whole context or over a window."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.interface import HeadNorm, Matrix, Rotation
from engine.kernels.sigmoid import times_sigmoid
from engine.kernels.weight import Weight, select_rows, stack_rows
from engine.models.config import ModelConfig
from engine.models.parallel import Split
from engine.models.rope import paired_order
from engine.models.weights import WeightLoader


class _Rows(NamedTuple):
    weight: Weight
    bias: Tensor | None


class Attention(Generic[Matrix]):
    def __init__(
        self, config: ModelConfig, load: WeightLoader[Matrix], name: str, layer: int
    ) -> None:
        arch, dim = config.arch, config.head_dim
        order = paired_order(dim, arch.rotary_share)
        self._kernels = load.kernels
        self._pool_layer = config.pool_layer(layer)
        self._window_tokens = arch.window_tokens if layer in arch.window_layers else None

        self.qkv, self._gate = _projections(config, load, name)
        attended = Split.by_heads(config.heads, dim, load.shard)
        self.output = load.row_parallel(
            f"{name}.o_proj", config.hidden_size, attended, arch.output_bias
        )
        self.head_norm = None
        if arch.head_norm:
            query_weight, key_weight = (
                load.norm(f"{name}.{norm}", dim, arch.norm_offset)[order]
                for norm in ("q_norm", "k_norm")
            )
            self.head_norm = HeadNorm(query_weight * arch.query_scale, key_weight, config.norm_eps)
        self._sinks = None
        if arch.sinks:
            heads = Split.by_heads(config.heads, 1, load.shard)
            self._sinks = load.checkpoint.take(
                f"{name}.sinks", (heads.size,), (heads.held,)
            ).float()

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Rotation, batch: Batch, pool: Tensor
    ) -> Tensor:
        kernels, layer = self._kernels, self._pool_layer
        qkv = kernels.linear(x, self.qkv)
        queries = kernels.rotate_and_store(qkv, rotation, self.head_norm, batch, pool, layer)
        attended = kernels.attend(queries, batch, pool, layer, self._window_tokens, self._sinks)
        if self._gate is not None:
            attended = times_sigmoid(attended, kernels.linear(x, self._gate))
        return self.output.forward(attended, residual)


def _projections(
    config: ModelConfig, load: WeightLoader[Matrix], name: str
) -> tuple[Matrix, Matrix | None]:
    """This rank's matrix for queries, keys and values; and that for the gate, if any."""
    arch, dim = config.arch, config.head_dim
    turned = torch.tensor(paired_order(dim, arch.rotary_share))

    def read(projection: str, heads: int, head_rows: int, *parts: Tensor) -> list[_Rows]:
        """Each of `parts` lists the rows to take from every head."""
        module, rows = f"{name}.{projection}", Split.by_heads(heads, head_rows, load.shard)
        weight = load.weight(module, (rows.size, config.hidden_size), rows.held)
        bias = load.bias(module, rows.size, rows.held) if arch.qkv_bias else None
        firsts = torch.arange(0, rows.held_size, head_rows)[:, None]
        picks = [(firsts + part).flatten() for part in parts]
        return [_Rows(select_rows(weight, p), None if bias is None else bias[p]) for p in picks]

    def pack(*parts: _Rows) -> Matrix:
        biases = [part.bias for part in parts if part.bias is not None]
        weight = stack_rows([part.weight for part in parts])
        return load.kernels.pack(weight, torch.cat(biases) if biases else None)

    # A head's gate follows its query.
    query_rows = dim * (1 + arch.output_gate)
    queries, gate = read("q_proj", config.heads, query_rows, turned, torch.arange(dim, query_rows))
    keys = read("k_proj", config.kv_heads, dim, turned)
    values = read("v_proj", config.kv_heads, dim, torch.arange(dim))
    return pack(queries, *keys, *values), pack(gate) if arch.output_gate else None
