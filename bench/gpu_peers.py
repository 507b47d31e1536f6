"""What the GPU benchmark is measured against: the card's ceilings, and transformers."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from engine.cuda.gpu import Gpu


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops: float


def median_s(gpu: Gpu, work: Callable[[], object], repeats: int = 1) -> float:
    """The time of `work`, queued `repeats` times over: the median of five, after a warm-up."""
    times_s = []
    for _ in range(6):
        gpu.download([])()
        started_s = time.perf_counter()
        for _ in range(repeats):
            work()
        gpu.download([])()
        times_s.append((time.perf_counter() - started_s) / repeats)
    return statistics.median(times_s[1:])


def measure_ceilings(gpu: Gpu, dtype: torch.dtype, matrix_size: int) -> Ceilings:
    # Random, because a card multiplies zeros faster.
    a, b, out = torch.randn(3, matrix_size, matrix_size, dtype=dtype, device=gpu.device)
    matmul_s = median_s(gpu, lambda: torch.mm(a, b, out=out), repeats=20)
    source = a.repeat(8, 1)  # far larger than any cache
    target = torch.empty_like(source)
    copy_s = median_s(gpu, lambda: target.copy_(source), repeats=20)
    return Ceilings(2 * source.nbytes / copy_s, 2 * matrix_size**3 / matmul_s)


class Transformers:
    """Its eager model with SDPA attention and its default cache, on random weights."""

    def __init__(self, gpu: Gpu, config: Any) -> None:
        self._gpu = gpu
        self._config = config
        with gpu.device:
            self._model: Any = transformers.AutoModelForCausalLM.from_config(config).eval()

    @torch.no_grad()
    def step_s(self, rows: int, cached_tokens: int, new_tokens: int) -> float:
        config, device = self._config, self._gpu.device
        token_ids = torch.randint(config.vocab_size, (rows, new_tokens), device=device)
        if not cached_tokens:
            return median_s(self._gpu, lambda: self._model(token_ids, logits_to_keep=1))
        cache = transformers.DynamicCache(config=config)
        shape = (2, rows, config.num_key_value_heads, cached_tokens, config.head_dim)
        for layer in range(config.num_hidden_layers):
            keys, values = torch.randn(shape, dtype=config.dtype, device=device)
            cache.update(keys, values, layer)

        def step() -> None:
            self._model(token_ids, None, None, cache)  # releases name that argument differently
            # Otherwise each step would have a new length, for which cuDNN builds a new plan.
            cache.crop(-new_tokens)

        return median_s(self._gpu, step, repeats=3)
