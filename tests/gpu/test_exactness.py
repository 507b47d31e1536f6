"""On a GPU too, a token's numbers depend on the tokens before it and on nothing else."""

import heapq
import random
from dataclasses import replace

import pytest
import torch

from engine.batch import Batch, BatchRow, Scoring
from engine.cuda.graphs import Bucket, decode_buckets
from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.attention import prefill, splits
from engine.kernels.triton_ops.backend import TritonKernels
from engine.kernels.triton_ops.matmul import tokens_of_each_tiling
from tests.generation import POOL_PAGES, row_of
from tests.gpu.loading import load_runner
from tests.models import random_prompt, save_tiny_model
from wire.keys import pages_for

HEADS, HEAD_DIM, PAGE_SIZE = 3, 16, 7


def kernels_on(multiprocessors, dtype=torch.bfloat16):
    gpu = Architecture.current()._replace(multiprocessors=multiprocessors)
    return TritonKernels(dtype, gpu=gpu)


class Sequence:
    """One sequence's queries and KV, of which a batch takes any spans."""

    def __init__(self, device, tokens, window=None, has_sinks=False, dtype=torch.bfloat16):
        torch.manual_seed(tokens)
        self._pages = list(range(pages_for(tokens, PAGE_SIZE)))[::-1]
        self._pool = torch.randn(len(self._pages), 1, 1, 2, PAGE_SIZE, HEAD_DIM).to(device, dtype)
        self._queries = torch.randn(tokens, HEADS * HEAD_DIM).to(device, dtype)
        self._options = window, torch.randn(HEADS, device=device) if has_sinks else None
        self._seen = {}
        self.compared = 0

    def attend(self, spans, multiprocessors):
        """Asserts that each query gets what it got in any batch before."""
        rows = [BatchRow([0] * len(span), span.start, self._pages, None) for span in spans]
        batch = Batch.of(rows, PAGE_SIZE).moved(lambda tensor: tensor.to(self._pool.device))
        kernels = kernels_on(multiprocessors, self._pool.dtype)
        out = kernels.attend(self._queries[batch.positions], batch, self._pool, 0, *self._options)
        for position, result in zip(batch.positions.tolist(), out.tolist(), strict=True):
            self.compared += position in self._seen
            assert self._seen.setdefault(position, result) == result, position


@pytest.fixture
def planned_parts(monkeypatch):
    parts, plan = [], prefill.plan

    def noting(batch, *args):
        planned = plan(batch, *args)
        parts.append(planned.parts[: len(batch.context_tokens)].tolist())
        return planned

    monkeypatch.setattr(prefill, "plan", noting)
    return parts


# In float32, since rounding the output to 16 bits would hide nearly every other order of sums.
@pytest.mark.parametrize(
    ("dtype", "tokens", "window", "has_sinks"),
    [
        (torch.float32, 530, None, True),
        (torch.float32, 560, 270, False),
        (torch.bfloat16, 600, 100, True),
    ],
    ids=str,
)
def test_attention_in_any_chunks_and_batches(device, dtype, tokens, window, has_sinks):
    sequence, rng = Sequence(device, tokens, window, has_sinks, dtype), random.Random(tokens)
    start = tokens - 24
    sequence.attend([range(start, tokens)], 1)
    for multiprocessors in (1, 40):
        firsts = [rng.randrange(start, tokens - 6) for _ in range(2)]
        sequence.attend([range(t, t + 1) for t in firsts], multiprocessors)
        spans = [range(firsts[0], firsts[0] + 6), range(1), range(firsts[1], firsts[1] + 1)]
        sequence.attend(spans, multiprocessors)
    assert sequence.compared == 19


def test_a_short_turn_on_a_long_prefix_is_shared_out_with_the_same_bits(device, planned_parts):
    """It reaches splits that are larger than the least."""
    sequence, turn = Sequence(device, 4700, dtype=torch.float16), range(4660, 4700)
    sequence.attend([turn], 1)
    sequence.attend([range(2), turn], 132)
    sequence.attend([turn[-1:]], 132)
    assert planned_parts == [[9], [1, 18]]
    assert sequence.compared == 41


def test_a_full_workspace_changes_no_bit(device, planned_parts, monkeypatch):
    sequence = Sequence(device, 300, dtype=torch.float32)
    prompts = [range(290, 293), range(297, 300)]
    decoding = [range(t, t + 1) for t in (290, 291, 292, 297, 299)]
    sequence.attend(prompts, 40)
    monkeypatch.setattr(splits, "_WORKSPACE_BYTES", 8 * HEADS * (HEAD_DIM + 2) * 4)
    sequence.attend(prompts, 40)
    sequence.attend(decoding, 40)
    assert planned_parts == [[2, 2], [2, 1]]


