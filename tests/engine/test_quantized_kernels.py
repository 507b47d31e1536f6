"""The CPU kernels with quantised weights, held to their own results with the same in float32."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from engine.batch import Batch, BatchRow
from engine.kernels.compiled import runnable_modules
from engine.kernels.experts import ClampedGlu, Expert
from engine.kernels.interface import DenseLayer, Rotation
from engine.kernels.native import NativeKernels
from engine.kernels.plain import PlainKernels
from engine.kernels.weight import QuantizedWeight

PLAIN = PlainKernels()
# Each is a kind, its scales' type, and whether it has zeros.
FORMS = [
    ("fp8", torch.float32, False),
    ("fp8", torch.bfloat16, False),
    ("mxfp4", torch.bfloat16, False),
    ("int4", torch.bfloat16, False),
    ("int4", torch.float16, True),
    ("int4", torch.float32, True),
]
each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def natives():
    """Each width of vector, on a different number of threads."""
    return [NativeKernels(module, 3 - i) for i, module in enumerate(runnable_modules())]


def random_codes(form, rows, inputs, group_size=32, ordered=False):
    kind, scale_dtype, has_zeros = form
    codes = torch.randint(256, (rows, inputs if kind == "fp8" else inputs // 2), dtype=torch.uint8)
    if kind == "fp8":
        codes[codes & 127 == 127] -= 1  # from NaN to the largest
    scales = torch.randn(rows, -(-inputs // group_size)) / (200 if kind == "fp8" else 8)
    scales /= inputs**0.5
    if kind == "mxfp4":
        scales = scales.abs().log2().round().exp2()
    return QuantizedWeight(
        kind,
        codes,
        scales.to(scale_dtype),
        group_size,
        torch.randint(17, scales.shape, dtype=torch.uint8) if has_zeros else None,
        input_order=torch.randperm(inputs) if ordered else None,
    )


@each_form
@settings(max_examples=20)
@given(
    tokens=st.integers(1, 14) | st.integers(15, 220),
    out_size=st.integers(1, 150),
    in_size=st.integers(1, 70) | st.integers(700, 1700),
    group_size=st.sampled_from([8, 24, 32, 128, 1000, 2**40]),
    ordered=st.booleans(),
    gated=st.booleans(),
)
@example(tokens=200, out_size=133, in_size=1539, group_size=40, ordered=True, gated=True)
@example(tokens=97, out_size=161, in_size=1026, group_size=1026, ordered=False, gated=False)
def test_a_product_has_the_bits_of_the_dequantised_one_in_any_batch(
    natives, form, tokens, out_size, in_size, group_size, ordered, gated
):
    in_size += 0 if form[0] == "fp8" else in_size % 2
    rows = 2 * out_size if gated else out_size
    weight = random_codes(form, rows, in_size, min(group_size, 2 * in_size), ordered)
    x, bias = torch.randn(tokens, in_size), torch.randn(rows)
    residual = torch.randn(tokens, out_size)

    def compute(kernels, weight, x, sizes):
        if gated:
            matrix = kernels.pack_gated(weight, bias)
            return torch.cat([kernels.gated_linear(part, matrix) for part in x.split(sizes)])
        matrix = kernels.pack(weight, bias)
        parts = zip(x.split(sizes), residual.clone().split(sizes), strict=True)
        return torch.cat([kernels.linear(part, matrix, added) for part, added in parts])

    gathered = x[:, weight.input_order].contiguous() if ordered else x
    expected = compute(natives[0], weight.dequantize(), gathered, tokens)
    # A few tokens take another path than many, with a loop for each number.
    cuts = torch.tensor([0, 1, 3, 6, 10, 15, 21, 28, 40, 53, 300])
    growing = cuts.clamp(max=tokens).diff().tolist()
    for kernels in natives:
        assert torch.equal(compute(kernels, weight, x, tokens), expected)
        assert torch.equal(compute(kernels, weight, x, growing), expected)
    assert_close(compute(PLAIN, weight, x, tokens), expected, atol=2e-5, rtol=2e-5)


def test_plain_kernels_join_a_large_matrix_from_slabs():
    weight, x = random_codes(FORMS[3], 700, 2048), torch.randn(3, 2048)
    assert_close(PLAIN.linear(x, PLAIN.pack(weight, None)), x @ weight.dequantize().T)


@each_form
@pytest.mark.parametrize("ordered", [False, True])
def test_embed_returns_the_rows_exactly(natives, form, ordered):
    weight, ids = random_codes(form, 131, 150, 24, ordered), torch.randperm(131)
    for kernels in [*natives, PLAIN]:
        rows = kernels.embed(ids, kernels.pack(weight, None))
        assert torch.equal(
            rows[:, weight.input_order] if ordered else rows, weight.dequantize()[ids]
        )


def test_mxfp4_has_the_bits_of_bfloat16_weights_at_every_scale(natives):
    """Pages of GPT-OSS were stored when its experts were kept in bfloat16."""
    scales = torch.arange(-127, 126.0, dtype=torch.float64).exp2().bfloat16()[:, None]
    weight = replace(random_codes(FORMS[2], len(scales), 32), scales=scales)
    for kernels in natives:
        matrices = [kernels.pack(each, None) for each in (weight, weight.dequantize().bfloat16())]
        for x in torch.randn(10, 32).div(100).split([1, 9]):
            assert torch.equal(*(kernels.linear(x, matrix) for matrix in matrices))


@each_form
def test_weights_stay_as_small_as_they_came(natives, form):
    weight = random_codes(form, 128, 256)
    given_bytes = sum(
        t.nbytes for t in (weight.codes, weight.scales, weight.zeros) if t is not None
    )
    for kernels in natives:
        assert kernels.pack(weight, None).owners[0].nbytes == given_bytes
    assert PLAIN.pack(weight, None).weight is weight


@each_form
@pytest.mark.parametrize("activation", ["silu", "relu2", ClampedGlu(1.702, 1.5)], ids=str)
def test_experts_have_the_bits_of_dequantised_ones(natives, form, activation):
    rows = 40 if activation == "relu2" else 80
    experts = [Expert(random_codes(form, rows, 72), random_codes(form, 72, 40)) for _ in range(5)]
    widened = [Expert(each.gate_up.dequantize(), each.down.dequantize()) for each in experts]
    x, routing = torch.randn(14, 72), PLAIN.experts.route(torch.randn(14, 5), 2, True)

    def mix(kernels, experts):
        return kernels.experts.mix(x, kernels.experts.pack(experts, 5, activation), *routing)

    for kernels in natives:
        assert torch.equal(mix(kernels, experts), mix(kernels, widened))
        assert_close(mix(kernels, experts), mix(PLAIN, experts))


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_fused_stack_takes_any_mixture_of_forms(natives, tokens):
    qkv, output = random_codes(FORMS[0], 64, 40), random_codes(FORMS[2], 40, 32)
    gate_up, down = random_codes(FORMS[3], 96, 40), random_codes(FORMS[4], 40, 48, ordered=True)
    x, norm, angles = torch.randn(tokens, 40), torch.randn(40), torch.randn(tokens, 8)
    batch = Batch.of([BatchRow([0] * tokens, 0, [0], None)], 16)

    def run(kernels, weights):
        qkv, output, down = (kernels.pack(weights[i], None) for i in (0, 1, 3))
        gate_up = kernels.pack_gated(weights[2], None)
        stack = kernels.fuse([DenseLayer(norm, qkv, None, output, norm, gate_up, "silu", down, 1)])
        pool = torch.zeros(1, 1, 1, 2, 16, 16)
        return stack(x.clone(), Rotation(angles.cos(), angles.sin()), batch, pool)

    widened = [weight.dequantize() for weight in (qkv, output, gate_up, down)]
    # Outputs in the order in which `down` takes them.
    widened[2] = widened[2][torch.cat([down.input_order, 48 + down.input_order])]
    for kernels in natives:
        assert torch.equal(run(kernels, [qkv, output, gate_up, down]), run(kernels, widened))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_size": 7}, "whole bytes"),
        ({"group_size": 8}, "16 contiguous elements"),
        ({"zeros": torch.zeros(4, 1, dtype=torch.uint8)}, "8 contiguous elements"),
        ({"input_order": torch.arange(1, 33)}, "each of 32 inputs once"),
    ],
)
def test_parts_that_disagree_raise_before_memory_is_touched(natives, change, message):
    with pytest.raises(ValueError, match=message):
        natives[0].pack(replace(random_codes(FORMS[3], 4, 32, 16), **change), None)
