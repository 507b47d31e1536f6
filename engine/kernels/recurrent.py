"""What the recurrent mixers' kernels share: their pool, and a short convolution before the rule."""

import torch
from torch import Tensor

from engine.batch import Batch


def state_pages_of(batch: Batch, heads: int, floats: int, pool: Tensor, layer: int) -> Tensor:
    """Raises unless the batch has states, and the pool has `heads` of so many `floats`."""
    if not (
        pool.dtype == torch.float32
        and pool.is_contiguous()
        and pool.shape[1::2] == (heads, floats)
        and 0 <= layer < pool.shape[2]
    ):
        raise ValueError(
            f"expected a contiguous float32 pool with {heads} heads of {floats} floats and a layer "
            f"{layer}, but got {pool.dtype} with shape {tuple(pool.shape)}"
        )
    if batch.state_pages is None:
        raise ValueError("a recurrent layer needs state_pages in every row")
    return batch.state_pages


def convolve(history: Tensor, inputs: Tensor, conv: Tensor) -> Tensor:
    """Both are [rows, heads, tokens, channels]. Leaves the last inputs in `history`."""
    tokens = inputs.shape[2]
    extended = torch.cat([history, inputs], 2)
    history.copy_(extended[:, :, tokens:])
    total = inputs.new_zeros(inputs.shape)
    for tap, weight in enumerate(conv.split(1, 1)):
        total.addcmul_(extended[:, :, tap : tap + tokens], weight)
    return total
