"""Which of torch's functions round a token alike in every batch, and exact versions of others.

On a CPU some compute a tensor's last elements without vectors, and so round them differently. On a
GPU the order of a sum follows the tensor's shape.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine.kernels.sigmoid import times_gelu, times_sigmoid

_MOVING = """
    get set getitem setitem len size dim numel is_floating_point is_contiguous view view_as reshape
    reshape_as flatten unflatten squeeze unsqueeze transpose t permute movedim expand expand_as
    contiguous clone detach copy to type type_as float long int bool cat concat stack split chunk
    unbind narrow repeat repeat_interleave pad gather scatter index_select take_along_dim
    masked_fill where fill zero zeros ones full empty zeros_like ones_like full_like empty_like
    new_zeros new_ones new_full new_empty one_hot view_as_complex view_as_real dropout dropout1d
"""
_CHOOSING = """
    eq ne lt le gt ge and or invert logical_not logical_and logical_or max min amax amin argmax
    maximum minimum clamp clamp_min clamp_max clip relu abs sign
"""
_ROUNDED_ONCE = """
    add radd iadd sub rsub isub subtract mul rmul imul multiply div truediv rtruediv itruediv rdiv
    neg square sqrt rsqrt reciprocal floor floordiv floor_divide
"""
# torch pads the last vector for these. It gives a row of the last two to one thread, or one block.
_ALIKE_EVERYWHERE = "exp expm1 log log1p tanh erf cos sin polar softmax log_softmax layer_norm"
_EXACT = frozenset(f"{_MOVING} {_CHOOSING} {_ROUNDED_ONCE} {_ALIKE_EVERYWHERE}".split())
_EXACT_POWERS = (2, 3, 0.5, -0.5, -1)
# Of a sum in a product of two activations, all of whose terms are in memory at once.
_MOST_TERMS = 8


def name_of(function: Callable[..., Any]) -> str:
    name: str = function.__name__
    return name.strip("_")


def is_exact(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    name = name_of(function)
    if name == "pow":
        return not isinstance(args[1], Tensor) and args[1] in _EXACT_POWERS
    if name in ("softmax", "log_softmax"):
        return kwargs.get("dim", args[1] if len(args) > 1 else None) in (-1, args[0].ndim - 1)
    if name in _ROUNDED_ONCE.split() and _has_complex(args):
        return False
    return name in _EXACT and "alpha" not in kwargs


def exact_version(function: Callable[..., Any], args: Any) -> Callable[..., Any] | None:
    name = function.__name__
    if name in ("mul", "__mul__"):
        return _complex_product if _has_complex(args) else None
    if name == "matmul":
        is_small = (
            all(isinstance(x, Tensor) and x.ndim > 1 for x in args)
            and args[0].shape[-1] <= _MOST_TERMS
        )
        return _small_product if is_small else None
    return _EXACT_VERSIONS.get(name)


def with_exact_versions(forward: Callable[..., Any]) -> Callable[..., Any]:
    """It costs microseconds for each call into torch, so only the modules that need it get it."""

    @wraps(forward)
    def exact_forward(*args: Any, **kwargs: Any) -> Any:
        with _ExactFunctions():
            return forward(*args, **kwargs)

    return exact_forward


class _ExactFunctions(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (exact_version(function, args) or function)(*args, **kwargs or {})


def _has_complex(args: Any) -> bool:
    return any(isinstance(each, Tensor) and each.is_complex() for each in args)


def _complex_product(first: Tensor, second: Tensor | float) -> Tensor:
    if not isinstance(second, Tensor) or not second.is_complex():
        return torch.complex(first.real * second, first.imag * second)
    if not first.is_complex():
        return _complex_product(second, first)
    real = first.real * second.real - first.imag * second.imag
    return torch.complex(real, first.real * second.imag + first.imag * second.real)


def _sigmoid(x: Tensor) -> Tensor:
    return times_sigmoid(torch.ones_like(x), x)


def _silu(x: Tensor, inplace: bool = False) -> Tensor:
    return times_sigmoid(x if inplace else x.clone(), x)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return times_gelu(torch.ones_like(x), x)
    return torch.mul(x.float(), 0.5**0.5).erf_().add_(1).mul_(x).mul_(0.5).to(x.dtype)


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = x.float() * beta
    return torch.where(scaled > threshold, x, (scaled.exp().log1p_() / beta).to(x.dtype))


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """Adds one half to the other until one element is left."""
    if not x.is_floating_point():
        return torch.sum(x, dim, keepdim, dtype=dtype)
    dims, total = _dims(x, dim), x.float()
    for each in dims:
        while (size := total.shape[each]) > 1:
            low, high, odd = total.split([size // 2, size // 2, size % 2], each)
            total = torch.cat([low + high, odd], each) if size % 2 else low + high
    return (total if keepdim else total.squeeze(dims)).to(dtype or x.dtype, copy=True)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    count = math.prod(x.shape[each] for each in _dims(x, dim))
    return (_sum(x, dim, keepdim, torch.float32) / count).to(dtype or x.dtype)


def _std(x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    count = math.prod(x.shape[each] for each in _dims(x, dim)) - unbiased
    squares = (x.float() - _mean(x.float(), dim, keepdim=True)).square_()
    return (_sum(squares, dim, keepdim) / count).sqrt_().to(x.dtype)


def _small_product(first: Tensor, second: Tensor) -> Tensor:
    return _sum(first[..., None] * second[..., None, :, :], -2)


def _dims(x: Tensor, dim: Any) -> list[int]:
    if dim is None:
        return list(range(x.ndim))
    return [dim] if isinstance(dim, int) else list(dim)


def _rms_norm(x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    squares = _mean(x.float().square(), range(-len(normalized_shape), 0), keepdim=True)
    normed = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (normed if weight is None else normed * weight).to(x.dtype)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, **_: bool) -> Any:
    """On a GPU, torch's breaks ties by a method that depends on the number of rows."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    values, indices = (each.narrow(dim, 0, k).contiguous() for each in (values, indices))
    return torch.return_types.topk((values, indices))


_EXACT_VERSIONS: dict[str, Callable[..., Any]] = {
    "sigmoid": _sigmoid,
    "silu": _silu,
    "gelu": _gelu,
    "softplus": _softplus,
    "sum": _sum,
    "mean": _mean,
    "std": _std,
    "rms_norm": _rms_norm,
    "topk": _topk,
}
