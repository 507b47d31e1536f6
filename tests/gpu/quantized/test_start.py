"""A GPU worker with quantised weights: its start-up checks, and what it then serves."""

import pytest
import torch
import transformers

from engine.cuda.graphs import decode_buckets
from engine.cuda.runner import CudaRunner
from engine.kernels.triton_ops.quantized import product
from engine.self_check import kernels as kernels_check
from engine.self_check.kernel_checks import KernelCheck
from tests.generation import generate, nan_pools
from tests.gpu.loading import captured_graphs
from tests.gpu.test_self_check import failed_kernels, note_compiled_forms, start
from wire.errors import StartupError

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
PROMPTS = [[5], [9, 30, 2]]
PRODUCTS = {"linear", "gated_linear", "experts"}


@pytest.fixture
def start_with(tmp_path, gpu, monkeypatch):
    """A layer with an MLP and one with experts, with made-up weights."""
    # These are slow in the interpreter, and have tests of their own.
    monkeypatch.setattr("engine.cuda.loader.rehearse", lambda *_, **__: 1)
    monkeypatch.setattr(kernels_check, "sampler_fault", lambda *_: None)
    for kernel in ("attention", "rope", "rms_norm", "expert_routing"):
        monkeypatch.setattr(KernelCheck, kernel, lambda *_: None)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "intermediate_size": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    counts |= {"vocab_size": 32, "num_experts": 2, "num_experts_per_tok": 2}

    def run(quantization, **settings):
        options = sizes | counts | {"mlp_only_layers": [0], "quantization_config": quantization}
        transformers.AutoConfig.for_model("qwen3_moe", **options).save_pretrained(tmp_path)
        return start(tmp_path, gpu, load_format="dummy", **{"dtype": "bfloat16"} | settings)

    return run


def logprobs(loaded, gpu, buckets=()):
    model, pools = loaded.model, nan_pools(loaded.model, gpu.device)
    graphs = captured_graphs(model, pools, gpu, buckets) if buckets else None
    answers = generate(CudaRunner(model, pools, gpu, graphs, plain_sampling=True), PROMPTS, 2, 3)
    return [(token.id, token.logprob) for answer in answers for token in answer]


def spoil_operands(monkeypatch, spoil):
    """`spoil` changes the inputs of every quantised product, and their scales."""
    prepare = product.prepare_inputs
    monkeypatch.setattr(product, "prepare_inputs", lambda *args: spoil(*prepare(*args)))


def test_sound_kernels_pass_and_only_what_was_checked_serves(start_with, gpu, monkeypatch):
    launched = set()
    note_compiled_forms(monkeypatch, launched)
    loaded, fallbacks = start_with(FP8)
    checked = set(launched)
    assert logprobs(loaded, gpu, decode_buckets(2)[-1:]) == logprobs(loaded, gpu)
    assert not fallbacks.parts
    ours = {"_quantized_linear_kernel", "_expert_matmul_kernel"}
    assert ours <= {form[0] for form in checked}
    assert not ours & {form[0] for form in launched - checked}


def lose_inputs(x, scales):
    lost = x.view(torch.uint8).clone()
    lost[:, : lost.shape[1] // 16] = 0
    return lost.view(x.dtype), scales


def scale_by_batch(x, scales):
    return (
        (x, scales * (1 + len(x) / 4096)) if scales is not None else (x * (1 + len(x) / 4096), None)
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lose_inputs, "differ from torch's"), (scale_by_batch, "depends on its batch")],
)
def test_a_fault_in_quantised_products_stops_the_start(start_with, monkeypatch, spoil, cause):
    """Though FP8 inputs are given a wide tolerance."""
    spoil_operands(monkeypatch, spoil)
    with pytest.raises(StartupError) as error:
        start_with(FP8)
    assert failed_kernels(error, cause) == PRODUCTS


def test_torch_stands_in_with_the_same_answers(start_with, gpu, monkeypatch, caplog):
    expected = logprobs(start_with(GPTQ, dtype="float32")[0], gpu)
    spoil_operands(monkeypatch, lose_inputs)
    loaded, _ = start_with(GPTQ, dtype="float32", deterministic=False)
    assert {message.split()[1] for message in caplog.messages} == PRODUCTS
    torch.testing.assert_close(logprobs(loaded, gpu), expected, atol=1e-5, rtol=0)
