"""Whether a model that the formats' own libraries quantised equals its dequantised copy.

python -m benchmarks.quantization.reference [--model NAME] [FORMAT ...]

transformers runs the copy in float32. It fails if a token's logprob differs by more than 0.001, or
if the weights take over 5% more memory than planned. docs/quantization.md says what to install.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from benchmarks.perplexity import passages
from benchmarks.quantization import scoring
from benchmarks.quantization.libraries import PackedModule, formats
from benchmarks.quantization.scoring import Scored
from engine.model_loader.download import find_model

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GROUP_SIZE, WIDE_SIZE = 64, 128  # its hidden size is no multiple of 128
TOKENS = 256
LOGPROB_TOLERANCE = 1e-3
MEMORY_TOLERANCE = 0.05


def quantize(source: Path, folder: Path, pack: Callable[[torch.Tensor], PackedModule]) -> Any:
    """Writes the checkpoint to `folder`, and returns transformers' dequantised model."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tensors = {name: tensor.data for name, tensor in model.named_parameters()}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            stated, packed, module.weight.data = pack(tensors.pop(f"{name}.weight"))
            tensors |= {f"{name}.{tensor}": value.contiguous() for tensor, value in packed.items()}
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return model.float()


def score(folder: Path, token_ids: list[int]) -> Scored:
    """In a new process, whose heap has no freed room that would hide the weights."""
    command = [sys.executable, "-m", scoring.__name__, str(folder), *map(str, token_ids)]
    return Scored(*json.loads(subprocess.check_output(command)))


@torch.inference_mode()
def reference_logprobs(model: Any, token_ids: list[int]) -> torch.Tensor:
    ids = torch.tensor(token_ids)
    logits: torch.Tensor = model(ids[None, :-1]).logits[0]
    return logits.log_softmax(1).gather(1, ids[1:, None])[:, 0]


def main() -> None:
    packers = formats(GROUP_SIZE, WIDE_SIZE)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"of {', '.join(packers)}; default: all")
    parser.add_argument("--model", default=MODEL, help="a dense one with full attention alone")
    args = parser.parse_args()
    source = find_model(args.model, with_weights=True)
    (token_ids,) = passages(source, TOKENS + 1)
    print("| Format | Largest difference | Perplexity | Memory, MiB | Planned, MiB |")
    print("|---|---|---|---|---|")
    passed = True
    for name in args.formats or packers:
        with tempfile.TemporaryDirectory() as parent:
            folder = Path(parent) / name
            expected = reference_logprobs(quantize(source, folder, packers[name]), token_ids)
            scored = score(folder, token_ids)
        difference = (torch.tensor(scored.logprobs) - expected).abs().max().item()
        print(
            f"| {name} | {difference:.0e} | {expected.mean().neg().exp():.1f} "
            f"| {scored.resident_bytes / 2**20:.0f} | {scored.planned_bytes / 2**20:.0f} |",
            flush=True,
        )
        passed &= difference <= LOGPROB_TOLERANCE
        passed &= scored.resident_bytes <= scored.planned_bytes * (1 + MEMORY_TOLERANCE)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
