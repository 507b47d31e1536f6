"""kvrelay beside llama.cpp, and vLLM if it is given: same cores, same requests, turn about.

None of them speculates, since a small model's answers to random prompts repeat themselves.

python -m benchmarks.vs_peers --llama-server PATH --gguf PATH [--vllm PATH/bin/vllm]
"""

import argparse
import contextlib
import itertools
import shlex
import statistics
import time
from collections.abc import Iterator

import httpx

from benchmarks.harness.client import complete, flush, random_prompt
from benchmarks.harness.limits import measure_limits
from benchmarks.harness.peer_workloads import WORKLOADS, Workload
from benchmarks.harness.peers import (
    THREADS,
    add_llama_cpp_arguments,
    has_avx512,
    running_llama_cpp,
    running_vllm,
)
from benchmarks.harness.servers import DEFAULT_MODEL, running_kvrelay
from engine.model_loader.config_file import read_config
from engine.model_loader.download import find_model
from engine.models.config import ModelConfig

_VLLM_SPIN_S = 2  # its processes may go on spinning after a request, into the next turn
UNFAIR_TO_VLLM = (
    "This processor lacks AVX-512, for which vLLM's CPU build is tuned, so vLLM's figures are "
    "not fair to it. Do not quote them as a comparison."
)


def compare(
    workload: Workload, clients: list[httpx.Client], config: ModelConfig, seeds: Iterator[int]
) -> list[str]:
    """A row of the table. The machine's speed drifts, so its limits are taken with every run.

    `clients` are kvrelay's, llama.cpp's and perhaps vLLM's.
    """
    times_s: dict[httpx.Client, list[float]] = {client: [] for client in clients}
    limits = []
    for run, seed in enumerate(seeds):
        limits.append(measure_limits(THREADS))
        for client in clients[:: -1 if run % 2 else 1]:
            times_s[client].append(workload.time_s(client, seed))
            flush(clients[0])  # so that no write of kvrelay's falls into a peer's turn
            if client in clients[2:]:
                time.sleep(_VLLM_SPIN_S)
    medians_s = [statistics.median(runs) for runs in times_s.values()]
    figures = [sorted(map(workload.figure, runs)) for runs in times_s.values()]
    least_s = statistics.median(each.least_s(workload.work(config)) for each in limits)
    ratios = [theirs_s / medians_s[0] for theirs_s in medians_s[1:]]
    shares = [least_s / median_s for median_s in medians_s]
    goals = [f"{workload.goal}x{_verdict(ratios[0], workload.goal)}"]
    if share_goal := workload.share_goal:
        goals.append(f"{share_goal:.0%}{_verdict(shares[0], share_goal)}")
    return [
        workload.title,
        *(
            f"{statistics.median(runs):,.0f} ({runs[0]:,.0f} to {runs[-1]:,.0f})"
            for runs in figures
        ),
        ", ".join(f"{ratio:.4g}" for ratio in ratios),
        ", ".join(f"{share:.0%}" for share in shares),
        "; ".join(goals),
        *(f"{statistics.median(runs) / 1e9:.0f}" for runs in zip(*limits, strict=True)),
    ]


def _verdict(reached: float, goal: float) -> str:
    return "" if reached >= goal else ", missed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_llama_cpp_arguments(parser, required=True)
    parser.add_argument("--llama-flags", type=shlex.split, default=[], help="such as '-fa off'")
    parser.add_argument("--vllm", help="the vllm command of a CPU build's virtual environment")
    parser.add_argument("--vllm-flags", type=shlex.split, default=[], help="for `vllm serve`")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    folder = find_model(args.model, with_weights=bool(args.vllm))
    config, seeds = read_config(folder), itertools.count(100, 100)

    servers = ["kvrelay", "llama.cpp"]
    if args.vllm and has_avx512():
        servers.append("vLLM")
    elif args.vllm:
        servers.append("vLLM (not fair)")
        print(f"{UNFAIR_TO_VLLM}\n")
    columns = ["Workload", *servers, "Ratio", "Of the limit", "Goal", "GFLOP/s", "GB/s"]
    print(f"Median (range) of {args.runs} runs on {THREADS} threads\n")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    chosen = (WORKLOADS[name] for name in args.workloads)
    with contextlib.ExitStack() as stack:
        vllm = []
        if args.vllm:  # it is slow to start, so one serves every workload
            vllm = [stack.enter_context(running_vllm(args.vllm, folder, args.vllm_flags)).client]
        for flags, workloads in itertools.groupby(chosen, lambda workload: workload.flags):
            serve = ("--model", args.model, "--device=cpu", "--speculation=off", *flags.kvrelay)
            llama_flags = [*flags.llama_cpp, *args.llama_flags]
            with (
                running_kvrelay(*serve) as kvrelay,
                running_llama_cpp(args.llama_server, args.gguf, llama_flags) as llama_cpp,
            ):
                clients = [kvrelay.client, llama_cpp.client, *vllm]
                for client in clients:
                    complete(client, random_prompt(0, 64), 16)  # warms up
                for workload in workloads:
                    row = compare(workload, clients, config, itertools.islice(seeds, args.runs))
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
