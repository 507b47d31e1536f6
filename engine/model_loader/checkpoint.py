"""Reads the tensors in a model's files."""

import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from engine.model_loader.digests import digest_of
from engine.model_loader.tensor_names import published_name
from engine.model_loader.weight_files import MERGE_ADAPTER, SAVE_AGAIN, weight_names
from wire.errors import StartupError

_WHOLE = (slice(None),)
FLOATS = ("BF16", "F16", "F32", "F64")  # as safetensors names them

# For KV and queries in FP8. The cache does without them.
_ATTENTION_SCALES = re.compile(r"\.((k|v|kv|q|prob)_(scale|zero_point)|[kv]_proj\.output_scale)$")

# Reads a part of one item of a tensor, given the item's index in the first dimension.
Stack = Callable[[int, tuple[slice, ...]], torch.Tensor]


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class _Stored(NamedTuple):
    file: Path
    name: str
    info: TensorInfo


class Checkpoint:
    """The tensors of a folder. Each is taken once, so that the unused ones can be reported."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        tensor_prefix: str = "",
        skipped_prefixes: tuple[str, ...] = (),
    ) -> None:
        """The prefixes are those of `ArchitectureOptions`."""
        self.device = device
        self._folder = folder
        self._last_opened: tuple[Path, Any] | None = None
        self._files = [folder / name for name in weight_names(folder)]
        self._untaken: dict[str, _Stored] = {}
        for file in self._files:
            for stored, info in _list_tensors(file).items():
                if name := published_name(stored, tensor_prefix, skipped_prefixes):
                    self._add(name, _Stored(file, stored, info))
        self._all = dict(self._untaken)

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def take(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = _WHOLE
    ) -> torch.Tensor:
        """Reads only `part` of a tensor, whose whole must have `shape`."""
        return self._read(self._allocate(name, shape, FLOATS), part)

    def take_stack(self, name: str, shape: tuple[int, ...]) -> Stack:
        """For a tensor that is too large to hold twice, such as a layer's experts."""
        stored = self._allocate(name, shape, FLOATS)
        return lambda index, part: self._read(stored, (slice(index, index + 1), *part))[0]

    def stored_names(self) -> dict[str, str]:
        """By the name under which a tensor is taken: the one that it has in its file."""
        return {name: stored.name for name, stored in self._all.items()}

    def info(self, name: str) -> TensorInfo | None:
        """Whether or not the tensor has been taken."""
        return stored.info if (stored := self._all.get(name)) else None

    def read(
        self, name: str, shape: tuple[int, ...], types: Sequence[str], part: tuple[slice, ...]
    ) -> torch.Tensor:
        """As `take`, for a tensor of one of `types`."""
        return self._read(self._allocate(name, shape, types), part)

    def skip_one(self, name: str) -> None:
        self._untaken.pop(name, None)

    def skip(self, prefix: str) -> None:
        """Drops the tensors, if any, that the model is right not to use."""
        for name in [name for name in self._untaken if name.startswith(prefix)]:
            del self._untaken[name]

    def check_all_taken(self) -> None:
        unused = sorted(each.name for each in self._untaken.values() if self._matters(each))
        self._last_opened = None
        if unused:
            raise StartupError(
                f"correct config.json, or {SAVE_AGAIN}: "
                f"the checkpoint has {len(unused)} tensors that its architecture does not use, "
                f"such as {unused[0]}"
            )

    def digest(self) -> str:
        """A hash of the weights' content."""
        return digest_of(self._files)

    def _matters(self, stored: _Stored) -> bool:
        # AutoGPTQ wrote a bias of zeros for each module that has none.
        if stored.name.endswith(".bias"):
            return bool(self._read(stored, _WHOLE).any())
        return not _ATTENTION_SCALES.search(stored.name)

    def _add(self, name: str, stored: _Stored) -> None:
        if ".lora_" in name:
            raise StartupError(
                f"{stored.file} holds a PEFT adapter's tensors, such as {stored.name}, which are "
                f"not supported: {MERGE_ADAPTER}"
            )
        # Of equal names the last shard's counts, as in transformers.
        if (other := self._untaken.get(name, stored).name) != stored.name:
            raise StartupError(
                f"the checkpoint in {self._folder} has one tensor under two names, {other} and "
                f"{stored.name}; remove the one that is stale"
            )
        self._untaken[name] = stored

    def _allocate(self, name: str, shape: tuple[int, ...], types: Sequence[str]) -> _Stored:
        if name not in self._all:
            raise StartupError(
                f"the checkpoint in {self._folder} lacks the tensor {name}; {_cure(name)}"
            )
        self.skip_one(name)
        stored = self._all[name]
        if stored.info.dtype not in types:
            raise StartupError(
                f"tensor {stored.name} has the type {stored.info.dtype}, which is not supported "
                f"with this quantization_config; these are: {', '.join(types)}"
            )
        if (stored_shape := stored.info.shape) != shape:
            cure = "correct config.json"
            if len(stored_shape) < len(shape) or 0 in stored_shape:
                cure = "it is one rank's part, so have FSDP or DeepSpeed save the full state dict"
            raise StartupError(
                f"tensor {stored.name} has shape {stored_shape}, but config.json implies {shape}; "
                f"{cure}"
            )
        return stored

    def _read(self, stored: _Stored, part: tuple[slice, ...]) -> torch.Tensor:
        mapped: torch.Tensor = self._open(stored.file).get_slice(stored.name)[part or ...]
        dtype = torch.float32 if mapped.dtype == torch.float64 else mapped.dtype
        # A copy: a tensor that maps the file would change when the file is overwritten.
        return mapped.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _open(self, file: Path) -> Any:
        """Opening parses the list of a file's tensors, and a file of experts has thousands."""
        if self._last_opened is None or self._last_opened[0] != file:
            self._last_opened = file, safe_open(file, "pt")
        return self._last_opened[1]


