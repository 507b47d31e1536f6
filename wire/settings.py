"""The one definition of every setting: each field is a flag, a variable and a config key."""

from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["prefill", "decode"]
RoutePolicy = Literal["affinity", "round-robin", "least-loaded"]


def _setting(default: object, help: str, **bounds: float) -> Any:
    """`bounds` are named as in pydantic's `Field`; deploy/settings.py enforces them."""
    return field(default=default, metadata={"help": help, "bounds": bounds})


@dataclass(frozen=True)
class Settings:
    model: str = field(
        metadata={"help": "Hub name or folder of the model.", "bounds": {"min_length": 1}}
    )
    served_model_name: str | None = _setting(
        None, "The name that clients ask for. Default: --model.", min_length=1
    )
    host: str = _setting("127.0.0.1", "Address that the router listens on.", min_length=1)
    port: int = _setting(8000, "Port of the router; 0 picks a free one.", ge=0, le=65535)
    prefill: int = _setting(
        1, "Prefill workers. With 0, decode workers prefill for themselves.", ge=0, le=1024
    )
    decode: int = _setting(1, "Decode workers.", ge=1, le=1024)
    device: Literal["auto", "cpu", "cuda"] = _setting(
        "auto", "Where workers run. auto is cuda where there is a GPU."
    )
    gpu_memory_utilization: float = _setting(
        0.9, "Share of each GPU's memory that may be in use once the pools are.", gt=0, le=1
    )
    load_format: Literal["safetensors", "dummy"] = _setting(
        "safetensors", "dummy makes random weights from the model's config, for benchmarks."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto", "Type of weights and KV. auto takes the checkpoint's, but 16 bits on a GPU."
    )
    max_model_len: int | None = _setting(
        None, "Longest prompt plus output, in tokens. Default: the model's.", ge=2
    )
    page_size: int = _setting(16, "Tokens per KV page.", ge=1, le=4096)
    prefill_cache_tokens: int | None = _setting(
        None, "KV pool of each prefill worker. Default: from free memory.", ge=1
    )
    decode_cache_tokens: int | None = _setting(
        None, "KV pool of each decode worker. Default: from free memory.", ge=1
    )
    chunk_tokens: int | None = _setting(
        None, "Most prompt tokens in a step. Default: 512 on a CPU, 4096 on a GPU.", ge=1
    )
    max_running_requests: int = _setting(256, "Most requests that a worker runs at once.", ge=1)
    threads: int | None = _setting(
        None, "CPU threads of each worker. Default: one per core.", ge=1, le=1024
    )
    transport: Literal["auto", "shm", "mooncake"] = _setting(
        "auto", "How KV pages go from prefill to decode. auto is shm on one host."
    )
    route_policy: RoutePolicy = _setting("affinity", "How the router picks workers.")  # noqa: RUF009
    route_max_imbalance: int = _setting(
        8, "Most open requests that affinity gives a worker beyond the least loaded one's.", ge=1
    )

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model
