"""Which devices the workers get."""

import dataclasses

import torch

from engine.models.config import ModelConfig
from wire.errors import StartupError
from wire.settings import Settings


def count_gpus(settings: Settings) -> int:
    """The GPUs to use; 0 means CPUs."""
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if settings.device == "cuda" and not gpus:
        if torch.version.cuda is None:
            cause = f"torch {torch.__version__} is built without CUDA; install a CUDA build"
        else:
            cause = "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        raise StartupError(f"--device cuda, but {cause}, or use --device cpu")
    return gpus


def with_dtype(settings: Settings, config: ModelConfig, gpus: int) -> Settings:
    """Settles `auto`. float32 leaves a GPU's tensor cores idle, so there it must be asked for."""
    if settings.dtype == "auto" and gpus and config.checkpoint_dtype == "float32":
        return dataclasses.replace(settings, dtype="bfloat16")
    return settings


def gpu_sharers(workers: int, gpus: int) -> list[int]:
    """For each worker in turn, how many share its GPU. They are spread as evenly as can be."""
    if not gpus:
        return [0] * workers
    on_each_gpu = [len(range(gpu, workers, gpus)) for gpu in range(gpus)]
    return [sharers for sharers in on_each_gpu for _ in range(sharers)]
