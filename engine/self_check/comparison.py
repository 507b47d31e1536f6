"""How a check judges a result."""

import torch
from torch import Tensor

# In units of a type's precision: the two versions round at different places, about five in all.
_ROUNDINGS = 6
# Some containers have torch multiply float32 as tf32.
_LEAST_TOLERANCE = 5e-3
# For inputs in FP8: one near a tie may round either way, and may decide a result.
FP8_TOLERANCE = torch.finfo(torch.float8_e4m3fn).eps


class Mismatch(Exception):
    """Its text is a clause that says what is wrong."""


def expect_close(
    actual: Tensor, expected: Tensor, dtype: torch.dtype, least_tolerance: float = 0.0
) -> None:
    """Takes [tokens, features], computed in `dtype`.

    Trained weights make some features far larger than others, and a sum that cancels keeps the
    error of its terms. So an element may err by a share of its row's and its column's size too.
    Integers must be equal.
    """
    actual, expected = actual.float(), expected.float()
    known = expected.isfinite()
    squares = expected.square().masked_fill_(~known, 0)
    scale = squares.sqrt() + squares.mean(0).sqrt() + squares.mean(1, keepdim=True).sqrt()
    tolerance = 0.0
    if dtype.is_floating_point:
        tolerance = max(_ROUNDINGS * torch.finfo(dtype).eps, _LEAST_TOLERANCE, least_tolerance)
    # Not `>`, which a NaN would pass.
    wrong = known & ~((actual - expected).abs() <= tolerance * scale)
    if count := int(wrong.sum()):
        raise Mismatch(f"{count} of its {wrong.numel()} results differ from torch's")


def expect_same_bits(first: Tensor, second: Tensor, cause: str) -> None:
    if not bool(((first == second) | (first.isnan() & second.isnan())).all()):
        raise Mismatch(cause)


def cause_of(error: Exception) -> str:
    """One line. A compiler's report ends with its point, and CUDA's begins with it."""
    if isinstance(error, Mismatch):
        return str(error)
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"{type(error).__name__}: {line.strip()[:200]}"
