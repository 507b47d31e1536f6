"""Times the forward pass on this machine's best kernels, beside the plain ones or beside the
transformers back end.

python -m benchmarks.forward [--model NAME] [--dtype TYPE] [--threads N] [--rounds N]
    [--against plain|transformers]
"""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.harness.servers import DEFAULT_MODEL
from engine.batch import BatchRow
from engine.kernels.interface import Kernels
from engine.kernels.plain import PlainKernels
from engine.kernels.select import best_kernels
from engine.model_loader.download import find_model
from engine.model_loader.loader import LoadedModel
from engine.runner import CpuRunner
from kvstore.memory.buffers import private_memory
from kvstore.memory.page_ids import STATE
from wire.keys import pages_for
from wire.sampling import SamplingParams
from wire.settings import Settings

PAGE_SIZE = 16
PROMPT_TOKENS = 1024
CHUNK_TOKENS = 512
STEPS = 16
STREAMS = 8
STREAM_PAGES = pages_for(PROMPT_TOKENS + STEPS, PAGE_SIZE)


def _row(stream: int, start_token: int, tokens: int, samples: bool = True) -> BatchRow:
    pages = list(range(stream, STREAMS * STREAM_PAGES, STREAMS))
    token_ids = [position % 256 for position in range(start_token, start_token + tokens)]
    return BatchRow(token_ids, start_token, pages, SamplingParams() if samples else None)


def _in_every_pool(row: BatchRow) -> BatchRow:
    stream = row.pages[0]
    return dataclasses.replace(row, window_pages=row.pages, state_pages=(stream, stream))


# Each is a list of steps. They start from zeroed pages, which cost as much as any others.
WORKLOADS = {
    "prefill 1k": [
        [_row(0, start, CHUNK_TOKENS, samples=start + CHUNK_TOKENS == PROMPT_TOKENS)]
        for start in range(0, PROMPT_TOKENS, CHUNK_TOKENS)
    ],
    "batch 1": [[_row(0, 64 + step, 1)] for step in range(STEPS)],
    "batch 8 at 1k": [
        [_row(stream, PROMPT_TOKENS + step, 1) for stream in range(STREAMS)]
        for step in range(STEPS)
    ],
}


class Contender(NamedTuple):
    name: str
    runner: CpuRunner
    torch_threads: int

    def tokens_per_s(self, steps: list[list[BatchRow]]) -> float:
        torch.set_num_threads(self.torch_threads)
        if len(self.runner.model.layouts) > 1:
            steps = [[_in_every_pool(row) for row in rows] for rows in steps]
        start_s = time.perf_counter()
        for rows in steps:
            self.runner.launch(rows)()
        elapsed_s = time.perf_counter() - start_s
        return sum(len(row.token_ids) for rows in steps for row in rows) / elapsed_s


def _load(folder: Path, kernels: Kernels[Any], settings: Settings) -> Contender:
    model = LoadedModel(folder, settings, kernels)
    pools = {}
    for component, layout in model.layouts.items():
        if layout.page_bytes:
            pages = STREAMS if component == STATE else STREAMS * STREAM_PAGES
            memory = private_memory(pages * layout.page_bytes)
            pool = torch.frombuffer(memory, dtype=getattr(torch, layout.dtype))
            pools[component] = pool.view(pages, *layout.page_shape).zero_()
    return Contender(type(kernels).__name__, CpuRunner(model, pools), torch.get_num_threads())


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the forward pass's tokens a second.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", default="plain", choices=["plain", "transformers"])
    args = parser.parse_args()

    settings = Settings(args.model, dtype=args.dtype, page_size=PAGE_SIZE)
    folder = find_model(args.model, with_weights=True)
    kernels = best_kernels(args.threads)
    best = _load(folder, kernels, settings)
    if args.against == "plain":
        torch.set_num_threads(args.threads)
        other = _load(folder, PlainKernels(), settings)
    else:
        forced = dataclasses.replace(settings, model_impl="transformers")
        other = _load(folder, kernels, forced)._replace(name="transformers")

    print(f"tokens/s, best of {args.rounds}, {args.dtype}, {args.threads} threads")
    print(f"{'':16}{best.name:>16}{other.name:>16}{'ratio':>8}")
    for name, steps in WORKLOADS.items():
        # In turns, so that a noisy neighbour slows both alike.
        rounds = [(best.tokens_per_s(steps), other.tokens_per_s(steps)) for _ in range(args.rounds)]
        ours, theirs = (max(rates) for rates in zip(*rounds, strict=True))
        print(f"{name:16}{ours:16.0f}{theirs:16.0f}{theirs / ours:8.2f}")


if __name__ == "__main__":
    main()
