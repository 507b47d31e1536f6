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
    architecture: str
    read_options: Callable[[Any], ArchitectureOptions]
    # The KV heads and the head size of the layers with full attention.
    read_heads: Callable[[Any], tuple[int, int]] = uniform_heads


# By model_type.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama),
    "mistral": Family("MistralForCausalLM", mistral),
    "ministral": Family("MinistralForCausalLM", mistral),
    "qwen2": Family("Qwen2ForCausalLM", qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen3_moe),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_next),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", qwen3_5),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5_moe),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", qwen3_5_moe),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3),
    "gemma3": Family("Gemma3ForConditionalGeneration", gemma3_without_vision),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4, heads_of),
    "gemma4": Family("Gemma4ForConditionalGeneration", gemma4, heads_of),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", gemma4, heads_of),
    "gemma4_unified": Family("Gemma4UnifiedForConditionalGeneration", gemma4, heads_of),
    "nemotron_h": Family("NemotronHForCausalLM", nemotron_h),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek_v3, latent_heads),
    "kimi_k25": Family("Kimi_K25ForConditionalGeneration", kimi_k25, latent_heads),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", deepseek_v32, latent_heads),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", glm_moe_dsa, latent_heads),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss),
}
