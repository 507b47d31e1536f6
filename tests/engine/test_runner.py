import random

import pytest
import torch

from engine.batch import Row
from engine.kernels import best_kernels
from engine.kernels.plain import PlainKernels
from engine.runner import Runner
from tests.models import FAMILIES, assert_reference, random_prompt, reference_logprobs
from wire.sampling import Sampling

GREEDY = Sampling(top_logprobs=0)
PAGES_PER_ROW = 40


def generate(runner, prompts, new_tokens, chunk_tokens):
    """Runs the prompts in one batch, in chunks, on scattered pages of a pool full of NaN."""
    pages = list(range(PAGES_PER_ROW * len(prompts)))
    random.Random(0).shuffle(pages)
    dtype = getattr(torch, runner.layout.dtype)
    pool = torch.full((len(pages), *runner.layout.page_shape), torch.nan, dtype=dtype)
    computed = [0] * len(prompts)
    outputs = [[] for _ in prompts]
    while active := [i for i, output in enumerate(outputs) if len(output) < new_tokens]:
        rows = {}
        for i in active:
            ids = prompts[i] + [token.id for token in outputs[i]]
            chunk = ids[computed[i] : computed[i] + chunk_tokens]
            sampling = GREEDY if computed[i] + len(chunk) == len(ids) else None
            rows[i] = Row(chunk, computed[i], pages[i :: len(prompts)], sampling)
            computed[i] += len(chunk)
        sampled = [i for i, row in rows.items() if row.sampling]
        for i, token in zip(sampled, runner.run(list(rows.values()), pool), strict=True):
            outputs[i].append(token)
    return outputs


def check(folder, prompts, outputs):
    for prompt, tokens in zip(prompts, outputs, strict=True):
        assert_reference(folder, prompt, [t.id for t in tokens], [t.logprob for t in tokens])


@pytest.mark.parametrize("kernels", [PlainKernels, lambda: best_kernels(2)], ids=["plain", "best"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_transformers(tiny_model, family, kernels):
    prompts = [random_prompt(n, n) for n in (1, 7, 8, 9, 50, 211)]
    runner = Runner(tiny_model(family), kernels(), "float32", page_size=8)
    check(tiny_model(family), prompts, generate(runner, prompts, 12, chunk_tokens=37))


@pytest.mark.slow
def test_smollm_equals_transformers(smollm):
    prompts = [random_prompt(n, n) for n in (5, 16, 150)]
    runner = Runner(smollm, best_kernels(2), "float32", page_size=16)
    check(smollm, prompts, generate(runner, prompts, 8, chunk_tokens=64))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.005)])
def test_16_bit_types_stay_close(tiny_model, dtype, tolerance):
    folder, prompt = tiny_model("llama3"), random_prompt(0, 100)
    runner = Runner(folder, best_kernels(2), dtype, page_size=16)
    [tokens] = generate(runner, [prompt], 10, chunk_tokens=64)
    expected = reference_logprobs(folder, prompt, [token.id for token in tokens])
    assert runner.layout.dtype == dtype
    for token, row in zip(tokens, expected, strict=True):
        assert token.logprob == pytest.approx(float(row[token.id]), abs=tolerance)
