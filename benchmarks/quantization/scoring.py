"""For reference.py: loads a model, scores tokens, and prints what that gave and took as JSON."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from engine.batch import BatchRow, Scoring
from engine.kernels.select import best_kernels
from engine.model_loader.config_file import read_config
from engine.model_loader.loader import LoadedModel
from engine.runner import CpuRunner
from kvstore.memory.page_ids import FULL
from wire.keys import pages_for
from wire.settings import Settings

DECODED_TOKENS = 16


class Scored(NamedTuple):
    logprobs: list[float]
    resident_bytes: int
    planned_bytes: int


def score(folder: Path, token_ids: list[int]) -> Scored:
    """Most tokens in one step, and the last ones singly, since those take other kernels."""
    kernels = best_kernels(len(os.sched_getaffinity(0)))
    settings, config = Settings(str(folder), dtype="float32"), read_config(folder)
    before_bytes = _unshared_bytes()
    model = LoadedModel(folder, settings, kernels, known_config=config)
    resident_bytes = _unshared_bytes() - before_bytes
    pages = range(pages_for(len(token_ids), settings.page_size))
    runner = CpuRunner(model, {FULL: torch.zeros(len(pages), *model.layout.page_shape)})
    logprobs: list[float] = []
    for stop in range(len(token_ids) - 1 - DECODED_TOKENS, len(token_ids)):
        start = len(logprobs)
        scoring = Scoring(token_ids[start + 1 : stop + 1], 0)
        row = BatchRow(token_ids[start:stop], start, pages, None, scoring=scoring)
        logprobs += [token.logprob for token in runner.launch([row])()]
    # A CPU keeps 16-bit weights as they are, whatever the type of its arithmetic.
    return Scored(logprobs, resident_bytes, config.weight_bytes(config.checkpoint_dtype))


def _unshared_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


if __name__ == "__main__":
    print(json.dumps(score(Path(sys.argv[1]), [int(token) for token in sys.argv[2:]])))
