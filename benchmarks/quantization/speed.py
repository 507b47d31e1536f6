"""One model in 16 bits, FP8 and 4 bits, beside llama.cpp's Q4_0: same cores, turn about.

The quantised copies are rounded to the nearest code, which costs accuracy but no speed. As in
published checkpoints, their embeddings and head stay in 16 bits. No server speculates.

python -m benchmarks.quantization.speed [--llama-server PATH --gguf Q4_0_PATH]
"""

import argparse
import contextlib
import itertools
import json
import shutil
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import httpx
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.harness.client import complete, flush, random_prompt
from benchmarks.harness.peer_workloads import WORKLOADS, Workload
from benchmarks.harness.peers import THREADS, running_llama_cpp
from benchmarks.harness.servers import running_kvrelay
from engine.kernels.weight import INT4_MIDDLE, pack_nibbles
from engine.model_loader.download import find_model

FLOATS, PEER = "16-bit", "llama.cpp Q4_0"
# Left to size their pools, the first servers would take the memory of the last.
SERVE_FLAGS = ("--device=cpu", "--prefill=0", "--decode-cache-tokens=2048", "--host-cache-tokens=0")


class Rounding(NamedTuple):
    bits: int
    group_size: int | None  # None for a scale for each row

    def tensors(self, weight: Tensor) -> dict[str, Tensor]:
        """In the layout of compressed-tensors, by the ending of their names."""
        groups = weight.float().unflatten(1, (-1, self.group_size or weight.shape[1]))
        largest = torch.finfo(torch.float8_e4m3fn).max if self.bits == 8 else INT4_MIDDLE - 1
        scales = (groups.abs().amax(2) / largest).clamp(min=1e-7).to(weight.dtype)
        values = (groups / scales[..., None]).flatten(1).clamp(-largest, largest)
        if self.bits == 8:
            return {"weight": values.to(torch.float8_e4m3fn), "weight_scale": scales}
        codes = pack_nibbles((values.round() + INT4_MIDDLE).byte())
        return {"weight_packed": codes.view(torch.int32), "weight_scale": scales}

    def config(self) -> dict[str, object]:
        weights = {
            "type": "float" if self.bits == 8 else "int",
            "num_bits": self.bits,
            "strategy": "group" if self.group_size else "channel",
            "group_size": self.group_size,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized" if self.bits == 8 else "pack-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        }


ROUNDINGS = {
    "FP8": Rounding(8, None),
    "4-bit, groups of 128": Rounding(4, 128),  # as most are published
    "4-bit, groups of 32": Rounding(4, 32),  # as many bits as Q4_0
}


def write_rounded(source: Path, target: Path, rounding: Rounding) -> Path:
    """For a dense model whose weights are in one file, and whose rows are whole groups."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = rounding.config()
    (target / "config.json").write_text(json.dumps(config))
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        for ending, tensor in rounding.tensors(tensors.pop(name)).items():
            tensors[name.removesuffix("weight") + ending] = tensor
    save_file(tensors, target / "model.safetensors")
    return target


def compare(workload: Workload, clients: dict[str, httpx.Client], seeds: Iterable[int]) -> None:
    times_s: dict[str, list[float]] = {name: [] for name in clients}
    for run, seed in enumerate(seeds):
        for name in list(clients)[:: -1 if run % 2 else 1]:
            times_s[name].append(workload.time_s(clients[name], seed))
            if name != PEER:
                flush(clients[name])  # so that no write falls into another's turn
    bases = [name for name in (FLOATS, PEER) if name in clients]
    columns = ["Weights", workload.title, *(f"Ratio to {base}" for base in bases)]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, runs_s in times_s.items():
        figures = sorted(map(workload.figure, runs_s))
        row = [name, f"{statistics.median(figures):.1f} ({figures[0]:.1f} to {figures[-1]:.1f})"]
        row += [f"{statistics.median(times_s[b]) / statistics.median(runs_s):.2f}" for b in bases]
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="a natively built llama-server")
    parser.add_argument("--gguf", help="the same model, from `llama-quantize ... Q4_0`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--runs", type=int, default=5)
    choices = ["one-stream", "prefill"]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=choices)
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")

    source, seeds = find_model(args.model, with_weights=True), itertools.count(100, 100)
    with contextlib.ExitStack() as stack:
        copies = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folders = {FLOATS: source}
        for name, rounding in ROUNDINGS.items():
            folders[name] = write_rounded(source, copies / str(len(folders)), rounding)
        clients = {
            name: stack.enter_context(running_kvrelay(f"--model={folder}", *SERVE_FLAGS)).client
            for name, folder in folders.items()
        }
        if args.llama_server:
            peer = running_llama_cpp(args.llama_server, args.gguf, ["-np", "1", "-c", "2048"])
            clients[PEER] = stack.enter_context(peer).client
        for client in clients.values():
            complete(client, random_prompt(0, 64), 16)  # warms up
        print(f"Median (range) of {args.runs} runs on {THREADS} threads")
        for name in args.workloads:
            compare(WORKLOADS[name], clients, itertools.islice(seeds, args.runs))


if __name__ == "__main__":
    main()
