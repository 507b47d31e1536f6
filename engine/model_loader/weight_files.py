"""Which of a folder's files hold the weights. It imports no torch.

The choice is transformers'. Its own function takes seconds to import, which a rank cannot spare, so
the tests hold the two together.
"""

import os
from pathlib import Path

from wire.errors import StartupError
from wire.generation import read_json

_SINGLE_FILE = "model.safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"
_INDEX_FILE = f"model{_INDEX_SUFFIX}"
# Of ModelOpt, and of early releases of AutoGPTQ and AutoAWQ.
_QUANTIZERS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")

MERGE_ADAPTER = "merge it into its base with PEFT's merge_and_unload(), and save to a new folder"
SAVE_AGAIN = "load it with transformers, and call save_pretrained() on a new folder"
USE_ANOTHER_FORMAT = (
    "use a checkpoint of it in 16 or 32 bits, in FP8 (fp8 or compressed-tensors), or in 4-bit "
    "groups (AWQ, GPTQ or compressed-tensors)"
)


def entry_names(folder: Path) -> list[str]:
    """The first of these that exists holds the weights, or is the index of their shards."""
    refuse_side_files(folder)
    named = read_json(folder / "config.json").get("transformers_weights")
    if named is None:
        return [_SINGLE_FILE, _INDEX_FILE]
    if not str(named).endswith((".safetensors", _INDEX_SUFFIX)):
        raise StartupError(
            f"transformers_weights in {folder / 'config.json'} is {named!r}, which is neither a "
            f"safetensors file nor an index of them; remove it, or {SAVE_AGAIN}"
        )
    return [_inside(folder, named)]


def weight_names(folder: Path) -> list[str]:
    """Relative to `folder`. Shards need not be there yet."""
    entries = entry_names(folder)
    entry = next((name for name in entries if (folder / name).is_file()), None)
    if entry is None:
        raise StartupError(f"{folder} has no {' or '.join(entries)}: {_cure(folder, entries[0])}")
    if not entry.endswith(_INDEX_SUFFIX):
        return [entry]
    shards = read_json(folder / entry).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise StartupError(f"{folder / entry} has no weight_map; download or save the model again")
    return sorted(_inside(folder, name) for name in set(map(str, shards.values())))


def refuse_side_files(folder: Path) -> None:
    """For the small files that show that config.json does not describe the weights."""
    # transformers applies one if PEFT is installed, so the base alone would be another model.
    if (folder / "adapter_config.json").exists():
        raise StartupError(
            f"{folder} holds a PEFT adapter, which is not supported: {MERGE_ADAPTER}. "
            "If the folder's weights are merged already, remove adapter_config.json"
        )
    for name in _QUANTIZERS_FILES:
        if (folder / name).exists() and "quantization_config" not in read_json(
            folder / "config.json"
        ):
            raise StartupError(
                f"{folder} has {name}, but its config.json has no quantization_config; "
                f"{USE_ANOTHER_FORMAT}. If the weights are not quantised, remove {name}"
            )


def _inside(folder: Path, name: str) -> str:
    # By name alone: the files of the hub's cache are links that lead out of their folder.
    if Path(name).is_absolute() or os.path.normpath(name).startswith("../"):
        raise StartupError(f"the weights' file {name} is outside {folder}; move it there")
    return name


def _cure(folder: Path, wanted: str) -> str:
    if wanted != _SINGLE_FILE:
        return "correct or remove transformers_weights in config.json"
    if pickled := sorted(folder.glob("pytorch_model*.bin*")):
        return (
            f"it has {pickled[0].name}, but pickled weights can run code and are never read; "
            f"to convert the model to safetensors, {SAVE_AGAIN}"
        )
    if (folder / "adapter_model.safetensors").exists():
        return f"it holds a PEFT adapter, which is not supported: {MERGE_ADAPTER}"
    if indexes := sorted(folder.glob("*.safetensors.index*.json")):
        return f"if {indexes[0].name} lists the weights to serve, rename it to {_INDEX_FILE}"
    if any(folder.glob("*-of-*.safetensors")):
        return f"its shards need their index; copy {_INDEX_FILE} from where they came"
    if others := sorted(folder.glob("*.safetensors")):
        return f"if {others[0].name} holds the weights to serve, rename it to {_SINGLE_FILE}"
    # The hub's other formats are not downloaded, so the folder cannot say which one it is.
    return (
        "only safetensors weights are read, and never pytorch_model.bin, GGUF or a trainer's own "
        f"format; to convert the model, {SAVE_AGAIN}"
    )
