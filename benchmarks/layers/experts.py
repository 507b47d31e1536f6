"""One layer's experts at the sizes of published models, with random bfloat16 weights and routes.

python -m benchmarks.layers.experts [--threads N]

The limit is the time to read each chosen expert once or to do the arithmetic, whichever is longer.
"""

import argparse
import itertools
import statistics
import time
from typing import Any, NamedTuple

import torch

from benchmarks.harness.limits import Limits, measure_limits
from engine.kernels.experts import ClampedGlu, Expert, ExpertKernels
from engine.kernels.select import best_kernels


class Shape(NamedTuple):
    hidden_size: int
    inner_size: int
    experts: int
    experts_per_token: int
    clamped: ClampedGlu | None = None

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden_size * self.inner_size


SHAPES = {
    "Qwen3-30B-A3B": Shape(2048, 768, 128, 8),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4, ClampedGlu(1.702, 7.0)),
    "Qwen3-Next": Shape(2048, 512, 512, 10),
}
RUNS_BY_TOKENS = {1: 51, 8: 15, 512: 3}


def random_bank(kernels: ExpertKernels[Any], shape: Shape) -> Any:
    """Each expert is a copy of one, in memory of its own."""
    hidden, inner = shape.hidden_size, shape.inner_size
    gate_up, down = torch.randn(2 * inner, hidden), torch.randn(hidden, inner)
    biases = (torch.randn(2 * inner), torch.randn(hidden)) if shape.clamped else ()
    expert = Expert((gate_up / hidden**0.5).bfloat16(), (down / inner**0.5).bfloat16(), *biases)
    return kernels.pack(
        itertools.repeat(expert, shape.experts), shape.experts, shape.clamped or "silu"
    )


def timed_step(
    kernels: ExpertKernels[Any], shape: Shape, bank: Any, tokens: int, limits: Limits
) -> tuple[float, float]:
    """Its seconds, and the share of the limit that it reached."""
    x, logits = torch.randn(tokens, shape.hidden_size), torch.randn(tokens, shape.experts)
    started_s = time.perf_counter()
    chosen, shares = kernels.route(logits, shape.experts_per_token, True)
    kernels.mix(x, bank, chosen, shares)
    elapsed_s = time.perf_counter() - started_s
    flops = 2 * chosen.numel() * shape.expert_weights
    read_bytes = 2 * len(chosen.unique()) * shape.expert_weights
    return elapsed_s, limits.overlapped_s(flops, read_bytes) / elapsed_s


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the time of one layer's experts.")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    threads = parser.parse_args().threads
    print("| Model | Tokens | Median, ms | Of the limit |\n|---|---|---|---|")
    for model, shape in SHAPES.items():
        kernels = best_kernels(threads).experts
        bank = random_bank(kernels, shape)
        for tokens, runs in RUNS_BY_TOKENS.items():
            # A shared machine's speed drifts, so each row has limits of its own.
            limits = measure_limits(threads)
            steps = [timed_step(kernels, shape, bank, tokens, limits) for _ in range(runs)]
            elapsed_s, share = map(statistics.median, zip(*steps, strict=True))
            print(f"| {model} | {tokens} | {1000 * elapsed_s:.1f} | {share:.0%} |", flush=True)
        del bank


if __name__ == "__main__":
    main()
