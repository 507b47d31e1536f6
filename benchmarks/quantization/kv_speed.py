"""Times decoding over long contexts with FP8 KV, beside the default type.

python -m benchmarks.quantization.kv_speed [--model NAME] [--threads N] [--rounds N]
"""

import argparse
import time
from pathlib import Path

import torch

from benchmarks.harness.servers import DEFAULT_MODEL
from engine.batch import BatchRow
from engine.kernels.compiled import runnable_modules
from engine.kernels.native import NativeKernels
from engine.model_loader.download import find_model
from engine.model_loader.loader import LoadedModel
from engine.runner import CpuRunner
from kvstore.memory.buffers import private_memory
from kvstore.memory.page_ids import FULL
from wire.keys import pages_for
from wire.sampling import SamplingParams
from wire.settings import Settings

PAGE_SIZE = 16
CONTEXT_TOKENS = 8000
STREAM_COUNTS = (1, 8)
STEPS = 4
POOL_PAGES = max(STREAM_COUNTS) * pages_for(CONTEXT_TOKENS + STEPS, PAGE_SIZE)


def _runner(folder: Path, settings: Settings, kernels: NativeKernels) -> CpuRunner:
    """Its pool is full of random KV, which costs as much to read as a prompt's."""
    model = LoadedModel(folder, settings, kernels)
    layout = model.layout
    memory = private_memory(POOL_PAGES * layout.page_bytes)
    pool = torch.frombuffer(memory, dtype=getattr(torch, layout.dtype)).view(-1, *layout.page_shape)
    pool[:] = torch.randn(layout.page_shape).to(pool.dtype)
    return CpuRunner(model, {FULL: pool})


def _tokens_per_s(runner: CpuRunner, streams: int) -> float:
    tables = [list(range(stream, POOL_PAGES, max(STREAM_COUNTS))) for stream in range(streams)]
    start_s = time.perf_counter()
    for position in range(CONTEXT_TOKENS, CONTEXT_TOKENS + STEPS):
        runner.launch([BatchRow([0], position, pages, SamplingParams()) for pages in tables])()
    return streams * STEPS / (time.perf_counter() - start_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one with full attention alone")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    folder = find_model(args.model, with_weights=True)
    torch.set_num_threads(1)  # or its idle threads would spin against the kernels'
    print(f"tokens/s at {CONTEXT_TOKENS} tokens, best of {args.rounds}, {args.threads} threads")
    for module in runnable_modules():
        kernels = NativeKernels(module, args.threads)
        runners = [
            _runner(folder, Settings(args.model, page_size=PAGE_SIZE, kv_cache_dtype=kv), kernels)
            for kv in ("auto", "fp8")
        ]
        for streams in STREAM_COUNTS:
            # In turns, so that a noisy neighbour slows both alike.
            rounds = [[_tokens_per_s(r, streams) for r in runners] for _ in range(args.rounds)]
            default, fp8 = map(max, zip(*rounds, strict=True))
            rates = f"default {default:.1f}, fp8 {fp8:.1f} ({fp8 / default:.2f}x)"
            print(f"{module.__name__}, {streams} streams: {rates}")


if __name__ == "__main__":
    main()
