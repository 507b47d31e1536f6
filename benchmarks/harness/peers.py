"""Starts the servers that kvrelay is compared with, on the same cores."""

import argparse
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.harness.servers import Server, running

THREADS = len(os.sched_getaffinity(0))


def add_llama_cpp_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument("--llama-server", required=required, help="a natively built llama-server")
    parser.add_argument("--gguf", required=required, help="the same model, in f16 or bf16")


def running_llama_cpp(
    command: str, gguf: str, flags: Sequence[str]
) -> AbstractContextManager[Server]:
    return running([command, "-m", gguf, "--offline", "-t", str(THREADS), *flags], "/health")


def running_vllm(
    command: str, model_folder: Path, flags: Sequence[str]
) -> AbstractContextManager[Server]:
    """`command` is in a virtual environment that has vLLM's CPU build."""
    environ = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB
        # By default it keeps a core for its HTTP server, which the others are not made to do.
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "LD_PRELOAD": str(Path(command).absolute().parents[1] / "lib/libiomp5.so"),
    }
    serve = [command, "serve", str(model_folder), "--enable-prompt-tokens-details", *flags]
    return running(serve, "/health", environ=environ)


def has_avx512() -> bool:
    return "avx512f" in Path("/proc/cpuinfo").read_text().split()
