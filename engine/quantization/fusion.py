"""Brings the parts of a fused projection into one form, so that one product serves them all."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.kernels.weight import INT4_MIDDLE, QuantizedWeight, Weight


def alike(weights: Sequence[Weight]) -> Sequence[Weight]:
    """The same weights, with the groups and zeros of the finest. Kinds and orders stay apart."""
    parts = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if len(parts) < len(weights):
        return weights
    inputs = parts[0].shape[1]
    size = math.gcd(*(part.group_size for part in parts if part.group_size < inputs)) or inputs
    has_zeros = any(part.zeros is not None for part in parts)
    fp8_inputs = all(part.fp8_inputs for part in parts)

    def refined(part: QuantizedWeight) -> QuantizedWeight:
        groups = torch.arange(0, inputs, size, device=part.scales.device) // part.group_size
        zeros = part.zeros
        if zeros is None and has_zeros and part.kind == "int4":
            zeros = torch.full_like(part.scales, INT4_MIDDLE, dtype=torch.uint8)
        return replace(
            part,
            scales=part.scales[:, groups],
            group_size=size,
            zeros=None if zeros is None else zeros[:, groups],
            fp8_inputs=fp8_inputs,
        )

    return [refined(part) for part in parts]
