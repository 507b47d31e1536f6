"""Attention's tiles, by architecture."""

from typing import NamedTuple

import torch

from engine.kernels.triton_ops.architecture import Architecture


class AttentionTiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    # Triton shares the stages between the page table's load and the loads that depend on it. Five
    # give it two blocks of keys to work on, and seven give it three.
    stages: int


def block_dim(head_dim: int) -> int:
    """A tile's sides are powers of two, and a dot sums over at least 16 elements."""
    return max(16, 1 << (head_dim - 1).bit_length())


def decode_tiling(gpu: Architecture, dtype: torch.dtype, head_dim: int) -> AttentionTiling:
    """Most of its queries are padding, which costs less time than reading the keys does.

    With fewer than 64, Hopper and Blackwell would use other instructions than a prompt's. Heads
    of more than 256 leave room for only 16, in a prompt too.
    """
    if head_dim > 256:
        if dtype == torch.float32:
            return AttentionTiling(16, 16, 8, 5 if _has_room(gpu) else 1)
        return AttentionTiling(16, 32 if _has_room(gpu) else 16, 8, 5)
    if dtype == torch.float32:
        return AttentionTiling(32, 16, 8, 5)
    keys = 64 if _has_room(gpu) else 32
    return AttentionTiling(64, keys if head_dim <= 128 else keys // 2, 4, 5)


def prefill_tiling(gpu: Architecture, dtype: torch.dtype, head_dim: int) -> AttentionTiling:
    """The blocks of keys are decode's, since they decide the rounding."""
    decoding = decode_tiling(gpu, dtype, head_dim)
    if dtype == torch.float32:
        return decoding
    # A program keeps two sets of sums in its registers: a split's, and those before it.
    if head_dim > 128 or gpu.capability // 10 == 10:
        return decoding._replace(warps=8)
    return decoding._replace(queries=128, warps=8, stages=7)


def _has_room(gpu: Architecture) -> bool:
    return gpu.shared_bytes >= 163 << 10
