"""The operations that models are made of, once per kind of device."""

from typing import Any

from engine.kernels.interface import Kernels
from engine.kernels.plain import PlainKernels


def best_kernels(threads: int) -> Kernels[Any]:
    """The fastest kernels that this machine can run, on at most `threads` threads."""
    return PlainKernels()
