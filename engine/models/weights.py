"""Turns one rank's part of a checkpoint's tensors into what the kernels take."""

from typing import Generic

import torch

from engine.kernels.interface import Kernels, Matrix
from engine.kernels.weight import Weight, stack_rows
from engine.model_loader.checkpoint import Checkpoint, RandomCheckpoint
from engine.models.parallel import RowParallel, Split, TokenTable
from engine.quantization.config import QuantizationConfig
from engine.tp.collectives import Collectives

_ALL = slice(None)


class WeightLoader(Generic[Matrix]):
    def __init__(
        self,
        checkpoint: Checkpoint | RandomCheckpoint,
        kernels: Kernels[Matrix],
        dtype: torch.dtype,
        collectives: Collectives,
        quantization: QuantizationConfig | None = None,
    ) -> None:
        self.quantization = quantization
        self.checkpoint = checkpoint
        self.kernels = kernels
        self.shard = collectives.shard
        self.dtype = dtype
        self.collectives = collectives

    def norm(self, name: str, size: int, offset: float = 0.0) -> torch.Tensor:
        return self.checkpoint.take(f"{name}.weight", (size,)).float() + offset

    def weight(
        self, name: str, shape: tuple[int, int], outputs: slice = _ALL, inputs: slice = _ALL
    ) -> Weight:
        """A part of a module's matrix, whose whole is `shape`: [outputs, inputs]."""
        return self.cast(self.checkpoint.take(f"{name}.weight", shape, (outputs, inputs)))

    def bias(self, name: str, size: int, outputs: slice = _ALL) -> torch.Tensor:
        return self.checkpoint.take(f"{name}.bias", (size,), (outputs,)).float()

    def inner_split(self, size: int) -> Split:
        """This rank's part of an MLP's inner dimension."""
        return Split.evenly(size, self.shard)

    def matrix(self, outputs: dict[str, Split], in_size: int, bias: bool) -> Matrix:
        """This rank's outputs of the named matrices, stacked so that one product serves all."""
        return self.kernels.pack(*self._stack(outputs, in_size, bias))

    def gated_matrix(self, outputs: dict[str, Split], in_size: int, bias: bool) -> Matrix:
        return self.kernels.pack_gated(*self._stack(outputs, in_size, bias))

    def row_parallel(
        self, name: str, out_size: int, inputs: Split, bias: bool
    ) -> RowParallel[Matrix]:
        weight = self.weight(name, (out_size, inputs.size), inputs=inputs.held)
        whole_bias = self.bias(name, out_size) if bias else None
        # The ranks' products are summed, so only one may add the bias.
        matrix = self.kernels.pack(weight, whole_bias if self.shard.rank == 0 else None)
        return RowParallel(self.kernels, self.collectives, matrix)

    def token_table(self, name: str, vocab_size: int, hidden_size: int) -> TokenTable[Matrix]:
        vocabulary = Split.evenly(vocab_size, self.shard)
        matrix = self.matrix({name: vocabulary}, hidden_size, bias=False)
        return TokenTable(self.kernels, self.collectives, matrix, vocabulary)

    def _stack(
        self, outputs: dict[str, Split], in_size: int, bias: bool
    ) -> tuple[Weight, torch.Tensor | None]:
        parts = outputs.items()
        weight = stack_rows([self.weight(name, (s.size, in_size), s.held) for name, s in parts])
        if not bias:
            return weight, None
        return weight, torch.cat([self.bias(name, split.size, split.held) for name, split in parts])

    def cast(self, weight: torch.Tensor) -> torch.Tensor:
        # CPU kernels widen weights as they read them, which is exact, so float32 arithmetic keeps
        # 16-bit weights as they are and reads half the bytes.
        return weight if self.dtype == torch.float32 else weight.to(self.dtype)
