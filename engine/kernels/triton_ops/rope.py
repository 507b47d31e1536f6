"""The head norm, RoPE and the write to the pool, in one pass over the QKV projection."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import fp8_kv
from engine.kernels.interface import HeadNorm, Rotation
from engine.kernels.triton_ops.attention.fp8 import as_bytes, narrow, spread

_BLOCK_HEADS = 16


def rotate_and_store(
    qkv: Tensor,
    rotation: Rotation,
    norm: HeadNorm | None,
    slots: Tensor,
    pool: Tensor,
    layer: int,
    is_normed: bool,
) -> Tensor:
    _, kv_heads, _, _, page_size, head_dim = pool.shape
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // head_dim
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads * head_dim)
    query_weight, key_weight, eps = norm or (None, None, 0.0)
    _rotate_and_store_kernel[(tokens, triton.cdiv(all_heads, _BLOCK_HEADS))](
        queries,
        qkv,
        rotation.cos.contiguous(),
        rotation.sin.contiguous(),
        query_weight,
        key_weight,
        eps,
        slots,
        as_bytes(pool),
        pool.stride(0),
        pool.stride(1),
        layer,
        HEADS=heads,
        KV_HEADS=kv_heads,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        BLOCK_HEADS=_BLOCK_HEADS,
        BLOCK_PAIRS=triton.next_power_of_2(head_dim // 2),
        SPREAD_STAGES=0 if norm or is_normed else fp8_kv.spread_stages(head_dim),
        SPREAD_SCALE=fp8_kv.spread_scale(head_dim),
        enable_fp_fusion=True,
    )
    return queries


@triton.jit(do_not_specialize=["slots", "layer"])
def _rotate_and_store_kernel(
    queries,
    qkv,
    cosines,
    sines,
    query_weight,
    key_weight,
    eps,
    slots,
    pool,
    page_stride,
    head_stride,
    layer,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    SPREAD_STAGES: tl.constexpr,
    SPREAD_SCALE: tl.constexpr,
):
    """A program takes some of one token's heads, which may be queries, keys and values at once."""
    HALF: tl.constexpr = HEAD_DIM // 2
    IS_FP8: tl.constexpr = pool.dtype.element_ty == tl.uint8
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    in_head = pairs < HALF
    inside = (heads < HEADS + 2 * KV_HEADS) & in_head

    slot = tl.load(slots + token)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + pairs
    raw_low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    raw_high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    cos = tl.load(cosines + token * HALF + pairs, mask=in_head, other=0.0)
    sin = tl.load(sines + token * HALF + pairs, mask=in_head, other=0.0)

    low, high = raw_low, raw_high
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + eps)[:, None]
        low *= scale * _either(is_query, query_weight, key_weight, pairs, in_head)
        high *= scale * _either(is_query, query_weight, key_weight, pairs + HALF, in_head)
    low, high = low * cos - high * sin, high * cos + low * sin
    if IS_FP8 and SPREAD_STAGES > 0:
        low, high = spread(low, high, HALF, SPREAD_STAGES, SPREAD_SCALE)
    low, high = tl.where(is_value, raw_low, low), tl.where(is_value, raw_high, high)
    new_low, new_high = low.to(qkv.dtype.element_ty), high.to(qkv.dtype.element_ty)

    query_target = queries + (token * HEADS + heads) * HEAD_DIM + pairs
    tl.store(query_target, new_low, mask=inside & is_query)
    tl.store(query_target + HALF, new_high, mask=inside & is_query)

    kv_heads = tl.where(is_value, heads - HEADS - KV_HEADS, heads - HEADS).to(tl.int64)
    in_unit = ((2 * layer + is_value.to(tl.int64)) * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_DIM
    kv_target = pool + slot // PAGE_SIZE * page_stride + kv_heads * head_stride + in_unit + pairs
    stored = inside & (heads >= HEADS)
    if IS_FP8:
        new_low, new_high = narrow(low), narrow(high)
    if slot >= 0:
        tl.store(kv_target, new_low, mask=stored)
        tl.store(kv_target + HALF, new_high, mask=stored)


@triton.jit
def _either(is_query, query_weight, key_weight, offsets, mask):
    for_queries = tl.load(query_weight + offsets, mask=mask, other=0.0)
    for_keys = tl.load(key_weight + offsets, mask=mask, other=0.0)
    return tl.where(is_query, for_queries, for_keys)
