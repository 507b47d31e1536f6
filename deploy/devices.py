"""Whether the workers run on GPUs, and what follows from that."""

import dataclasses

import torch

from engine.models.config import ModelConfig
from wire.errors import StartupError
from wire.settings import Settings


def count_gpus(settings: Settings) -> int:
    """The GPUs of this host to use; 0 means CPUs."""
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if settings.device == "cuda" and not gpus:
        if torch.version.cuda is None:
            cause = f"torch {torch.__version__} is built without CUDA; install a CUDA build"
        else:
            cause = "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        raise StartupError(f"--device cuda, but {cause}, or use --device cpu")
    return gpus


def with_dtype(settings: Settings, config: ModelConfig, on_gpus: bool) -> Settings:
    """Settles `auto`. float32 leaves a GPU's tensor cores idle, so there it must be asked for."""
    if settings.dtype == "auto" and on_gpus and config.checkpoint_dtype == "float32":
        return dataclasses.replace(settings, dtype="bfloat16")
    return settings
