"""The families that the engine runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from engine.models.architecture import ArchitectureOptions
from engine.models.families.gemma3 import gemma3, gemma3_without_vision
from engine.models.families.gpt_oss import gpt_oss
from engine.models.families.llama import llama, mistral
from engine.models.families.qwen import qwen2, qwen3
from engine.models.families.qwen_moe import qwen3_moe, qwen3_next


class Family(NamedTuple):
    architecture: str
    read_options: Callable[[Any], ArchitectureOptions]


# By model_type.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama),
    "mistral": Family("MistralForCausalLM", mistral),
    "ministral": Family("MinistralForCausalLM", mistral),
    "qwen2": Family("Qwen2ForCausalLM", qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen3_moe),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_next),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3),
    "gemma3": Family("Gemma3ForConditionalGeneration", gemma3_without_vision),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss),
}
