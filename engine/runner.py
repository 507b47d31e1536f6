"""Runs a model on rows of tokens. A runner knows pages, but nothing of requests or queues."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch

from engine.batch import Batch, BatchRow, adjustments_of, draws_of, scorings_of
from engine.model_loader.loader import LoadedModel
from engine.sampling.sampler import sample, score
from wire.sampling import SampledToken

# Returns once a step's KV is in the pool, with a token for each draw, and then those that rows
# have scored. Call it once. Only rank 0 samples, so on the other ranks the list is empty.
Wait = Callable[[], list[SampledToken]]


class Runner(Protocol):
    model: LoadedModel
    # Whether a step runs while its caller goes on. Then the next may be launched before the wait,
    # and its rows may end in a `previous_draw`. Such a row's `adjustment` may be a function,
    # called when this step is waited for or the next is launched, whichever comes first.
    overlaps: bool

    def launch(self, rows: Sequence[BatchRow]) -> Wait:
        """Returns at once, and keeps no reference to the rows' lists. Steps run in order.

        Every rank of a worker must launch the same rows, and wait for them, in the same order.
        """


class CpuRunner:
    """The caller's thread does the work, when it waits."""

    overlaps = False

    def __init__(self, model: LoadedModel, pools: Mapping[str, torch.Tensor]) -> None:
        """`pools` has one for each of the model's layouts."""
        self.model = model
        self._pools = pools

    def launch(self, rows: Sequence[BatchRow]) -> Wait:
        batch = Batch.of(rows, self.model.layout.page_size)
        last_tokens, draws = draws_of(rows)
        adjustments, scorings = adjustments_of(rows), list(scorings_of(rows))
        network = self.model.network

        def run() -> list[SampledToken]:
            with torch.inference_mode():
                hidden = network.forward(batch, self._pools)
                all_draw = len(draws) == hidden.shape[0]  # as in a decode step
                drawing = hidden if all_draw else hidden[last_tokens]
                logits = network.logits(drawing) if draws else None
                tokens = [] if logits is None else sample(logits, draws, adjustments)
                for places, scoring in scorings:
                    if (logits := network.logits(hidden[places])) is not None:
                        tokens += score(logits, scoring)
            return tokens

        return run
