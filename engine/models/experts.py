"""A mixture of experts, in place of a layer's MLP.

Every rank routes every token, and holds a part of each expert's inner dimension. So the ranks have
equal work whichever experts are chosen, and meet once a layer, as they do for an MLP.
"""

from typing import Any, Generic

from torch import Tensor

from engine.kernels.experts import ExpertKernels
from engine.kernels.interface import Matrix
from engine.kernels.sigmoid import times_sigmoid
from engine.models.expert_weights import read_experts
from engine.models.experts_config import ExpertsConfig
from engine.models.parallel import Split
from engine.models.weights import WeightLoader


class Experts(Generic[Matrix]):
    def __init__(
        self,
        config: ExpertsConfig,
        hidden_size: int,
        load: WeightLoader[Matrix],
        name: str,
        kernels: ExpertKernels[Any],
    ) -> None:
        self._config = config
        self._kernels = load.kernels
        self._expert_kernels = kernels
        self._collectives = load.collectives
        gpt_oss = config.clamped is not None
        router = f"{name}.router" if gpt_oss else f"{name}.gate"
        self._router = load.matrix({router: _whole(config.experts)}, hidden_size, bias=gpt_oss)
        experts = read_experts(load, f"{name}.experts", config, hidden_size)
        self._bank = kernels.pack(experts, config.experts, config.clamped or config.activation)
        self._shared = None
        if config.shared_inner_size:
            self._shared = _SharedExpert(config.shared_inner_size, hidden_size, load, name)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        config, kernels = self._config, self._expert_kernels
        logits = self._kernels.linear(x, self._router)
        routing = kernels.route(logits, config.experts_per_token, config.normalised)
        part = kernels.mix(x, self._bank, *routing)
        if self._shared:
            part += self._shared.forward(x)
        whole = part if self._collectives.shard.ranks == 1 else self._collectives.sum(part)
        return whole.add_(residual)


class _SharedExpert(Generic[Matrix]):
    """An MLP for every token, whose share a gate of its own decides."""

    def __init__(
        self, inner_size: int, hidden_size: int, load: WeightLoader[Matrix], layer_name: str
    ) -> None:
        name, inner = f"{layer_name}.shared_expert", load.inner_split(inner_size)
        self._kernels = load.kernels
        self._gate_up = load.gated_matrix(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden_size, bias=False
        )
        self._down = load.row_parallel(f"{name}.down_proj", hidden_size, inner, bias=False).matrix
        self._share = load.matrix({f"{name}_gate": _whole(1)}, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """This rank's part of the output."""
        kernels = self._kernels
        out = kernels.linear(kernels.gated_linear(x, self._gate_up), self._down)
        return times_sigmoid(out, kernels.linear(x, self._share))


def _whole(size: int) -> Split:
    return Split(size, 0, size)
