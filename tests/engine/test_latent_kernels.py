"""The compiled kernels of latent attention, against the plain ones."""

import random
from dataclasses import replace

import pytest
import torch

from engine.batch import Batch, BatchRow
from engine.kernels.compiled import runnable_modules
from engine.kernels.latent import PlainLatent
from engine.kernels.native import NativeKernels
from wire.keys import pages_for

PLAIN = PlainLatent()
WEIGHT_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CACHE_DTYPES = [*WEIGHT_DTYPES, torch.float8_e4m3fn]
# Where each row starts and ends: a prompt, a chunk across a split's end, and a decoding row.
SPANS = [(0, 9), (189, 195), (820, 821)]


@pytest.fixture(scope="module", params=runnable_modules(), ids=lambda module: module.__name__)
def module(request):
    return request.param


@pytest.fixture(scope="module")
def latent(module):
    return NativeKernels(module, 3).latent


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def batch_of(spans, tables, page_size):
    rows = [
        BatchRow([0] * (end - start), start, pages, None)
        for (start, end), pages in zip(spans, tables, strict=True)
    ]
    return Batch.of(rows, page_size)


def cached(keys, spans, page_size, dtype=torch.float32):
    """Every row has a prefix of `keys`, in scattered pages of a pool that is otherwise NaN."""
    counts = [pages_for(end, page_size) for _, end in spans]
    free = random.Random(0).sample(range(sum(counts) + 1), sum(counts))
    tables = [[free.pop() for _ in range(count)] for count in counts]
    pool = torch.full((sum(counts) + 1, 2, page_size, keys.shape[1]), torch.nan).to(dtype)
    contexts = batch_of([(0, end) for _, end in spans], tables, page_size)
    PLAIN.store(keys[contexts.positions], contexts, pool[:, 1])
    return batch_of(spans, tables, page_size), pool[:, 1]


def small_integers(*shape):
    """Their sums are exact in any order, and often equal."""
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 7, 5), (2, 192, 130), (5, 70, 1)], ids=str)
def test_each_head_is_multiplied_by_its_own_matrix(latent, dtype, shape):
    weights, x = torch.randn(shape).to(dtype), torch.randn(101, shape[0], shape[2])
    packed = latent.pack_heads(weights)
    out = latent.multiply_heads(x, packed)
    expected = PLAIN.multiply_heads(x, PLAIN.pack_heads(weights))
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-5)
    assert out.is_contiguous()
    assert torch.equal(latent.multiply_heads(x[-1:], packed), out[-1:])


