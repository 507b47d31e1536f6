"""What a ModelConfig knows of a model that transformers' code runs. It imports no transformers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from wire.errors import StartupError


class MatrixSize(NamedTuple):
    module: str
    weights: int
    # Into at most so many different parts, for as many ranks. 1 if every rank holds the whole.
    most_parts: int

    def held_weights(self, ranks: int) -> int:
        return math.ceil(self.weights / min(ranks, self.most_parts))


@dataclass(frozen=True)
class TransformersSummary:
    architecture: str
    # Covers config.json and transformers' version, whose code decides the bits of a page.
    identity: str
    layer_matrices: tuple[MatrixSize, ...]
    tables: tuple[MatrixSize, ...]  # embeddings, which are never quantised
    # torch's functions that it calls, whose rounding may depend on the batch.
    inexact_functions: tuple[str, ...]
    # A context of up to so many tokens may be asked for, with LongRoPE's long factors.
    long_positions: int | None = None
    native_refusal: str = ""  # if it is of a native family

    @property
    def notice(self) -> str:
        reason = f", since in the native one {self.native_refusal}" if self.native_refusal else ""
        notice = f"{self.architecture} runs on the transformers back end{reason}"
        if self.long_positions:
            notice += f". LongRoPE's long factors need --max-model-len, up to {self.long_positions}"
        return notice

    def module_weights(self, ranks: int) -> dict[str, int]:
        return {matrix.module: matrix.held_weights(ranks) for matrix in self.layer_matrices}

    def check_exact(self) -> None:
        if self.inexact_functions:
            raise StartupError(
                f"{self.architecture} needs --no-deterministic: it calls torch's "
                f"{', '.join(self.inexact_functions)}, whose rounding may depend on the batch"
            )
