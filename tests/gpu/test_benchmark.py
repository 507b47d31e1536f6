import re

import pytest
import torch
import transformers

from bench import gpu as bench
from engine.kernels.plain import PlainKernels
from engine.model import Model
from wire.settings import Settings


def test_the_work_that_llama_8b_is_credited_with(tmp_path):
    transformers.AutoConfig.for_model("llama", **bench.LLAMA_8B).save_pretrained(tmp_path)
    settings = Settings("8b", load_format="dummy")
    model = Model(tmp_path, settings, PlainKernels(), torch.device("meta"))
    # Its 8.03 billion weights less the input embedding's 0.525, and 128 KiB of KV a token.
    decode_bytes = bench.decode_bytes(model, bench.Workload("", 64, 2048, 1))
    assert decode_bytes == pytest.approx(2 * 7.505e9 + 64 * 2048 * 2**17, rel=1e-3)
    prefill_flop = bench.prefill_flop(model, bench.Workload("", 1, 0, 4096))
    assert prefill_flop == pytest.approx(57.2e12 + 4.4e12, rel=1e-3)


def test_the_benchmark_runs_to_its_end_on_a_tiny_shape(tiny_model, gpu):
    config = transformers.AutoConfig.from_pretrained(tiny_model("llama3"), num_hidden_layers=1)
    sizes = bench.Sizes(2, context_tokens=8, prompt_tokens=16, timed_steps=1, matrix_size=32)
    report = "\n".join(bench.benchmark(gpu, config, sizes))
    times_ms = [float(time_ms) for time_ms in re.findall(r"\| (\d+\.\d\d) ", report)]
    assert len(times_ms) == 12
    assert all(times_ms)
