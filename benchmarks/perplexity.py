"""The perplexity with each type of KV, beside that of transformers in float32.

python -m benchmarks.perplexity [--model NAME] [--tokens N]
"""

import argparse
import math
import os
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.servers import DEFAULT_MODEL
from engine.batch import BatchRow, Scoring
from engine.kernels.select import best_kernels
from engine.model_loader.download import find_model
from engine.model_loader.loader import LoadedModel
from engine.runner import CpuRunner
from kvstore.memory.page_ids import FULL
from wire.keys import pages_for
from wire.settings import Settings

PASSAGE_TOKENS = 1024


def passages(folder: Path, tokens: int) -> list[list[int]]:
    """From Python's language reference, which is English prose that every install has."""
    text = "\n".join(topics[name] for name in sorted(topics))
    token_ids = AutoTokenizer.from_pretrained(folder).encode(text[: 8 * tokens], verbose=False)
    starts = range(0, tokens, PASSAGE_TOKENS)
    return [token_ids[start : min(start + PASSAGE_TOKENS, tokens)] for start in starts]


def perplexity(
    folder: Path, texts: list[list[int]], kv_cache_dtype: Literal["auto", "fp8"]
) -> float:
    settings = Settings(str(folder), kv_cache_dtype=kv_cache_dtype)
    model = LoadedModel(folder, settings, best_kernels(len(os.sched_getaffinity(0))))
    pages = range(pages_for(PASSAGE_TOKENS, model.layout.page_size))
    pool = torch.zeros(
        len(pages), *model.layout.page_shape, dtype=getattr(torch, model.layout.dtype)
    )
    runner, logprobs = CpuRunner(model, {FULL: pool}), []
    for token_ids in texts:
        row = BatchRow(token_ids, 0, pages, None, scoring=Scoring(token_ids[1:], 0))
        logprobs += [token.logprob for token in runner.launch([row])()]
    return math.exp(-statistics.fmean(logprobs))


@torch.inference_mode()
def reference_perplexity(folder: Path, texts: list[list[int]]) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses = [float(model(ids := torch.tensor([text]), labels=ids).loss) for text in texts]
    return math.exp(statistics.fmean(losses, [len(text) - 1 for text in texts]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one with full attention alone")
    parser.add_argument("--tokens", type=int, default=8 * PASSAGE_TOKENS)
    args = parser.parse_args()
    folder = find_model(args.model, with_weights=True)
    texts = passages(folder, args.tokens)
    reference, default = reference_perplexity(folder, texts), perplexity(folder, texts, "auto")
    print(f"float32 {reference:.4f}, default {default:.4f}: {default / reference - 1:+.3%}")
    fp8 = perplexity(folder, texts, "fp8")
    print(f"--kv-cache-dtype fp8 {fp8:.4f}: {fp8 / default - 1:+.3%} on the default")


if __name__ == "__main__":
    main()
