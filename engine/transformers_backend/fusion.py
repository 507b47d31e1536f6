"""Recognises the modules that are one of our kernels, by what they compute."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import Activation
from engine.transformers_backend.experts import GATES, SAMPLES, is_same
from engine.transformers_backend.findings import Findings
from engine.transformers_backend.skeleton import Skeleton, is_norm

_EPS_ATTRIBUTES = ("variance_epsilon", "eps", "epsilon")


class RmsNormForm(NamedTuple):
    weight: Tensor
    eps: float


class GatedMlpForm(NamedTuple):
    gate: str
    up: str
    down: str
    activation: Activation


def as_rms_norm(module: Any, size: int, device: torch.device) -> RmsNormForm | None:
    """Its parameters must be loaded, in float32."""
    eps = next((getattr(module, name) for name in _EPS_ATTRIBUTES if hasattr(module, name)), None)
    if not is_norm(module) or not isinstance(eps, float):
        return None
    stored = getattr(module, "weight", None)
    if stored is not None and stored.shape != (size,):
        return None
    # Off centre, to show a LayerNorm, and with a row so small that eps decides its result.
    x = torch.randn(2, 1, size, generator=torch.Generator().manual_seed(0)).to(device) + 1
    x[0] *= eps**0.5
    theirs = module.forward(x)
    for weight in [torch.ones(size, device=device)] if stored is None else [stored, stored + 1]:
        if is_same(functional.rms_norm(x, (size,), weight, eps), theirs):
            return RmsNormForm(weight.detach(), eps)
    return None


def stackable_runs(found: Findings) -> list[tuple[str, ...]]:
    """The runs of linear modules that are never called in another company."""
    runs = dict.fromkeys(found.linear_runs)
    counts = Counter(name for run in runs for name in run)
    return [
        run
        for run in runs
        if len(run) > 1 and all(counts[name] == 1 and name in found.linears for name in run)
    ]


def as_gated_mlp(name: str, skeleton: Skeleton, found: Findings) -> GatedMlpForm | None:
    """down(activation(gate(x)) * up(x)), and nothing else."""
    match found.steps[name]:
        case [".gate_proj", act_fn, ".up_proj", "mul", ".down_proj"] if found.input_sizes.get(name):
            gate, up, down = (f"{name}.{each}_proj" for each in ("gate", "up", "down"))
            act = skeleton.modules.get(name + act_fn)
        case _:
            return None
    if act is None or act.state_dict() or not {gate, up, down} <= found.linears:
        return None
    theirs = act.forward(SAMPLES.clone())
    for activation, function in GATES.items():
        if is_same(function(SAMPLES), theirs):
            return GatedMlpForm(gate, up, down, activation)
    return None