@pytest.mark.parametrize("dtype", CACHE_DTYPES, ids=str)
def test_a_store_rounds_as_torch_does_and_writes_only_its_slots(latent, dtype):
    batch = batch_of([(3, 12), (0, 1)], [[4, 0, 2], [1]], 5)
    values = torch.randn(10, 37) * 10.0 ** torch.randint(-4, 4, (10, 37))
    ours, expected = torch.ones(2, 5, 3, 5, 37).to(dtype)
    latent.store(values, batch, ours[:, 1])
    PLAIN.store(values, batch, expected[:, 1])
    assert torch.equal(ours.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", CACHE_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "page_size"), [(16, 576, 512, 64), (71, 43, 43, 13), (1, 3, 1, 1)]
)
def test_attention_equals_the_plain_one(latent, dtype, heads, dim, value_dim, page_size):
    batch, cache = cached(torch.randn(821, dim), SPANS, page_size, dtype)
    queries = torch.randn(len(batch.slots), heads, dim)
    picks = PLAIN.select(queries[:, :1], torch.ones(len(queries), 1), batch, cache, 193)
    for selected in (None, picks):
        arguments = queries, batch, cache, value_dim, 3 * dim**-0.5, selected
        expected = PLAIN.attend(*arguments)
        torch.testing.assert_close(latent.attend(*arguments), expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", CACHE_DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "dim", "page_size"), [(64, 128, 64), (19, 7, 13), (1, 1, 1)])
def test_the_indexer_picks_the_highest_and_of_equals_the_earlier(
    latent, dtype, heads, dim, page_size
):
    batch, cache = cached(small_integers(821, dim), SPANS, page_size, dtype)
    queries, weights = small_integers(16, heads, dim), small_integers(16, heads)
    for count in (1, 5, 192):
        arguments = queries, weights, batch, cache, count
        assert torch.equal(latent.select(*arguments), PLAIN.select(*arguments))


def test_the_indexer_orders_every_kind_of_score(latent):
    scores = [0.0, -torch.inf, 1e-30, torch.nan, 3e38, -1.0, 0.0, -torch.nan, 1.0, 1 + 2**-23, 0.0]
    batch, cache = cached(torch.tensor(scores)[:, None], [(10, 11)], 4)
    for weight in (1.0, -1.0):
        for count in range(1, 12):
            arguments = torch.ones(1, 1, 1), torch.full((1, 1), weight), batch, cache, count
            assert torch.equal(latent.select(*arguments), PLAIN.select(*arguments))


def test_a_token_ignores_a_later_key_that_has_overflowed(latent):
    keys = torch.randn(9, 8)
    keys[-1] = torch.inf
    batch, cache = cached(keys, [(0, 9)], 16)
    assert latent.attend(torch.randn(9, 4, 8), batch, cache, 8, 1.0)[:-1].isfinite().all()


def test_long_contexts_keep_their_bits_in_any_batch_pages_and_threads(module, latent):
    """Long enough for the splits to grow, and for partial results to need several waves."""
    end, tokens, heads, dim = 7000, 700, 2, 4
    keys, queries = torch.randn(end, dim), torch.randn(tokens, heads, dim)
    weights = torch.randn(tokens, heads)
    batch, cache = cached(keys, [(end - tokens, end)], 64)
    picks = latent.select(queries, weights, batch, cache, 500)
    sparse = latent.attend(queries, batch, cache, dim, 1.0, picks)
    dense = latent.attend(queries, batch, cache, dim, 1.0)

    for kernels, token in ((latent, 0), (latent, 699), (NativeKernels(module, 1).latent, 698)):
        start, alone = end - tokens + token, slice(token, token + 1)
        batch, cache = cached(keys, [(start, start + 1)], 7)
        assert torch.equal(
            kernels.select(queries[alone], weights[alone], batch, cache, 500), picks[alone]
        )
        arguments = queries[alone], batch, cache, dim, 1.0
        assert torch.equal(kernels.attend(*arguments, picks[alone]), sparse[alone])
        assert torch.equal(kernels.attend(*arguments), dense[alone])
        torch.testing.assert_close(dense[alone], PLAIN.attend(*arguments))


def test_what_would_leave_the_cache_is_refused(latent):
    batch, cache = cached(torch.randn(9, 8), [(7, 9)], 4)
    queries, weights = torch.randn(2, 3, 8), torch.randn(2, 3)
    for page in (-1, len(cache)):
        with pytest.raises(IndexError, match="slot"):
            latent.store(queries[:, 0].contiguous(), batch_of([(0, 2)], [[page]], 4), cache)
    for bad in (
        batch_of([(7, 9)], [[0, -1, 1]], 4),
        batch_of([(7, 9)], [[0, 1, len(cache)]], 4),
        replace(batch, context_tokens=batch.context_tokens + 4),
        replace(batch, context_tokens=batch.context_tokens - 8),
        replace(batch, row_starts=batch.row_starts * 2),
    ):
        with pytest.raises(IndexError, match="page"):
            latent.attend(queries, bad, cache, 8, 1.0)
        with pytest.raises(IndexError, match="page"):
            latent.select(queries, weights, bad, cache, 2)
    for position in (-1, 8):
        selected = torch.tensor([[0, position], [0, 1]], dtype=torch.int32)
        with pytest.raises(IndexError, match="selected position"):
            latent.attend(queries, batch, cache, 8, 1.0, selected)


def test_tensors_of_the_wrong_form_are_refused(latent):
    batch, cache = cached(torch.randn(9, 8), [(7, 9)], 4)
    queries, weights = torch.randn(2, 3, 8), torch.randn(2, 3)
    picks = latent.select(queries, weights, batch, cache, 2)
    for call, arguments in (
        (latent.multiply_heads, (queries, latent.pack_heads(torch.randn(3, 5, 7)))),
        (latent.store, (queries[:, 0], batch, cache)),
        (latent.store, (torch.randn(2, 4), batch, cache[..., :4])),
        (latent.store, (torch.randn(2, 8), batch, cache.double())),
        (latent.select, (queries, weights[:1], batch, cache, 2)),
        (latent.select, (queries, weights, batch, cache, 0)),
        (latent.attend, (queries[:1], batch, cache, 8, 1.0)),
        (latent.attend, (queries.half(), batch, cache, 8, 1.0)),
        (latent.attend, (queries.view(2, 6, 4), batch, cache, 4, 1.0)),
        (latent.attend, (queries, batch, cache, 9, 1.0)),
        (latent.attend, (queries, batch, cache, 8, 1.0, picks.long())),
        (latent.attend, (queries, batch, cache, 8, 1.0, picks[:, :0])),
    ):
        with pytest.raises(ValueError, match="expected"):
            call(*arguments)
