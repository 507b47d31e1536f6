"""One recurrent layer's delta rule at Qwen3-Next's sizes, compiled and in plain torch.

python -m benchmarks.layers.delta_rule [--threads N]

The compiled kernel folds token by token, and torch folds a prompt in blocks by matrix products.
They take turns, and torch has one thread. The limit is the time to do the arithmetic or to move
each state in and out at the speed of reads, whichever is longer.
"""

import argparse
import math
import statistics
import time

import torch
from transformers import Qwen3NextConfig

from benchmarks.harness.limits import measure_limits
from engine.batch import Batch, BatchRow
from engine.kernels.delta import DeltaKernels, DeltaWeights, PlainDelta
from engine.kernels.select import best_kernels
from engine.models.delta_net import DeltaNetConfig
from kvstore.memory.buffers import private_memory

# Rows, and the tokens of each.
STEPS = {"A prompt of 512 tokens": (1, 512), "One stream": (1, 1), "Eight streams": (8, 1)}
RUNS = 30
# A token multiplies each element of a matrix by the decay, and takes it through three FMAs.
ELEMENT_FLOPS = 7


def _median_ms(config: DeltaNetConfig, rows: int, tokens: int, *rules: DeltaKernels) -> list[float]:
    head, heads = config.head, config.key_heads
    weights = DeltaWeights(
        head,
        conv=torch.randn(heads, head.conv_tokens, head.channels),
        decay_rate=torch.rand(heads, head.group),
        step_bias=torch.randn(heads, head.group),
        norm=torch.ones(head.value_dim),
        norm_eps=1e-6,
    )
    # A layer for each turn, so that no state is in the CPU's caches already.
    shape = (rows, heads, RUNS * len(rules), head.floats)
    memory = private_memory(math.prod(shape) * torch.float32.itemsize)
    pool = torch.frombuffer(memory, dtype=torch.float32).view(shape)
    pool[:] = torch.randn(head.floats)
    batch = Batch.of(
        [BatchRow([0] * tokens, 0, [0], None, (), (i, i)) for i in range(rows)], tokens
    )
    projected = torch.randn(rows * tokens, heads * head.projected_channels)
    times_ms = []
    for layer, rule in enumerate(rules * RUNS):
        started_s = time.perf_counter()
        rule.mix(projected, weights, batch, pool, layer)
        times_ms.append(1000 * (time.perf_counter() - started_s))
    return [statistics.median(times_ms[turn :: len(rules)]) for turn in range(len(rules))]


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the time of one layer's delta rule.")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    threads = parser.parse_args().threads
    config, compiled = DeltaNetConfig.from_hf(Qwen3NextConfig()), best_kernels(threads).delta
    limits = measure_limits(threads)
    print("| Step | Compiled, ms | Of the limit | torch, ms |\n|---|---|---|---|")
    for step, (rows, tokens) in STEPS.items():
        ours_ms, plain_ms = _median_ms(config, rows, tokens, compiled, PlainDelta())
        states = rows * config.key_heads
        flops = ELEMENT_FLOPS * states * tokens * config.head.matrix_floats
        moved_bytes = 2 * states * config.head.floats * torch.float32.itemsize
        share = 1000 * limits.overlapped_s(flops, moved_bytes) / ours_ms
        print(f"| {step} | {ours_ms:.2f} | {share:.0%} | {plain_ms:.2f} |")


if __name__ == "__main__":
    main()
