"""Each function that the back end counts as exact gives a row the same bits in any batch."""

import pytest
import torch
from torch.nn import functional

from engine.transformers_backend.exact_functions import with_exact_versions

FUNCTIONS = {
    # torch's own.
    **{name: getattr(torch, name) for name in ("exp", "expm1", "tanh", "erf", "cos", "sin")},
    "logarithms": lambda x: x.abs().log() + x.abs().log1p(),
    "roots": lambda x: x.abs().sqrt() + x.abs().rsqrt() + x.reciprocal(),
    "powers": lambda x: sum(x.abs().pow(power) for power in (2, 3, 0.5, -0.5, -1)),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(-1),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[1:]),
    # Replaced.
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus": lambda x: functional.softplus(10 * x, 0.8),
    "sum": lambda x: x.view(-1, 7, 3).sum(1),
    "mean": lambda x: x.view(-1, 7, 3).mean((1, 2)),
    "std": lambda x: torch.std(x, dim=-1, keepdim=True, unbiased=False),
    "rms_norm": lambda x: functional.rms_norm(x, x.shape[1:], eps=0.1),
    "topk": lambda x: x.topk(3).values + x.topk(3, largest=False).indices,
    "matmul": lambda x: x.view(-1, 7, 3) @ x.view(-1, 3, 7),
    "complex": lambda x: torch.view_as_real(torch.polar(x.abs(), x) * torch.polar(x * x, -x) * 0.3),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_equals_torchs_and_ignores_the_batch(name):
    x = 2 * torch.randn(300, 21, generator=torch.Generator().manual_seed(0))
    exact = with_exact_versions(FUNCTIONS[name])
    torch.testing.assert_close(exact(x), FUNCTIONS[name](x))
    assert torch.equal(exact(x), torch.cat([exact(row) for row in x.split(1)]))
