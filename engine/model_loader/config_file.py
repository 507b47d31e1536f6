"""Reads a model's config.json, and chooses the implementation that runs it.

transformers is imported late. That takes longer than all the rest of a rank's start, and a rank
that is given the config does without it.
"""

import dataclasses
import re
from pathlib import Path
from typing import Any

from engine.model_loader.weight_files import USE_ANOTHER_FORMAT, refuse_side_files
from engine.models.config import ModelConfig
from engine.models.families.reader import native_config
from engine.models.families.registry import FAMILIES
from engine.quantization.config import read_quantization
from wire.errors import StartupError
from wire.settings import ModelImpl

SERVED_TYPES = "docs/transformers.md lists the model types that are served"
# Their weights were not trained to write text, even where they include a head that could.
_OTHER_TASKS = re.compile(r"For(\w*Classification|QuestionAnswering|\w*RewardModel)")

# Types that transformers lacks, whose own code is a copy of another type's.
_ALIASES = {"kimi_k2": "deepseek_v3"}


def read_config(
    folder: Path, model_impl: ModelImpl = "auto", known: ModelConfig | None = None
) -> ModelConfig:
    """Returns `known` if that came from an equal file. Another node may hold another revision."""
    refuse_side_files(folder)
    file = folder / "config.json"
    try:
        source = file.read_bytes()
    except OSError as error:
        raise StartupError(
            f"cannot read {file}: {error}; if the model is in GGUF, {USE_ANOTHER_FORMAT}"
        ) from error
    if known and known.source == source:
        return known
    whole = read_hf_config(folder)
    quantization = read_quantization(whole)
    config = _choose(whole, source, model_impl)
    return dataclasses.replace(config, quantization=quantization, source=source)


def read_hf_config(folder: Path) -> Any:
    """model_type decides, as in transformers: trainers write any class's name in architectures."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, __version__

    file, hf = folder / "config.json", None
    try:
        raw, _ = PreTrainedConfig.get_config_dict(folder)
        model_type = raw.get("model_type")
        architecture = (raw.get("architectures") or [model_type])[0]
        if model_type in _ALIASES and not _OTHER_TASKS.search(architecture):
            return AutoConfig.for_model(**raw | {"model_type": _ALIASES[model_type]})
        if model_type in CONFIG_MAPPING and not _OTHER_TASKS.search(architecture):
            hf = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if not hf.is_encoder_decoder:
                return hf
    except Exception as error:  # transformers' validators share no narrower base
        raise StartupError(f"cannot read {file}: {error}") from error
    if model_type is None:
        raise StartupError(
            f"{file} has no model_type; add the one that transformers gives the model"
        )
    reason = "it is no causal language model, as LlamaForCausalLM is"
    if hf:
        reason = "it has cross-attention to an encoder (unlike LlamaForCausalLM)"
    elif model_type not in CONFIG_MAPPING:
        reason = f"transformers {__version__} does not have it, and a model's own code is never run"
    raise StartupError(
        f"architecture {architecture} with model_type {model_type} is not supported: {reason}. "
        f"{SERVED_TYPES}"
    )


def _choose(hf: Any, source: bytes, model_impl: ModelImpl) -> ModelConfig:
    dtype, native_refusal = _checkpoint_dtype(hf), ""
    if hf.model_type in FAMILIES and model_impl != "transformers":
        try:
            return native_config(hf, dtype)
        except StartupError as error:
            if model_impl == "native":
                raise
            native_refusal = str(error)
    elif model_impl == "native":
        raise StartupError(
            f"model_type {hf.model_type} is not supported under --model-impl native; leave that "
            f"flag out, or take one of {', '.join(FAMILIES)}"
        )
    from engine.transformers_backend.reader import transformers_config

    try:
        return transformers_config(hf, source, dtype, native_refusal)
    except StartupError as error:
        if not native_refusal:
            raise StartupError(f"{error}. {SERVED_TYPES}") from error
        raise StartupError(f"{native_refusal}. On the transformers back end, {error}") from error


def _checkpoint_dtype(hf: Any) -> str:
    stated = hf.dtype
    # Qwen3.5's published configs name it only in text_config. Gemma 3's stored pages have keys
    # that were made without looking there.
    if stated is None and hf.model_type != "gemma3":
        stated = hf.get_text_config().dtype
    if (dtype := str(stated).removeprefix("torch.")) in ("float32", "bfloat16", "float16"):
        return dtype
    # GPT-OSS's published configs name no type. What is not quantised in them is bfloat16.
    return "bfloat16" if getattr(hf, "quantization_config", None) else "float32"
