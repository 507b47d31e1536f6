"""RoPE: its frequencies from a config, and its angles for a batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.interface import Rotation
from wire.errors import StartupError

# The others change their frequencies as a sequence grows, which would outdate cached pages.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


class Rope(NamedTuple):
    """One frequency for each pair of a head that turns."""

    frequencies: tuple[float, ...]
    scale: float
    max_positions: int


def read_rope(hf: Any, layer_type: str, head_dim: int, rotary_share: float) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # late, since it is slow

    if rotary_share == 0:
        if head_dim % 2:
            raise StartupError(f"head_dim {head_dim} is not supported; only even sizes are")
        return Rope((), 1.0, hf.max_position_embeddings)
    by_layer_type = layer_type in hf.rope_parameters
    rope = hf.rope_parameters[layer_type] if by_layer_type else hf.rope_parameters
    if (rope_type := rope["rope_type"]) not in ROPE_TYPES:
        cure = ""
        if rope_type == "dynamic":
            cure = ". Write default in config.json: up to max_position_embeddings it is the same"
        raise StartupError(
            f"rope_type {rope_type!r} is not supported; these are: {', '.join(ROPE_TYPES)}{cure}"
        )
    # A proportional RoPE gives frequencies of zero to the pairs that do not turn.
    stated_share = 1.0 if rope_type == "proportional" else rope.get("partial_rotary_factor", 1.0)
    if stated_share != rotary_share:
        raise StartupError(f"partial_rotary_factor is not supported; only {rotary_share} is")
    rotary_dim = int(head_dim * rotary_share)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise StartupError(
            f"partial_rotary_factor {rotary_share} of head_dim {head_dim} is not supported; "
            "only a positive, even part of a head is"
        )

    if rope_type == "default":
        exponents = torch.arange(0, rotary_dim, 2) / rotary_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](
            hf, layer_type=layer_type if by_layer_type else None
        )
    return Rope(tuple(frequencies.tolist()), scale, max_positions(hf, rope))


def max_positions(hf: Any, rope: dict[str, Any]) -> int:
    # Qwen's configs switch YaRN on and leave max_position_embeddings at the unscaled length.
    scaled = 0
    if rope.get("rope_type") == "yarn":
        scaled = (rope.get("factor") or 1) * rope["original_max_position_embeddings"]
    return int(max(hf.max_position_embeddings, scaled))


def paired_order(head_dim: int, rotary_share: float) -> list[int]:
    """A head's elements, ordered so that those that turn together are half a head apart.

    The kernels turn whole heads. Scores do not change if queries and keys are reordered alike, so
    a partial RoPE is a whole one in this order, whose last pairs have an angle of zero.
    """
    pairs = int(head_dim * rotary_share) // 2
    middle = head_dim // 2 + pairs
    parts = [(0, pairs), (2 * pairs, middle), (pairs, 2 * pairs), (middle, head_dim)]
    return [element for start, stop in parts for element in range(start, stop)]


class Rotary:
    def __init__(self, rope: Rope, head_dim: int, device: torch.device) -> None:
        turning = len(rope.frequencies)
        still = head_dim // 2 - turning
        self._frequencies = torch.tensor([*rope.frequencies, *[0.0] * still], device=device)
        scales = [rope.scale] * turning + [1.0] * still
        self._scales = None if rope.scale == 1 else torch.tensor(scales, device=device)

    def at(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        if self._scales is None:
            return Rotation(cos, sin)
        return Rotation(cos * self._scales, sin * self._scales)
