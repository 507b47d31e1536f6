"""What the recurrent mixers' kernels share: finding a state, and its convolution's history.

A token's row of `projected` is WIDTH long, and a head's CHANNELS inputs begin every STRIDE. A
head's state is FLOATS long, and ends with the history.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.batch import Batch

_HISTORY_CHANNELS = tl.constexpr(512)
# They change from step to step, and each new alignment or value would cost a compilation.
VARYING = ["layer", "row_starts", "state_pages"]


def save_history(
    projected: Tensor, conv: Tensor, head_stride: int, batch: Batch, pool: Tensor, layer: int
) -> None:
    """A launch of its own, since several programs of a convolution read the old history."""
    heads, conv_tokens, channels = conv.shape
    if history_tokens := conv_tokens - 1:
        grid = (len(batch.row_starts) - 1, heads, triton.cdiv(channels, _HISTORY_CHANNELS.value))
        _conv_history_kernel[grid](
            projected, pool, pool.stride(0), pool.stride(1), layer, batch.row_starts,
            batch.state_pages, WIDTH=projected.shape[1], STRIDE=head_stride, CHANNELS=channels,
            FLOATS=pool.shape[3], HISTORY_TOKENS=history_tokens,
            BLOCK_HISTORY=triton.next_power_of_2(history_tokens), enable_fp_fusion=True,
        )  # fmt: skip


@triton.jit
def state_at(pool, page_stride, head_stride, layer, page, head, FLOATS: tl.constexpr):
    start = pool + page.to(tl.int64) * page_stride + head.to(tl.int64) * head_stride
    return start + layer.to(tl.int64) * FLOATS


@triton.jit
def if_page(page, mask):
    """Broadcasts first, since Triton's interpreter turns a broadcast comparison into integers."""
    return mask & (tl.broadcast_to(page, mask.shape) >= 0)


@triton.jit
def conv_inputs(
    row_inputs, history_end, source, indices, channels, inside,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """[indices, channels] of a row's inputs. A negative index counts back into the history."""
    new_at = row_inputs + indices.to(tl.int64) * WIDTH + channels
    new = tl.load(new_at, mask=inside & (indices >= 0), other=0.0)
    old_at = history_end + indices * CHANNELS + channels
    old = tl.load(old_at, mask=if_page(source, inside & (indices < 0)), other=0.0)
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize=VARYING)
def _conv_history_kernel(
    projected,
    pool, page_stride, head_stride, layer, row_starts, state_pages,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, FLOATS: tl.constexpr,
    HISTORY_TOKENS: tl.constexpr, BLOCK_HISTORY: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    row_start = tl.load(row_starts + row)
    row_tokens = tl.load(row_starts + row + 1) - row_start
    source, target = tl.load(state_pages + 2 * row), tl.load(state_pages + 2 * row + 1)
    source_end = state_at(pool, page_stride, head_stride, layer, source, head, FLOATS) + FLOATS
    target_end = state_at(pool, page_stride, head_stride, layer, target, head, FLOATS) + FLOATS
    row_inputs = projected + row_start.to(tl.int64) * WIDTH + head * STRIDE

    from_end = tl.arange(0, BLOCK_HISTORY)[:, None] - HISTORY_TOKENS
    channels = tl.program_id(2) * _HISTORY_CHANNELS + tl.arange(0, _HISTORY_CHANNELS)[None, :]
    inside = if_page(target, (from_end < 0) & (channels < CHANNELS))
    kept = conv_inputs(
        row_inputs, source_end, source, row_tokens + from_end, channels, inside, WIDTH, CHANNELS
    )
    # A short row shifts the history in place, so one thread writes what another has to read.
    tl.debug_barrier()
    tl.store(target_end + from_end * CHANNELS + channels, kept, mask=inside)
