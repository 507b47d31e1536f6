"""The families that the engine runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from engine.models.architecture import ArchitectureOptions
from engine.models.families.deepseek import (
    deepseek_v3,
    deepseek_v32,
    glm_moe_dsa,
    kimi_k25,
    latent_heads,
)
from engine.models.families.gemma3 import gemma3, gemma3_without_vision
from engine.models.families.gemma4 import gemma4, heads_of
from engine.models.families.gpt_oss import gpt_oss
from engine.models.families.llama import llama, mistral
from engine.models.families.nemotron_h import nemotron_h
from engine.models.families.options import uniform_heads
from engine.models.families.qwen import qwen2, qwen3
from engine.models.families.qwen3_5 import qwen3_5, qwen3_5_moe
from engine.models.families.qwen_moe import qwen3_moe, qwen3_next


class Family(NamedTuple):
    read_options: Callable[[Any], ArchitectureOptions]
    # The KV heads and the head size of the layers with full attention.
    read_heads: Callable[[Any], tuple[int, int]] = uniform_heads


# By model_type.
FAMILIES = {
    "llama": Family(llama),
    "mistral": Family(mistral),
    "ministral": Family(mistral),
    "qwen2": Family(qwen2),
    "qwen3": Family(qwen3),
    "qwen3_moe": Family(qwen3_moe),
    "qwen3_next": Family(qwen3_next),
    "qwen3_5_text": Family(qwen3_5),
    "qwen3_5": Family(qwen3_5),
    "qwen3_5_moe_text": Family(qwen3_5_moe),
    "qwen3_5_moe": Family(qwen3_5_moe),
    "gemma3_text": Family(gemma3),
    "gemma3": Family(gemma3_without_vision),
    "gemma4_text": Family(gemma4, heads_of),
    "gemma4": Family(gemma4, heads_of),
    "gemma4_unified_text": Family(gemma4, heads_of),
    "gemma4_unified": Family(gemma4, heads_of),
    "nemotron_h": Family(nemotron_h),
    "deepseek_v3": Family(deepseek_v3, latent_heads),
    "kimi_k25": Family(kimi_k25, latent_heads),
    "deepseek_v32": Family(deepseek_v32, latent_heads),
    "glm_moe_dsa": Family(glm_moe_dsa, latent_heads),
    "gpt_oss": Family(gpt_oss),
}
