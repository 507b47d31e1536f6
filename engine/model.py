"""A loaded model: its weights on a device, and what identifies its pages."""

from pathlib import Path
from typing import Any

import torch

from engine.checkpoint import Checkpoint, RandomCheckpoint
from engine.kernels.interface import Kernels
from engine.models.config import read_config
from engine.models.llama import Llama
from engine.models.weights import WeightLoader
from wire.keys import chain_seed
from wire.settings import Settings

CPU = torch.device("cpu")


class Model:
    def __init__(
        self, folder: Path, settings: Settings, kernels: Kernels[Any], device: torch.device = CPU
    ) -> None:
        self.config = read_config(folder)
        self.layout = self.config.page_layout(settings.page_size, settings.dtype)
        self.dtype: torch.dtype = getattr(torch, self.layout.dtype)
        self.max_model_len = settings.max_model_len or self.config.max_positions
        checkpoint = (
            RandomCheckpoint(self.dtype, device)
            if settings.load_format == "dummy"
            else Checkpoint(folder, device)
        )
        self.network = Llama(self.config, WeightLoader(checkpoint, kernels, self.dtype))
        checkpoint.check_all_taken()
        self.chain_seed = chain_seed(
            checkpoint.digest(), self.config.identity(), self.layout.dtype, settings.page_size
        )

    def view_pages(self, memory: object) -> torch.Tensor:
        """A buffer of host memory, as a pool."""
        return torch.frombuffer(memory, dtype=self.dtype).view(-1, *self.layout.page_shape)
