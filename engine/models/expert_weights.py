"""Reads one rank's part of a layer's experts, one at a time, in each form that checkpoints have."""

from collections.abc import Iterator
from typing import Any

import torch

from engine.kernels.experts import Expert
from engine.model_loader.checkpoint import Checkpoint, RandomCheckpoint, Stack
from engine.models.experts_config import ExpertsConfig
from engine.models.mxfp4 import Mxfp4Stack
from engine.models.parallel import Split
from engine.models.weights import WeightLoader

_Source = Checkpoint | RandomCheckpoint
_ALL = slice(None)


def read_experts(
    load: WeightLoader[Any], name: str, config: ExpertsConfig, hidden_size: int
) -> Iterator[Expert]:
    checkpoint, shard, inner = load.checkpoint, load.shard, load.inner_split(config.inner_size)
    if config.clamped:
        experts = _interleaved(checkpoint, name, config.experts, hidden_size, inner)
        # The ranks' outputs are summed, so only one may add the last bias.
        experts = (e if shard.rank == 0 else e._replace(down_bias=None) for e in experts)
    else:
        read = _stacked if f"{name}.down_proj" in checkpoint else _separate
        matrices = ("up_proj",) if config.activation == "relu2" else ("gate_proj", "up_proj")
        experts = read(checkpoint, name, config.experts, hidden_size, inner, matrices)
    return (e._replace(gate_up=load.cast(e.gate_up), down=load.cast(e.down)) for e in experts)


def _separate(
    checkpoint: _Source,
    name: str,
    count: int,
    hidden_size: int,
    inner: Split,
    matrices: tuple[str, ...],
) -> Iterator[Expert]:
    """Qwen's published form: three matrices an expert."""
    take = checkpoint.take
    for index in range(count):
        gate_up = [
            take(f"{name}.{index}.{matrix}.weight", (inner.size, hidden_size), (inner.held,))
            for matrix in matrices
        ]
        down_name = f"{name}.{index}.down_proj.weight"
        down = take(down_name, (hidden_size, inner.size), (_ALL, inner.held))
        yield Expert(torch.cat(gate_up), down)


def _stacked(
    checkpoint: _Source,
    name: str,
    count: int,
    hidden_size: int,
    inner: Split,
    matrices: tuple[str, ...],
) -> Iterator[Expert]:
    """Qwen as transformers holds it in memory, and saves it with save_original_format=False."""
    stack, rows = "gate_up_proj" if len(matrices) == 2 else "up_proj", len(matrices) * inner.size
    gate_up = checkpoint.take_stack(f"{name}.{stack}", (count, rows, hidden_size))
    down = checkpoint.take_stack(f"{name}.down_proj", (count, hidden_size, inner.size))
    held_rows = [slice(at + inner.start, at + inner.stop) for at in range(0, rows, inner.size)]
    for index in range(count):
        halves = [gate_up(index, (rows,)) for rows in held_rows]
        yield Expert(torch.cat(halves), down(index, (_ALL, inner.held)))


def _interleaved(
    checkpoint: _Source, name: str, count: int, hidden_size: int, inner: Split
) -> Iterator[Expert]:
    """GPT-OSS, in which the gate's outputs alternate with those of the up projection."""
    gate_up = _matrices(checkpoint, f"{name}.gate_up_proj", count, 2 * inner.size, hidden_size)
    down = _matrices(checkpoint, f"{name}.down_proj", count, hidden_size, inner.size)
    gate_up_bias = checkpoint.take_stack(f"{name}.gate_up_proj_bias", (count, 2 * inner.size))
    down_bias = checkpoint.take_stack(f"{name}.down_proj_bias", (count, hidden_size))
    held_rows = slice(2 * inner.start, 2 * inner.stop)
    for index in range(count):
        yield Expert(
            _even_then_odd(gate_up(index, (held_rows, _ALL))),
            down(index, (_ALL, inner.held)),
            _even_then_odd(gate_up_bias(index, (held_rows,))).float(),
            down_bias(index, (_ALL,)).float(),
        )


def _matrices(checkpoint: _Source, name: str, count: int, out_size: int, in_size: int) -> Stack:
    """Read as [outputs, inputs], though GPT-OSS stores the transpose unless it is quantised."""
    if f"{name}_blocks" in checkpoint or f"{name}_scales" in checkpoint:
        return Mxfp4Stack(checkpoint, name, (count, out_size, in_size))
    transposed = checkpoint.take_stack(name, (count, in_size, out_size))
    return lambda index, part: transposed(index, part[::-1]).T.contiguous()


def _even_then_odd(rows: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows[0::2], rows[1::2]])
