"""Reads a model's config.json, and chooses the implementation that runs it.

transformers is imported late. That takes longer than all the rest of a rank's start, and a rank
that is given the config does without it.
"""

import dataclasses
import re
from pathlib import Path
from typing import Any

from engine.model_loader.weight_files import refuse_adapter
from engine.models.config import ModelConfig
from engine.models.families.reader import native_config
from engine.models.families.registry import FAMILIES
from engine.quantization.config import read_quantization
from wire.errors import StartupError
from wire.settings import ModelImpl

# Their weights were not trained to write text, even where they include a head that could.
_OTHER_TASKS = re.compile(r"For(\w*Classification|QuestionAnswering|\w*RewardModel)")


def read_config(
    folder: Path, model_impl: ModelImpl = "auto", known: ModelConfig | None = None
) -> ModelConfig:
    """Returns `known` if that came from an equal file. Another node may hold another revision."""
    file = folder / "config.json"
    try:
        source = file.read_bytes()
    except OSError as error:
        refuse_adapter(folder)
        raise StartupError(f"cannot read {file}: {error}") from error
    if known and known.source == source:
        return known
    whole = _load(file)
    quantization = read_quantization(whole)
    config = native_config(whole, _checkpoint_dtype(whole))
    return dataclasses.replace(config, quantization=quantization, source=source)


def _load(file: Path) -> Any:
    """model_type decides, as in transformers: trainers write any class's name in architectures."""
    from transformers import AutoConfig, PreTrainedConfig

    try:
        raw, _ = PreTrainedConfig.get_config_dict(file.parent)
        model_type = raw.get("model_type")
        architecture = (raw.get("architectures") or [model_type])[0]
        if model_type in FAMILIES and not _OTHER_TASKS.search(architecture):
            return AutoConfig.from_pretrained(file.parent, trust_remote_code=False)
    except Exception as error:  # transformers' validators share no narrower base
        raise StartupError(f"cannot read {file}: {error}") from error
    if model_type is None:
        raise StartupError(f"{file} has no model_type; add one of {', '.join(FAMILIES)}")
    supported = ", ".join(f"{family.architecture} ({name})" for name, family in FAMILIES.items())
    raise StartupError(
        f"architecture {architecture} with model_type {model_type} is not supported; "
        f"these are: {supported}"
    )


def _checkpoint_dtype(hf: Any) -> str:
    if (dtype := str(hf.dtype).removeprefix("torch.")) in ("float32", "bfloat16", "float16"):
        return dtype
    # GPT-OSS's published configs name no type. What is not quantised in them is bfloat16.
    return "bfloat16" if getattr(hf, "quantization_config", None) else "float32"
