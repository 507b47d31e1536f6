"""Compares one checkpoint on the transformers back end with plain transformers."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.batch import Batch, BatchRow
from engine.model_loader.config_file import read_hf_config
from engine.model_loader.loader import LoadedModel
from engine.transformers_backend.skeleton import EAGER, model_class
from wire.keys import pages_for

PAGE_SIZE = 16
MOST_LOGPROB_ERROR = 1e-3
# Longer than the tiny models' windows, and than the prompt of the check at start-up.
_LENGTHS = (83, 45)
_SEQUENCE_PAGES = pages_for(max(_LENGTHS), PAGE_SIZE)
# Each step's tokens, by sequence. A step after a sequence's first has only the cache to go by.
_COLD = ({0: 83}, {1: 45})
_CACHED = ({0: 32, 1: 1}, {1: 7, 0: 1}, {0: 1}, {0: 46, 1: 35}, {1: 1, 0: 1}, {0: 2, 1: 1})


def reference_of(folder: Path) -> Any:
    load = model_class(read_hf_config(folder)).from_pretrained
    return load(folder, dtype=torch.float32, **EAGER).eval()


@torch.inference_mode()
def compare(model: LoadedModel, reference: Any) -> tuple[float, bool] | None:
    """The largest error of a logprob, cold or cached, and whether those two are the same bits.

    A worker's ranks call it together, and all but the first get None.
    """
    rng = random.Random(0)
    sequences = [rng.choices(range(3, model.config.vocab_size), k=n) for n in _LENGTHS]
    cold, cached = (_logprobs(model, sequences, steps) for steps in (_COLD, _CACHED))
    if cold is None or cached is None:
        return None
    first, second = (torch.tensor([ids]) for ids in sequences)
    logits = [reference(input_ids=first, use_cache=False).logits, *_as_generated(reference, second)]
    expected = torch.cat(logits, 1)[0].log_softmax(1)
    errors = torch.stack([cold, cached]).sub(expected).abs().masked_fill(expected < -1e4, 0)
    return errors.max().item(), torch.equal(cold, cached)


def _as_generated(reference: Any, token_ids: Tensor) -> Iterator[Tensor]:
    """Through transformers' own cache, in which a model may keep more than keys and values."""
    cache = None
    for chunk in token_ids.split([token_ids.shape[1] - 2, 1, 1], dim=1):
        output = reference(input_ids=chunk, cache=cache, use_cache=True)
        cache = output.cache
        yield output.logits


def _logprobs(
    model: LoadedModel, sequences: list[list[int]], steps: Sequence[dict[int, int]]
) -> Tensor | None:
    pools = {
        name: torch.full((len(sequences) * _SEQUENCE_PAGES, *layout.page_shape), torch.nan)
        for name, layout in model.layouts.items()
    }
    computed, logits = [0] * len(sequences), [list[Tensor]() for _ in sequences]
    for step in steps:
        rows = []
        for index, tokens in step.items():
            start, pages = computed[index], range(index, len(pools["full"]), len(sequences))
            token_ids = sequences[index][start : start + tokens]
            rows.append(BatchRow(token_ids, start, pages, None, pages))
            computed[index] += tokens
        made = model.network.logits(model.network.forward(Batch.of(rows, PAGE_SIZE), pools))
        if made is not None:
            for index, part in zip(step, made.split(list(step.values())), strict=True):
                logits[index].append(part)
    if model.shard.rank:
        return None
    return torch.cat([part for parts in logits for part in parts]).log_softmax(1)
