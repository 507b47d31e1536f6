"""What the machine can do at best in float32, and how long a model's work would take at that."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from engine.models.config import ModelConfig
from wire.settings import Settings


class Work(NamedTuple):
    """The arithmetic of prompts and the reads of decode steps, which are taken not to overlap."""

    prefill_flops: float = 0
    decode_bytes: float = 0


class Limits(NamedTuple):
    flops_per_s: float
    read_bytes_per_s: float

    def least_s(self, work: Work) -> float:
        return work.prefill_flops / self.flops_per_s + work.decode_bytes / self.read_bytes_per_s

    def overlapped_s(self, flops: float, read_bytes: float) -> float:
        """For one step, whose arithmetic can run while it reads."""
        return max(flops / self.flops_per_s, read_bytes / self.read_bytes_per_s)


def measure_limits(threads: int) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/limits", Path(__file__).with_suffix(".c")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(threads)]).split()))


def prefill_flops(config: ModelConfig, start_token: int, end_token: int) -> float:
    """For a model whose layers all have full attention."""
    tokens = end_token - start_token
    attention_flops = 4 * config.heads * config.head_dim * (start_token + end_token) / 2
    return tokens * (2 * config.layer_weights + config.layers * attention_flops)


def step_bytes(config: ModelConfig, rows: int, context_tokens: float) -> float:
    """A decode step reads every layer, the output head and each row's KV, at 16 bits."""
    weights = config.layer_weights + config.vocab_size * config.hidden_size
    token_bytes = config.page_layout(Settings("any", page_size=1, dtype="bfloat16")).page_bytes
    return 2 * weights + rows * context_tokens * token_bytes
