"""Writes to and reads from a layer's [page, token, dim] cache."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.triton_ops.attention.fp8 import as_bytes, narrow, widen


def store(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    _, page_size, dim = cache.shape
    _latent_store_kernel[(len(values),)](
        as_bytes(cache), cache.stride(0), values, slots,
        PAGE_SIZE=page_size, DIM=dim, BLOCK_DIM=triton.next_power_of_2(dim),
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots"])
def _latent_store_kernel(
    cache, page_stride, values, slots,
    PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK_DIM)
    slot = tl.load(slots + token)
    new = tl.load(values + token * DIM + dims, mask=dims < DIM, other=0.0)
    if cache.dtype.element_ty == tl.uint8:
        new = narrow(new.to(tl.float32))
    if slot >= 0:
        target = cache + slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * DIM
        tl.store(target + dims, new, mask=dims < DIM)


@triton.jit
def key_offsets(
    page_table, page_stride, positions, real, PAGE_SIZE: tl.constexpr, DIM: tl.constexpr
):
    pages = tl.load(page_table + positions // PAGE_SIZE, mask=real, other=0)
    return pages.to(tl.int64) * page_stride + positions % PAGE_SIZE * DIM


@triton.jit
def load_vectors(first, offsets, real, dtype: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """DIM elements from each offset, as a tile that is padded with zeros."""
    dims = tl.arange(0, BLOCK)[None, :]
    inside = real[:, None] & (dims < DIM)
    return widen(tl.load(first + offsets[:, None] + dims, mask=inside, other=0.0), dtype)
