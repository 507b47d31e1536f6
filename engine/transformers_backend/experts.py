"""Runs a model's mixture of experts on the experts' kernels. The model's own code routes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from engine.kernels.experts import ClampedGlu, Expert, ExpertActivation
from engine.kernels.weight import Weight, select_rows
from engine.models.expert_weights import checked_alike
from engine.models.weights import WeightLoader
from engine.transformers_backend.llama4 import is_llama4_experts
from wire.errors import StartupError

if TYPE_CHECKING:
    from engine.transformers_backend.tensors import ModelTensors

_ALL = slice(None)
# Wide enough to show a clamp, and dense enough near zero to tell one form of GELU from another.
SAMPLES = torch.linspace(-6, 6, 97).sinh()
GATES: dict[Any, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class ExpertsForm(NamedTuple):
    experts: int
    hidden_size: int
    inner_size: int
    activation: ExpertActivation
    is_transposed: bool  # an expert's matrices are [inputs, outputs]
    is_interleaved: bool  # the gate's outputs alternate with those of the up projection
    has_bias: bool

    @property
    def up_slot(self) -> str:
        return "up_proj" if self.activation == "relu2" else "gate_up_proj"

    @property
    def slots(self) -> list[str]:
        matrices = [self.up_slot, "down_proj"]
        return matrices + [f"{name}_bias" for name in matrices if self.has_bias]


def is_experts(module: nn.Module) -> bool:
    """transformers gives the attribute to the classes that follow its interface for experts."""
    return hasattr(module, "is_concatenated") or is_llama4_experts(module)


def is_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=1e-5)


def form_of(name: str, module: Any) -> ExpertsForm:
    if getattr(module, "has_post_expert_norm", False):
        raise StartupError(f"its experts end in a norm, which their kernels lack (in {name})")
    is_transposed = getattr(module, "is_transposed", True)
    is_interleaved = not getattr(module, "is_concatenated", True)
    count, *sizes = module.down_proj.shape
    hidden_size, inner_size = sizes[::-1] if is_transposed else sizes
    if (activation := _activation_of(module, is_interleaved)) is None:
        raise StartupError(
            "its experts have an activation that their kernels lack (those have SiLU or tanh GELU "
            "with a gate, GPT-OSS's clamped gate, and the square of ReLU)"
        )
    has_bias = getattr(module, "has_bias", False)
    return ExpertsForm(
        count, hidden_size, inner_size, activation, is_transposed, is_interleaved, has_bias
    )


def _activation_of(module: Any, is_interleaved: bool) -> ExpertActivation | None:
    """By what it computes, since its name is not always the whole of it."""
    gate, up = SAMPLES[None], SAMPLES.roll(31)[None]
    if not getattr(module, "has_gate", True):
        return "relu2" if is_same(module.act_fn(gate), gate.relu().square()) else None
    if is_llama4_experts(module):
        theirs = module.act_fn(gate) * up
    else:
        theirs = module._apply_gate(torch.stack([gate, up], 2 if is_interleaved else 1).flatten(1))
    candidates = {name: function(gate) * up for name, function in GATES.items()}
    for prefix in ("", "swiglu_"):
        gain, limit = (getattr(module, prefix + name, None) for name in ("alpha", "limit"))
        if gain and limit:
            clamped = ClampedGlu(gain, limit)
            candidates[clamped] = clamped.apply(torch.cat([gate, up], 1))
    return next((name for name, ours in candidates.items() if is_same(ours, theirs)), None)


class KernelExperts:
    """As in the native families, every rank holds a part of each expert's inner dimension."""

    def __init__(
        self, name: str, form: ExpertsForm, tensors: "ModelTensors", load: WeightLoader[Any]
    ) -> None:
        self._kernels, self._collectives = load.kernels.experts, load.collectives
        inner = load.inner_split(form.inner_size)
        up_name, down_name = f"{name}.{form.up_slot}", f"{name}.down_proj"
        starts = [0] if form.activation == "relu2" else [0, form.inner_size]
        parts = [slice(at + inner.start, at + inner.stop) for at in starts]
        order = torch.arange(len(parts) * inner.held_size)
        if form.is_interleaved:
            parts, order = [slice(2 * inner.start, 2 * inner.stop)], order.view(-1, 2).T.flatten()

        def matrix(slot: str, index: int, outputs: slice, inputs: slice) -> Weight:
            return tensors.expert_matrix(slot, index, form.is_transposed, outputs, inputs)

        def read(index: int) -> Expert:
            up = load.stack([matrix(up_name, index, rows, _ALL) for rows in parts])
            up = select_rows(up, order) if form.is_interleaved else up
            expert = Expert(up, matrix(down_name, index, _ALL, inner.held))
            if not form.has_bias:
                return expert
            up_bias, down_bias = (
                tensors.expert_bias(f"{n}_bias", index) for n in (up_name, down_name)
            )
            return expert._replace(
                gate_up_bias=torch.cat([up_bias[rows] for rows in parts])[order],
                # The ranks' outputs are summed, so only one may add it.
                down_bias=down_bias if load.shard.rank == 0 else None,
            )

        experts = checked_alike(map(read, range(form.experts)), name)
        self._bank = self._kernels.pack(experts, form.experts, form.activation)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        chosen, shares = chosen.long().contiguous(), shares.float().contiguous()
        part = self._kernels.mix(x.contiguous(), self._bank, chosen, shares)
        return self._collectives.sum(part)
