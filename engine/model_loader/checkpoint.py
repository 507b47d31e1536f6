"""Reads the tensors in a model's files."""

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
_FLOATS = ("BF16", "F16", "F32", "F64")  # as safetensors names them

# Reads a part of one item of a tensor, given the item's index in the first dimension.
Stack = Callable[[int, tuple[slice, ...]], torch.Tensor]


class _Stored(NamedTuple):
    file: Path
    name: str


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
            for stored in _list_tensors(file):
                if name := published_name(stored, tensor_prefix, skipped_prefixes):
                    self._add(name, _Stored(file, stored))

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def take(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = _WHOLE
    ) -> torch.Tensor:
        """Reads only `part` of a tensor, whose whole must have `shape`."""
        return self._read(self._allocate(name, shape, _FLOATS), part)

    def take_stack(
        self, name: str, shape: tuple[int, ...], types: Sequence[str] = _FLOATS
    ) -> Stack:
        """For a tensor that is too large to hold twice, such as a layer's experts."""
        stored = self._allocate(name, shape, types)
        return lambda index, part: self._read(stored, (slice(index, index + 1), *part))[0]

    def skip(self, prefix: str) -> None:
        """Drops the tensors, if any, that the model is right not to use."""
        for name in [name for name in self._untaken if name.startswith(prefix)]:
            del self._untaken[name]

    def check_all_taken(self) -> None:
        self._last_opened = None
        if unused := sorted(stored.name for stored in self._untaken.values()):
            raise StartupError(
                f"correct config.json, or {SAVE_AGAIN}: "
                f"the checkpoint has {len(unused)} tensors that its architecture does not use, "
                f"such as {unused[0]}"
            )

    def digest(self) -> str:
        """A hash of the weights' content."""
        return digest_of(self._files)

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
        if name not in self._untaken:
            raise StartupError(
                f"the checkpoint in {self._folder} lacks the tensor {name}; {_cure(name)}"
            )
        stored = self._untaken.pop(name)
        tensor = self._open(stored.file).get_slice(stored.name)
        if tensor.get_dtype() not in types:
            raise StartupError(
                f"tensor {stored.name} has the type {tensor.get_dtype()}, which is not supported; "
                f"these are: {', '.join(types)}"
            )
        if (stored_shape := tuple(tensor.get_shape())) != shape:
            cure = "correct config.json"
            if len(stored_shape) < len(shape) or 0 in stored_shape:
                cure = "it is one rank's part, so have FSDP or DeepSpeed save the full state dict"
            raise StartupError(
                f"tensor {stored.name} has shape {stored_shape}, but config.json implies {shape}; "
                f"{cure}"
            )
        return stored

    def _read(self, stored: _Stored, part: tuple[slice, ...]) -> torch.Tensor:
        mapped: torch.Tensor = self._open(stored.file).get_slice(stored.name)[part]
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

    def __contains__(self, name: str) -> bool:
        return False

    def take(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = _WHOLE
    ) -> torch.Tensor:
        """Draws the whole tensor, so that the model is the same however many ranks share it."""
        # Not torch's global generator, which ranks that are threads of one process would share.
        generator = torch.Generator(self.device if self.device.type == "cuda" else "cpu")
        generator.manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if name.endswith(("norm.weight", "norm_f.weight")) else 0.0
        whole = torch.empty(shape, dtype=self._dtype, device=self.device)
        whole.normal_(mean, 0.02, generator=generator)
        return whole[part].clone(memory_format=torch.contiguous_format)

    def take_stack(
        self, name: str, shape: tuple[int, ...], types: Sequence[str] = _FLOATS
    ) -> Stack:
        return lambda index, part: self.take(f"{name}.{index}", shape[1:], part)

    def skip(self, prefix: str) -> None:
        pass

    def check_all_taken(self) -> None:
        pass

    def digest(self) -> str:
        # What a seed yields depends on torch's release and on the processor.
        gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
        return f"random {torch.__version__} {gpu}"


def _cure(missing: str) -> str:
    if missing.endswith("lm_head.weight"):
        return (
            "set tie_word_embeddings in config.json if the head is the embedding, or save the "
            "model with its head"
        )
    return "correct config.json, or save the whole model under transformers' names"


def _list_tensors(file: Path) -> list[str]:
    try:
        with safe_open(file, "pt") as tensors:
            return list(tensors.keys())
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"cannot read safetensors weights in {file}: {error}; download or save the model again"
        ) from error
