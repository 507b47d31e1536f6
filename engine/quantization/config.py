"""Reads the quantization_config of a config.json."""

from dataclasses import dataclass
from typing import Any

from kvstore.memory.layout import DTYPE_BYTES
from wire.errors import StartupError


@dataclass(frozen=True)
class QuantizationConfig:
    method: str

    def identity(self) -> str:
        """What it adds to page keys, beside the weights' digest. Empty for nothing."""
        return ""

    def bytes_per_weight(self, module: str, dtype: str) -> float:
        """In memory, with scales, for the matrix of a module such as model.layers.0.mlp.up_proj."""
        return DTYPE_BYTES[dtype]


def read_quantization(hf: Any) -> QuantizationConfig | None:
    """Takes transformers' config of the whole checkpoint."""
    if not (stated := getattr(hf, "quantization_config", None)):
        return None
    method = stated.get("quant_method") if isinstance(stated, dict) else stated
    if (method, hf.model_type) != ("mxfp4", "gpt_oss"):
        raise StartupError(f"checkpoints quantised with {method!r} are not supported")
    return QuantizationConfig(method)
