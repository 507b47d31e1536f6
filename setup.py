"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("engine/kernels/csrc")

kernels = Extension(
    "engine.kernels._avx2",
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    libraries=["m"],
    extra_compile_args=[
        "-std=gnu11",
        "-O2",
        "-Wall",
        "-Wextra",
        "-fvisibility=hidden",
        # Left to fuse, the compiler would round a token differently in each copy of a loop.
        "-ffp-contract=off",
    ],
)

setup(
    ext_modules=[kernels] if sysconfig.get_platform() == "linux-x86_64" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    # The C sources belong in the source archive alone.
    include_package_data=False,
)