class RandomCheckpoint:
    """Makes up whatever tensor is asked for, the same in every worker on one kind of device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self._dtype = dtype
        self._is_quantized = False

    def __contains__(self, name: str) -> bool:
        return False

    def take(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = _WHOLE
    ) -> torch.Tensor:
        """Draws the whole tensor, so that the model is the same however many ranks share it."""
        mean = 1.0 if name.endswith(("norm.weight", "norm_f.weight")) else 0.0
        whole = torch.empty(shape, dtype=self._dtype, device=self.device)
        whole.normal_(mean, 0.02, generator=self._generator(name))
        return whole[part].clone(memory_format=torch.contiguous_format)

    def take_bytes(self, name: str, shape: tuple[int, int]) -> torch.Tensor:
        """For the codes of a quantised matrix."""
        self._is_quantized = True
        whole = torch.empty(shape, dtype=torch.uint8, device=self.device)
        return whole.random_(generator=self._generator(name))

    def take_stack(self, name: str, shape: tuple[int, ...]) -> Stack:
        return lambda index, part: self.take(f"{name}.{index}", shape[1:], part)

    def skip(self, prefix: str) -> None:
        pass

    def check_all_taken(self) -> None:
        pass

    def digest(self) -> str:
        # What a seed yields depends on torch's release and on the processor.
        gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
        return f"random {torch.__version__} {gpu}{' quantised' * self._is_quantized}"

    def _generator(self, name: str) -> torch.Generator:
        # Not torch's global generator, which ranks that are threads of one process would share.
        generator = torch.Generator(self.device if self.device.type == "cuda" else "cpu")
        return generator.manual_seed(zlib.crc32(name.encode()))


def _cure(missing: str) -> str:
    if missing.endswith("lm_head.weight"):
        return (
            "set tie_word_embeddings in config.json if the head is the embedding, or save the "
            "model with its head"
        )
    return "correct config.json, or save the whole model under transformers' names"


def _list_tensors(file: Path) -> dict[str, TensorInfo]:
    try:
        with safe_open(file, "pt") as tensors:
            slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
            return {n: TensorInfo(s.get_dtype(), tuple(s.get_shape())) for n, s in slices.items()}
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"cannot read safetensors weights in {file}: {error}; download or save the model again"
        ) from error
