"""Runs a model on rows of tokens. It knows pages, but nothing of requests or queues."""

import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from engine.batch import Batch, Row
from engine.checkpoint import Checkpoint
from engine.kernels.interface import Kernels
from engine.models.config import read_config
from engine.models.llama import Llama
from engine.models.weights import WeightLoader
from engine.sampler import sample
from wire.keys import chain_seed
from wire.sampling import Token


class Runner:
    def __init__(self, folder: Path, kernels: Kernels[Any], dtype: str, page_size: int) -> None:
        self.config = read_config(folder)
        self.layout = self.config.page_layout(page_size, dtype)
        checkpoint = Checkpoint(folder)
        self._model = Llama(self.config, WeightLoader(checkpoint, kernels, self.layout.dtype))
        checkpoint.check_all_taken()
        self.chain_seed = chain_seed(
            checkpoint.digest(), self.config.identity(), self.layout.dtype, page_size
        )

    def view_pool(self, memory: mmap.mmap) -> torch.Tensor:
        flat = torch.frombuffer(memory, dtype=getattr(torch, self.layout.dtype))
        return flat.view(-1, *self.layout.page_shape)

    @torch.inference_mode()
    def run(self, rows: Sequence[Row], pool: torch.Tensor) -> list[Token]:
        """Computes the rows' KV into `pool`, and draws a token for each row that samples."""
        batch = Batch.of(rows, self.layout.page_size)
        hidden = self._model.forward(batch, pool)
        last_tokens, draws = [], []
        for row, end in zip(rows, batch.row_starts[1:].tolist(), strict=True):
            if row.sampling is not None:
                last_tokens.append(end - 1)
                draws.append((row.sampling, row.end_token))
        return sample(self._model.logits(hidden[last_tokens]), draws) if draws else []
