"""Times an MLP and a layer of experts in each quantisation scheme, and in 16 bits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.isolation import Result
from benchmarks.gpu.peers import median_s
from benchmarks.gpu.schemes import SCHEMES
from benchmarks.gpu.workloads import UNQUANTIZED, Setup
from engine.cuda.gpu import Gpu
from engine.kernels.experts import Expert
from engine.kernels.triton_ops.backend import TritonKernels
from engine.kernels.weight import Weight

_EXPERTS_PER_TOKEN = 2


def measure_quantized(
    gpu: Gpu, setup: Setup, rows: list[str], emit: Callable[[Result], None]
) -> None:
    emit({})
    for row in rows:
        emit({"times_s": _times_s(gpu, setup, row)})


def _times_s(gpu: Gpu, setup: Setup, scheme: str) -> dict[str, float]:
    """In graphs, since a launch from Python takes longer than the smallest products."""
    dtype, device = getattr(torch, setup.shape["dtype"]), gpu.device
    hidden_size, kernels = setup.shape["hidden_size"], TritonKernels(dtype)

    def weight(outputs: int, inputs: int) -> Weight:
        if scheme == UNQUANTIZED:
            return torch.randn(outputs, inputs, dtype=dtype, device=device).mul_(inputs**-0.5)
        return SCHEMES[scheme].random_weight(outputs, inputs, device)

    def expert(inner_size: int) -> Expert:
        return Expert(weight(2 * inner_size, hidden_size), weight(hidden_size, inner_size))

    dense = expert(setup.shape["intermediate_size"])
    gate_up, down = kernels.pack_gated(dense.gate_up, None), kernels.pack(dense.down, None)
    experts = (expert(setup.expert_inner_size) for _ in range(setup.experts))
    bank = kernels.experts.pack(experts, setup.experts, "silu")

    def mlp(x: Tensor) -> Tensor:
        return kernels.linear(kernels.gated_linear(x, gate_up), down)

    works = {}
    for tokens in (1, setup.batch_rows, setup.prompt_tokens):
        x = torch.randn(tokens, hidden_size, dtype=dtype, device=device)
        works[f"MLP, {tokens:,}"] = partial(mlp, x)
        if tokens > 1:  # one token's experts would stay in L2
            routing = torch.rand(tokens, setup.experts, device=device).topk(_EXPERTS_PER_TOKEN)
            mix = partial(kernels.experts.mix, x, bank, routing.indices, routing.values)
            works[f"Experts, {tokens:,}"] = mix
    return {
        name: median_s(gpu, gpu.capture(work), setup.rounds, setup.timed_steps)
        for name, work in works.items()
    }