def test_more_rows_than_the_plan_reads_at_once(device):
    rows = [BatchRow([0] * (1 + row % 2), 300 * (row == 299), [0] * 50, None) for row in range(300)]
    batch = Batch.of(rows, PAGE_SIZE).moved(lambda tensor: tensor.to(device))
    planned = prefill.plan(batch, None, 2, 3, 128, 132, 1000)
    assert planned.item_ends[:300].tolist() == [*range(2, 600, 2), 602]
    assert (planned.parts[299], planned.first_parts[299]) == (2, 0)


@pytest.mark.parametrize(
    ("cached", "new", "is_split"),
    [(100_000, 256, True), (100_000, 1088, True), (100_000, 2176, True), (0, 4096, False)],
)
def test_an_h100_is_kept_busy_by_turns_of_any_length(device, cached, new, is_split):
    """Llama-3.1-8B's heads. Each item goes to the program that is free first."""
    batch = Batch.of([BatchRow([0] * new, cached, [0] * 7000, None)], 16).moved(
        lambda t: t.to(device)
    )
    planned = prefill.plan(batch, None, 8, 4, 128, 132, 16_000)
    parts, end = int(planned.parts[0]), cached + new
    assert (parts > 1) == is_split
    if is_split:
        of_key = [splits.most_splits(key + 1, None) for key in range(0, end, 256)]
        sizes = [of_key.count(split) for split in range(of_key[-1], of_key[-1] - parts + 1, -1)]
        loads = [0] * 132
        for size in [len(of_key) - sum(sizes), *sizes]:
            for _ in range(int(planned.item_ends[0]) // parts):
                heapq.heapreplace(loads, loads[0] + size)
        assert sum(loads) / (132 * max(loads)) > 0.9


def test_the_host_counts_splits_as_the_documentation_does():
    reaches = [256, 257, 4096, 4097, 128 << 10, 1 << 20]
    assert [splits.most_splits(tokens, None) for tokens in reaches] == [1, 2, 16, 17, 56, 80]


@pytest.mark.parametrize("form", ["residual", "gated"])
def test_products_in_every_tiling(device, form):
    torch.manual_seed(0)
    kernels = kernels_on(4, torch.float16)
    weights = [torch.randn(rows, 200, device=device) / 14 for rows in (128, 256)]
    x = torch.randn(400, 200).to(device, torch.float16)
    tilings = 0
    for weight in weights:
        matrix = kernels.pack(weight, weight[:, 0])

        def product(x, matrix=matrix):
            if form == "gated":
                return kernels.gated_linear(x, matrix)
            return kernels.linear(x, matrix, x[:, :1].repeat(1, len(matrix.weight)))

        whole = product(x)
        for tokens in tokens_of_each_tiling(kernels.gpu, matrix.weight, len(x)):
            assert torch.equal(product(x[-tokens:]), whole[-tokens:]), tokens
            tilings += 1
    assert tilings >= 4


@pytest.mark.parametrize(
    ("family", "dtype", "kv_dtype"),
    [
        ("gemma3", "float16", "auto"),
        ("gpt-oss", "bfloat16", "auto"),
        ("qwen3-next", "float32", "auto"),
        ("mistral-window", "bfloat16", "fp8"),
    ],
)
def test_whole_models_in_any_batches_chunks_and_graphs(tmp_path, gpu, family, dtype, kv_dtype):
    sizes = {"sliding_window": 5, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    folder = save_tiny_model(tmp_path, family, **sizes)
    sequences = [random_prompt(n, n + 1) for n in (9, 4)]

    def score(steps, buckets):
        runner, pools = load_runner(
            folder, gpu, buckets, dtype=dtype, kv_cache_dtype=kv_dtype, page_size=4
        )
        scored = [[] for _ in sequences]
        for step in steps:
            rows = []
            for index, length in step.items():
                start, pages = len(scored[index]), list(range(index, POOL_PAGES, 2))
                token_ids = sequences[index][start : start + length + 1]
                row = row_of(runner.model, token_ids[:-1], start, pages, None)
                rows.append(replace(row, scoring=Scoring(token_ids[1:], 2)))
            tokens = iter(runner.launch(rows)())
            for index, length in step.items():
                scored[index] += [next(tokens) for _ in range(length)]
        return scored, pools

    expected, expected_pools = score([{0: 9}, {1: 4}], ())
    # A padded prompt graph, a decode graph, an eager mixed batch, and a padded decode graph.
    steps = [{0: 2}, {1: 1, 0: 1}, {0: 5, 1: 1}, {1: 2}, {0: 1}]
    actual, pools = score(steps, [Bucket(True, 3, 2), decode_buckets(2)[-1]])
    assert actual == expected
    for component, pool in pools.items():
        assert torch.equal(pool.view(torch.uint8), expected_pools[component].view(torch.uint8))


def test_tied_experts_go_by_their_numbers_and_nan_still_chooses(device):
    logits = torch.tensor([[1, 2, 1, 2, 1], [torch.nan] * 5]).to(device, torch.bfloat16)
    chosen, _ = TritonKernels(torch.bfloat16).experts.route(logits, 3, True)
    assert chosen.tolist() == [[1, 3, 0], [0, 1, 2]]
