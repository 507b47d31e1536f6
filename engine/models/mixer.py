"""A mixer is the part of a layer that mixes a sequence's tokens: attention, or a recurrence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from engine.batch import Batch
from engine.kernels.interface import Rotation
from engine.models.weights import WeightLoader
from kvstore.memory.layout import StateLayout


@dataclass(slots=True)
class ForwardContext:
    """What a step gives all its layers. The mappings are by component of the cache."""

    batches: Mapping[str, Batch]
    pools: Mapping[str, Tensor]
    rotations: Mapping[str, Rotation]
    # [tokens, layers, size], in a model that embeds each token for every layer.
    layer_inputs: Tensor | None = None
    # The positions that the last indexer picked, for the layers after it that have none.
    selected: Tensor | None = None


class Mixer(Protocol):
    def forward(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        """Its output plus `residual`, which it may overwrite."""


class RecurrentConfig(Protocol):
    """Describes a mixer that keeps a state of fixed size in place of KV."""

    def state_layout(self, layers: int) -> StateLayout:
        """The whole model's, given its recurrent layers."""

    def fits(self, ranks: int) -> bool:
        """Whether each rank gets equally many of the state's heads, or a copy of one."""

    def module_weights(self, hidden_size: int, ranks: int) -> dict[str, int]:
        """In one layer's matrices, by module, on the rank that holds the most."""

    def build(
        self, hidden_size: int, norm_eps: float, load: WeightLoader[Any], name: str, layer: int
    ) -> Mixer:
        """`layer` counts the recurrent layers alone."""
