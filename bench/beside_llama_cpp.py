"""kvrelay with --prefill 0 beside a llama.cpp server: same cores, same requests, turn about.

python -m bench.beside_llama_cpp --llama-server PATH --gguf PATH
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx

from bench.servers import DEFAULT_MODEL, complete, random_prompt, running, running_kvrelay

STREAMS = 8
LONG_PROMPT_TOKENS = 1024

# Takes a server and a seed for its prompts, and returns tokens a second.
Workload = Callable[[httpx.Client, int], float]


def _complete(client: httpx.Client, prompt: list[int], output_tokens: int) -> int:
    """Returns the prompt tokens that were cached."""
    usage = complete(client, prompt, output_tokens)["usage"]
    return int(usage["prompt_tokens_details"]["cached_tokens"])


def prefill(client: httpx.Client, seed: int) -> float:
    started_s = time.perf_counter()
    cached_tokens = _complete(client, random_prompt(seed, LONG_PROMPT_TOKENS), 1)
    return (LONG_PROMPT_TOKENS - cached_tokens) / (time.perf_counter() - started_s)


def one_stream(client: httpx.Client, seed: int) -> float:
    started_s = time.perf_counter()
    _complete(client, random_prompt(seed, 8), 128)
    return 128 / (time.perf_counter() - started_s)


def eight_streams(client: httpx.Client, seed: int) -> float:
    # One token past a page's end, so that each server has exactly one token left to compute.
    prompts = [random_prompt(seed + n, LONG_PROMPT_TOKENS + 1) for n in range(STREAMS)]
    with ThreadPoolExecutor(STREAMS) as threads:
        list(threads.map(lambda prompt: _complete(client, prompt, 1), prompts))
        started_s = time.perf_counter()
        cached = list(threads.map(lambda prompt: _complete(client, prompt, 96), prompts))
        elapsed_s = time.perf_counter() - started_s
    if min(cached) < LONG_PROMPT_TOKENS:
        raise RuntimeError(f"{client.base_url} lost a cached prompt, so this is not decode alone")
    return STREAMS * 96 / elapsed_s


WORKLOADS: dict[str, Workload] = {
    "Prefill, 1,024 tokens": prefill,
    "Decode, one stream": one_stream,
    "Decode, eight streams at 1k context": eight_streams,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True, help="a natively built llama-server")
    parser.add_argument("--gguf", required=True, help="the same model, converted to f16")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    threads = str(len(os.sched_getaffinity(0)))
    ours = ["--model", args.model, "--prefill", "0", "--threads", threads]
    ours += ["--device", "cpu"]
    peer = [args.llama_server, "-m", args.gguf, "--offline", "-t", threads]
    peer += ["-np", str(STREAMS), "-c", str(2 * STREAMS * LONG_PROMPT_TOKENS)]

    with running_kvrelay(*ours) as kvrelay, running(peer, "/health") as llama_cpp:
        clients = [kvrelay.client, llama_cpp.client]
        for client in clients:
            _complete(client, random_prompt(0, 64), 16)  # warms up
        print(f"Tokens a second on {threads} threads: median (range) of {args.runs} runs\n")
        print("| Workload | kvrelay | llama.cpp | Ratio |\n|---|---|---|---|")
        seed = 0
        for name, workload in WORKLOADS.items():
            rates: dict[httpx.Client, list[float]] = {client: [] for client in clients}
            for run in range(args.runs):
                seed += STREAMS
                for client in clients[:: -1 if run % 2 else 1]:
                    rates[client].append(workload(client, seed))
            medians = [statistics.median(runs) for runs in rates.values()]
            cells = [
                f"{median:.0f} ({min(runs):.0f} to {max(runs):.0f})"
                for median, runs in zip(medians, rates.values(), strict=True)
            ]
            print(f"| {name} | {' | '.join(cells)} | {medians[0] / medians[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
