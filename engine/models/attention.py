"""A layer's attention, over its whole context or over a window."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from engine.kernels.interface import HeadNorm, Matrix, Rotation
from engine.kernels.plain import rotate
from engine.kernels.sigmoid import times_sigmoid
from engine.kernels.weight import Weight, select_rows
from engine.models.config import ModelConfig
from engine.models.key_bias import bias_table, is_large
from engine.models.mixer import ForwardContext
from engine.models.parallel import Split
from engine.models.rope import paired_order
from engine.models.weights import WeightLoader
from kvstore.memory.page_ids import FULL


class _Rows(NamedTuple):
    weight: Weight
    bias: Tensor | None


class Attention(Generic[Matrix]):
    def __init__(
        self, config: ModelConfig, load: WeightLoader[Matrix], name: str, layer: int
    ) -> None:
        arch, self._component = config.arch, config.layer_components[layer]
        _, dim = config.kv_shape(self._component)
        self._kernels = load.kernels
        self._pool_layer = config.pool_layer(layer)
        self._window_tokens = arch.window_tokens if layer in arch.window_layers else None
        self._shares_kv = layer in arch.kv_sharing_layers
        if self._shares_kv:
            # Published checkpoints hold them all the same.
            for unused in ("k_proj", "v_proj", "k_norm"):
                load.checkpoint.skip(f"{name}.{unused}.")

        stored_bias, self.key_bias = _key_biases(config, load, name, layer)
        self.qkv, self._gate = _projections(config, load, name, layer, stored_bias)
        attended = Split.by_heads(config.heads, dim, load.shard)
        self.output = load.row_parallel(
            f"{name}.o_proj", config.hidden_size, attended, arch.output_bias
        )
        self.head_norm = None
        if arch.head_norm:
            order = paired_order(dim, arch.rotary_share)
            query_weight = key_weight = load.norm(f"{name}.q_norm", dim, arch.norm_offset)[order]
            if not self._shares_kv:
                key_weight = load.norm(f"{name}.k_norm", dim, arch.norm_offset)[order]
            query_scale = dim**0.5 if arch.unscaled_scores else arch.query_scale
            self.head_norm = HeadNorm(query_weight * query_scale, key_weight, config.norm_eps)
        self._eps = config.norm_eps
        self._value_norm = None
        if arch.value_norm:
            self._value_norm = torch.ones(dim, device=load.checkpoint.device)
        self._sinks = None
        if arch.sinks:
            heads = Split.by_heads(config.heads, 1, load.shard)
            self._sinks = load.checkpoint.take(
                f"{name}.sinks", (heads.size,), (heads.held,)
            ).float()

    def forward(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        kernels, layer, component = self._kernels, self._pool_layer, self._component
        batch, pool = context.batches[component], context.pools[component]
        qkv, rotation = kernels.linear(x, self.qkv), context.rotations[component]
        if self._shares_kv:
            queries = self._rotate_alone(qkv, rotation)
        else:
            if self._value_norm is not None:
                values = qkv[:, -pool.shape[1] * len(self._value_norm) :]
                by_head = values.contiguous().view(-1, len(self._value_norm))
                values[:] = kernels.rms_norm(by_head, self._value_norm, self._eps).view_as(values)
            queries = kernels.rotate_and_store(qkv, rotation, self.head_norm, batch, pool, layer)
        attended = kernels.attend(
            queries,
            batch,
            pool,
            layer,
            self._window_tokens,
            self._sinks,
            None,
            False,
            self.key_bias,
        )
        if self._gate is not None:
            attended = times_sigmoid(attended, kernels.linear(x, self._gate))
        return self.output.forward(attended, residual)

    def _rotate_alone(self, queries: Tensor, rotation: Rotation) -> Tensor:
        """What `rotate_and_store` does to queries, for a layer that stores nothing."""
        assert self.head_norm
        weight = self.head_norm.query_weight
        normed = self._kernels.rms_norm(queries.view(-1, len(weight)), weight, self._eps)
        return rotate(normed.view(len(queries), -1, len(weight)), rotation).flatten(1)


def _key_biases(
    config: ModelConfig, load: WeightLoader[Matrix], name: str, layer: int
) -> tuple[Tensor | None, Tensor | None]:
    """This rank's bias for projecting keys, and any table that attention adds in its stead."""
    arch, component = config.arch, config.layer_components[layer]
    if not arch.qkv_bias or layer in arch.kv_sharing_layers:
        return None, None
    kv_heads, dim = config.kv_shape(component)
    whole = load.bias(f"{name}.k_proj", kv_heads * dim)
    own = whole[Split.by_heads(kv_heads, dim, load.shard).held]
    # A norm takes the key with its bias.
    if not load.fp8_context_tokens or arch.head_norm or not is_large(whole.view(-1, dim)):
        return own, None
    turned = own.view(-1, dim)[:, paired_order(dim, arch.rotary_share)]
    table = bias_table(turned, config.ropes[component], load.fp8_context_tokens, load.dtype)
    return torch.zeros_like(own), table


def _projections(
    config: ModelConfig, load: WeightLoader[Matrix], name: str, layer: int, key_bias: Tensor | None
) -> tuple[Matrix, Matrix | None]:
    """This rank's matrix for queries, keys and values; and that for the gate, if any."""
    arch, component = config.arch, config.layer_components[layer]
    kv_heads, dim = config.kv_shape(component)
    turned, in_order = torch.tensor(paired_order(dim, arch.rotary_share)), torch.arange(dim)

    def read(projection: str, heads: int, head_rows: int, *parts: Tensor) -> list[_Rows]:
        """Each of `parts` lists the rows to take from every head."""
        module, rows = f"{name}.{projection}", Split.by_heads(heads, head_rows, load.shard)
        weight = load.weight(module, (rows.size, config.hidden_size), rows.held)
        bias = key_bias if projection == "k_proj" else None
        if arch.qkv_bias and projection != "k_proj":
            bias = load.bias(module, rows.size, rows.held)
        firsts = torch.arange(0, rows.held_size, head_rows)[:, None]
        picks = [(firsts + part).flatten() for part in parts]
        return [_Rows(select_rows(weight, p), None if bias is None else bias[p]) for p in picks]

    def pack(*parts: _Rows) -> Matrix:
        biases = [part.bias for part in parts if part.bias is not None]
        weight = load.stack([part.weight for part in parts])
        return load.kernels.pack(weight, torch.cat(biases) if biases else None)

    # A head's gate follows its query.
    query_rows = dim * (1 + arch.output_gate)
    queries, gate = read("q_proj", config.heads, query_rows, turned, torch.arange(dim, query_rows))
    if layer in arch.kv_sharing_layers:
        kv = []
    elif arch.keys_as_values and component == FULL:
        kv = read("k_proj", kv_heads, dim, turned, in_order)
    else:
        kv = read("k_proj", kv_heads, dim, turned) + read("v_proj", kv_heads, dim, in_order)
    return pack(queries, *kv), pack(gate) if arch.output_gate else None
