"""The operations that models are made of, once per kind of device."""

import sysconfig
from typing import Any

import torch

from engine.kernels.interface import Kernels
from engine.kernels.plain import PlainKernels
from wire.errors import StartupError


def best_kernels(threads: int) -> Kernels[Any]:
    """The fastest kernels that this machine can run, on at most `threads` threads."""
    # setup.py builds the compiled module on this platform alone.
    if sysconfig.get_platform() == "linux-x86_64":
        try:
            from engine.kernels import _avx2, native
        except ImportError as error:
            raise StartupError(
                f"the compiled CPU kernels did not load, so reinstall kvrelay with pip: {error}"
            ) from error
        if _avx2.cpu_is_supported():
            # What is left to torch is small, and its OpenMP threads would spin against ours.
            torch.set_num_threads(1)
            return native.NativeKernels(threads)
    torch.set_num_threads(threads)
    return PlainKernels()
