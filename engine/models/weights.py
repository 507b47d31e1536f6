"""Turns a checkpoint's tensors into what the kernels take."""

from typing import Generic

import torch

from engine.checkpoint import Checkpoint, RandomCheckpoint
from engine.kernels.interface import Kernels, Matrix


class WeightLoader(Generic[Matrix]):
    def __init__(
        self,
        checkpoint: Checkpoint | RandomCheckpoint,
        kernels: Kernels[Matrix],
        dtype: torch.dtype,
    ) -> None:
        self.checkpoint = checkpoint
        self.kernels = kernels
        self._dtype = dtype

    def norm(self, name: str, size: int) -> torch.Tensor:
        return self.checkpoint.take(f"{name}.weight", size).float()

    def matrix(self, out_sizes: dict[str, int], in_size: int, bias: bool = False) -> Matrix:
        """One matrix from the named ones, stacked, so that one product serves them all."""
        return self.kernels.pack(*self._stack(out_sizes, in_size, bias))

    def gated_matrix(self, out_sizes: dict[str, int], in_size: int, bias: bool) -> Matrix:
        return self.kernels.pack_gated(*self._stack(out_sizes, in_size, bias))

    def _stack(
        self, out_sizes: dict[str, int], in_size: int, bias: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        take = self.checkpoint.take
        weight = torch.cat([take(f"{name}.weight", n, in_size) for name, n in out_sizes.items()])
        # CPU kernels widen weights as they read them, which is exact, so float32 arithmetic keeps
        # 16-bit weights as they are and reads half the bytes.
        if self._dtype != torch.float32:
            weight = weight.to(self._dtype)
        if not bias:
            return weight, None
        return weight, torch.cat([take(f"{name}.bias", n) for name, n in out_sizes.items()]).float()
