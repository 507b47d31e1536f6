"""Each Triton kernel against the plain one, which runs on the CPU in float32."""

import dataclasses
import math
import random
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from engine.batch import Batch, BatchRow
from engine.kernels.interface import HeadNorm, Rotation
from engine.kernels.plain import PlainKernels
from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.backend import TritonKernels
from wire.keys import pages_for

PLAIN = PlainKernels()
LAYERS, LAYER = 3, 1
TOLERANCES = {torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
FP8 = torch.float8_e4m3fn
# Reading this page would fault.
NO_PAGE = 2**31 - 1


class Shape(NamedTuple):
    """On a GPU each costs a compilation of every kernel, so tests share them."""

    dtype: torch.dtype
    kv_heads: int
    group: int
    dim: int
    page_size: int

    def __str__(self):
        return "-".join(map(str, self)).removeprefix("torch.")


USUAL = Shape(torch.float16, 2, 4, 128, 16)
EXACT = Shape(torch.float32, 2, 3, 10, 7)
LLAMA = Shape(torch.bfloat16, 8, 4, 128, 16)
GPT_OSS = Shape(torch.bfloat16, 2, 8, 64, 16)
SHAPES = [
    USUAL,
    EXACT,
    LLAMA,
    Shape(torch.float16, 1, 7, 80, 1),
    Shape(torch.float16, 3, 1, 256, 256),
    Shape(torch.float16, 1, 19, 10, 7),
    Shape(torch.float32, 1, 2, 128, 16),
]
# Rows as (cached tokens, new tokens).
MIXED = [(0, 1), (130, 37), (200, 1), (0, 2), (63, 1), (64, 1), (0, 70)]

each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(actual, expected, slack=1):
    tolerance = slack * TOLERANCES[actual.dtype]
    assert_close(actual.cpu().float(), expected.float(), atol=tolerance, rtol=tolerance)


def moved(batch, device):
    values = (getattr(batch, field.name) for field in dataclasses.fields(batch))
    return Batch(*(value.to(device) if torch.is_tensor(value) else value for value in values))


def scattered_rows(spans, page_size):
    """Returns the rows, and the size of a pool in which they leave page 0 and the last unused."""
    needs = [pages_for(cached + new, page_size) for cached, new in spans]
    free = list(range(1, sum(needs) + 1))
    random.Random(0).shuffle(free)
    rows = [
        BatchRow([0] * new, cached, [free.pop() for _ in range(need)], None)
        for (cached, new), need in zip(spans, needs, strict=True)
    ]
    return rows, sum(needs) + 2


def attention_case(shape, spans, window=None):
    """Queries, a batch and a pool. Slots that no query sees are NaN, and such pages NO_PAGE."""
    dtype, kv_heads, group, dim, page_size = shape
    rows, pages = scattered_rows(spans, page_size)
    batch = Batch.of(rows, page_size)
    pool = torch.full((pages, kv_heads, LAYERS, 2, page_size, dim), torch.nan, dtype=dtype)
    for row, table in zip(rows, batch.page_tables, strict=True):
        first = max(row.start_token + 1 - window, 0) if window else 0
        seen = torch.arange(first, row.end_token)
        kv = torch.randn(len(seen), kv_heads, 2, dim).to(dtype)
        pool[table[seen // page_size], :, LAYER, :, seen % page_size] = kv
        table[: first // page_size] = NO_PAGE
        table[len(row.pages) :] = NO_PAGE
    return 2 * torch.randn(len(batch.slots), kv_heads * group * dim).to(dtype), batch, pool


def attend(device, queries, batch, pool, window=None, sinks=None):
    sinks = None if sinks is None else sinks.to(device)
    return TritonKernels(queries.dtype).attend(
        queries.to(device), moved(batch, device), pool.to(device), LAYER, window, sinks
    )


def check_attention(device, queries, batch, pool, window=None, sinks=None, slack=1):
    actual = attend(device, queries, batch, pool, window, sinks)
    assert_near(actual, PLAIN.attend(queries.float(), batch, pool, LAYER, window, sinks), slack)


def rope_inputs(shape, tokens):
    qkv = torch.randn(tokens, shape.kv_heads * (shape.group + 2) * shape.dim).to(shape.dtype)
    angles = 7 * torch.rand(tokens, shape.dim // 2)
    return qkv, Rotation(angles.cos(), angles.sin())


def rotate_and_store(qkv, rotation, norm, batch, pool, is_normed=False):
    device = pool.device
    if norm is not None:
        norm = HeadNorm(norm.query_weight.to(device), norm.key_weight.to(device), norm.eps)
    rotation = Rotation(rotation.cos.to(device), rotation.sin.to(device))
    return TritonKernels(qkv.dtype).rotate_and_store(
        qkv.to(device), rotation, norm, moved(batch, device), pool, LAYER, is_normed
    )


@each_dtype
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("form", ["plain", "residual", "gated"])
def test_linear(device, dtype, biased, form):
    out_size, in_size = 1100, 40
    rows = 2 * out_size if form == "gated" else out_size
    weight = (torch.randn(rows, in_size) / math.sqrt(in_size)).to(dtype).float()
    bias = torch.randn(rows).to(dtype).float() if biased else None
    x, residual = torch.randn(3, in_size).to(dtype), torch.randn(3, out_size).to(dtype)

    def compute(kernels, device, dtype):
        parts = weight.to(device), bias.to(device) if biased else None
        if form == "gated":
            return kernels.gated_linear(x.to(device, dtype), kernels.pack_gated(*parts))
        added = residual.to(device, dtype, copy=True) if form == "residual" else None
        return kernels.linear(x.to(device, dtype), kernels.pack(*parts), added)

    actual = compute(TritonKernels(dtype), device, dtype)
    assert actual.dtype == dtype
    assert_near(actual, compute(PLAIN, "cpu", torch.float32))


def test_gelu_gate(device):
    x, weight = 3 * torch.randn(2, 8), torch.randn(100, 8) / 3
    kernels = TritonKernels(torch.float32)
    matrix = kernels.pack_gated(weight.to(device), None)
    actual = kernels.gated_linear(x.to(device), matrix, "gelu_tanh")
    assert_near(actual, PLAIN.gated_linear(x, PLAIN.pack_gated(weight, None), "gelu_tanh"))


def test_embed_returns_the_rows_exactly(device):
    kernels, weight, ids = TritonKernels(torch.float16), torch.randn(31, 9), torch.randperm(31)
    actual = kernels.embed(ids.to(device), kernels.pack(weight.to(device), None))
    assert torch.equal(actual.cpu(), weight[ids].half())


@each_dtype
@pytest.mark.parametrize("size", [1, 37, 2880, 4096])
def test_rms_norm(device, dtype, size):
    # The last row's squares overflow float16.
    x = (torch.tensor([0, 1e-3, 1, 1e3])[:, None] * torch.randn(4, size)).to(dtype)
    weight = torch.randn(size)
    actual = TritonKernels(dtype).rms_norm(x.to(device), weight.to(device), 1e-5)
    assert_near(actual, PLAIN.rms_norm(x.float(), weight, 1e-5))


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rotate_and_store(device, shape, normed):
    rows, pages = scattered_rows([(0, 1), (13, 9), (32, 1)], shape.page_size)
    batch = Batch.of(rows, shape.page_size)
    qkv, rotation = rope_inputs(shape, len(batch.slots))
    norm = HeadNorm(torch.randn(shape.dim), torch.randn(shape.dim), 1e-2) if normed else None
    expected = torch.full((pages, shape.kv_heads, LAYERS, 2, shape.page_size, shape.dim), 99.0)
    pool = expected.to(device, shape.dtype, copy=True)
    queries = rotate_and_store(qkv, rotation, norm, batch, pool)
    assert_near(
        queries, PLAIN.rotate_and_store(qkv.float(), rotation, norm, batch, expected, LAYER)
    )
    assert_near(pool, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attend_to_a_mixed_batch(device, shape):
    check_attention(device, *attention_case(shape, MIXED))


@pytest.mark.parametrize(
    "spans",
    [
        pytest.param([(0, 256)], id="whole tiles"),
        pytest.param([(63, 33), (64, 32), (1, 31), (700, 2)], id="edges of tiles"),
        pytest.param([(4500, 1), (2047, 1), (2048, 1)], id="splits of several blocks"),
    ],
)
@pytest.mark.parametrize("shape", [USUAL, LLAMA], ids=str)
def test_attend_to_rows_of_one_kind(device, shape, spans):
    check_attention(device, *attention_case(shape, spans))


def test_attend_at_full_size(device):
    if device.type == "cpu":
        pytest.skip("too slow for the interpreter")
    decoding = [(1500 + 17 * row, 1) for row in range(64)]
    check_attention(device, *attention_case(LLAMA, [*decoding[:9], (300, 2100), *decoding[9:]]))


@pytest.mark.parametrize("window", [1, 5, 16, 100, 10_000])
@pytest.mark.parametrize("shape", [USUAL, EXACT, GPT_OSS], ids=str)
def test_attend_within_a_window_and_with_sinks(device, shape, window):
    queries, batch, pool = attention_case(shape, [(150, 40), (230, 1), (0, 20)], window)
    check_attention(device, queries, batch, pool, window, sinks_of(shape))


@pytest.mark.parametrize("option", ["window", "sinks"])
def test_attend_with_one_option_alone(device, option):
    window, sinks = (200, None) if option == "window" else (None, sinks_of(USUAL))
    check_attention(device, *attention_case(USUAL, [(170, 90), (330, 1)], window), window, sinks)


def kernels_as_on(capability, dtype):
    """Cards before sm_89 take FP8 as bytes, which later ones can do too."""
    gpu = Architecture.current()
    return TritonKernels(dtype, gpu=gpu._replace(capability=min(capability, gpu.capability)))


@pytest.mark.parametrize("spans", [[(90, 30), (0, 3)], [(99, 1), (100, 1), (290, 1)]], ids=len)
@pytest.mark.parametrize(
    ("shape", "capability", "in_fp8", "softcap", "chunked", "biased"),
    [
        (EXACT, 90, False, 1.5, True, False),
        (EXACT, 80, True, None, False, True),
        (GPT_OSS, 80, True, 20.0, True, False),
        (USUAL, 90, True, None, False, True),
        (Shape(torch.bfloat16, 1, 4, 512, 16), 90, True, None, False, False),
    ],
    ids=str,
)
def test_attend_in_fp8_and_with_caps_and_chunks(
    device, spans, shape, capability, in_fp8, softcap, chunked, biased
):
    queries, batch, pool = attention_case(shape, spans, 100)
    pool = pool.to(FP8) if in_fp8 else pool
    bias = torch.randn(shape.kv_heads, 291, shape.dim).to(shape.dtype) if biased else None
    options = LAYER, 100, None, softcap, chunked
    actual = kernels_as_on(capability, shape.dtype).attend(
        queries.to(device), moved(batch, device), pool.to(device), *options,
        bias.to(device) if biased else None,
    )  # fmt: skip
    assert_near(actual, PLAIN.attend(queries.float(), batch, pool, *options, bias), slack=2)


@pytest.mark.parametrize(
    ("shape", "normed"), [(EXACT, False), (USUAL, False), (GPT_OSS, True), (EXACT, "before")]
)
def test_rotate_and_store_in_fp8(device, shape, normed):
    rows, pages = scattered_rows([(0, 1), (13, 4)], shape.page_size)
    batch = Batch.of(rows, shape.page_size)
    qkv, rotation = rope_inputs(shape, len(batch.slots))
    norm = (
        HeadNorm(torch.randn(shape.dim), torch.randn(shape.dim), 1e-2) if normed is True else None
    )
    is_normed = normed == "before"
    expected = torch.ones(pages, shape.kv_heads, LAYERS, 2, shape.page_size, shape.dim).to(FP8)
    pool = expected.to(device, copy=True)
    queries = rotate_and_store(qkv, rotation, norm, batch, pool, is_normed)
    assert_near(
        queries,
        PLAIN.rotate_and_store(qkv.float(), rotation, norm, batch, expected, LAYER, is_normed),
    )
    assert_close(pool.cpu().float(), expected.float(), atol=2**-9, rtol=2**-3)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("capability", [80, 90])
def test_fp8_values_round_to_the_nearest_saturate_and_are_read_exactly(device, capability):
    """Every tie and its neighbours, and what is not finite. A window of 1 gives back a value."""
    ties = torch.arange(115 << 23, 147 << 23, 1 << 19)[:, None] + torch.tensor([-1, 0, 1])
    values = ties.int().view(torch.float32).view(-1, 128)
    values[-1, -3:] = torch.tensor([0, torch.inf, torch.nan])
    values = torch.cat([values, -values])
    tokens = len(values)
    batch = moved(Batch.of([BatchRow([0] * tokens, 0, [0], None)], tokens), device)
    pool = torch.zeros(1, 1, LAYERS, 2, tokens, 128, dtype=FP8, device=device)
    qkv, rotation = rope_inputs(Shape(torch.float32, 1, 1, 128, tokens), tokens)
    qkv[:, -128:] = values
    queries = rotate_and_store(qkv, rotation, None, batch, pool)
    attended = kernels_as_on(capability, torch.float32).attend(queries * 0, batch, pool, LAYER, 1)
    expected = values.nan_to_num(448).clamp(-448, 448).to(FP8).float().copysign(values)
    assert torch.equal(attended.cpu(), expected)


def sinks_of(shape):
    sinks = 3 + 2 * torch.randn(shape.kv_heads * shape.group)
    sinks[:2] = torch.tensor([-200, 200])
    return sinks


@pytest.mark.parametrize("window", [None, 5, 9])
def test_the_reference_is_the_attention_of_gpt_oss(window):
    cached, new = 21, 12
    queries, batch, pool = attention_case(EXACT, [(cached, new)])
    sinks = sinks_of(EXACT)
    kv = pool[batch.page_tables[0], :, LAYER].permute(2, 1, 0, 3, 4).flatten(2, 3)
    visible = torch.ones(cached + new, cached + new).tril().triu(1 - (window or cached + new))
    expected, _ = eager_attention_forward(
        SimpleNamespace(num_key_value_groups=EXACT.group, sinks=sinks, training=False),
        queries.unflatten(1, (-1, EXACT.dim)).transpose(0, 1)[None],
        *kv[:, None, :, : cached + new],
        attention_mask=visible[None, None, cached:].log(),
        scaling=EXACT.dim**-0.5,
    )
    assert_near(PLAIN.attend(queries, batch, pool, LAYER, window, sinks), expected[0].flatten(1))


def test_attend_survives_scores_that_would_overflow_exp(device):
    queries, batch, pool = attention_case(EXACT, [(150, 1), (40, 20)])
    check_attention(device, 100 * queries, batch, pool, slack=30)


@pytest.mark.parametrize("with_options", [False, True])
def test_padding_rows_write_no_kv_and_come_out_as_zeros(device, with_options):
    window, sinks = (30, sinks_of(USUAL)) if with_options else (None, None)
    _, batch, pool = attention_case(USUAL, [(70, 1), (16, 1)], window)
    qkv, rotation = rope_inputs(USUAL, 4)
    tables = torch.full((8, 8192), NO_PAGE, dtype=torch.int32)
    tables[:2, : batch.page_tables.shape[1]] = batch.page_tables
    padded = dataclasses.replace(
        batch,
        slots=torch.cat([batch.slots, torch.tensor([-1, -1])]),
        row_starts=torch.arange(5, dtype=torch.int32),
        context_tokens=torch.tensor([71, 17, 0, 0], dtype=torch.int32),
        page_tables=tables[:4],
        single_token_rows=4,
    )
    # With a page before the pool, which is where slot -1 would land.
    guarded = torch.cat([pool[:1], pool]).to(device)
    queries = rotate_and_store(qkv, rotation, None, padded, guarded[1:])
    actual = attend(device, queries, padded, guarded[1:], window, sinks)

    real = qkv[:2].float(), Rotation(rotation.cos[:2], rotation.sin[:2])
    PLAIN.rotate_and_store(*real, None, batch, pool, LAYER)
    expected = PLAIN.attend(queries[:2].cpu().float(), batch, pool, LAYER, window, sinks)
    assert_near(actual, torch.cat([expected, torch.zeros_like(expected)]))
    assert torch.equal(guarded.isnan().cpu(), torch.cat([pool[:1], pool]).isnan())


def test_pool_offsets_past_31_bits(device):
    page_shape = (USUAL.kv_heads, LAYERS, 2, USUAL.page_size, USUAL.dim)
    pages = 2**31 // math.prod(page_shape) + 3
    # On a CPU, only the pages that are touched take memory.
    huge = torch.empty(pages, *page_shape, dtype=USUAL.dtype, device=device)
    small = torch.zeros(3, *page_shape, dtype=USUAL.dtype, device=device)
    far_pages = [pages - 1, 5, pages - 2]
    huge[far_pages] = small
    for start, tokens in [(0, 40), (40, 1)]:
        qkv, rotation = rope_inputs(USUAL, tokens)
        results = []
        for pool, table in [(huge, far_pages), (small, [0, 1, 2])]:
            batch = Batch.of([BatchRow([0] * tokens, start, table, None)], USUAL.page_size)
            queries = rotate_and_store(qkv, rotation, None, batch, pool)
            results.append(attend(device, queries, batch, pool))
        assert torch.equal(*results)
    assert torch.equal(huge[far_pages], small)


def test_a_pool_that_the_kernels_would_misread_is_refused(device):
    queries, batch, pool = attention_case(USUAL, [(3, 1)])
    for bad in [pool.float(), pool[:, :, :1].contiguous(), pool.transpose(0, 1)]:
        with pytest.raises(ValueError, match=r"contiguous pool of torch\.float16 or FP8 that has"):
            attend(device, queries, batch, bad)
