"""The fields of OpenAI's, vLLM's and SGLang's that are refused, since they would change a reply."""

from collections.abc import Mapping

from router.api.errors import ApiError
from router.api.json_body import Json

NeutralValues = Mapping[str, tuple[object, ...]]  # by field: those that change nothing

PROMPT_OPTIONS: NeutralValues = {
    "chat_template": (),
    "documents": ([],),
    "input_ids": (),
    "prompt_embeds": (),
    "session_params": ({},),
    "suffix": ("",),
    "task": (),
}
_DECODING_OPTIONS: NeutralValues = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "custom_logit_processor": ("", []),
    "guided_whitespace_pattern": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "lora_path": ("", []),
    "repetition_detection": (
        {},
        {"max_pattern_size": 0},
        {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0},
    ),
    "stop_regex": ("", []),
    "structural_tag": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermark": ({}, {"enabled": False}),
    "watermarking": (False,),
}
_SERVICE_OPTIONS: NeutralValues = {
    "audio": (),
    "ec_transfer_params": ({},),
    "kv_transfer_params": ({},),
    "modalities": (["text"], []),
    "moderation": (),
    "web_search_options": (),
}
_REPLY_OPTIONS: NeutralValues = {
    "logprob_token_ids": ([],),
    "return_flat_raw_output_top_logprobs": (False,),
    "return_hidden_states": (False,),
    "return_input_ids_in_sglext": (False,),
    "return_meta_info": (False,),
    "return_output_ids_in_sglext": (False,),
    "return_prompt_text": (False,),
    "return_prompt_token_ids": (False,),
    "return_routed_experts": (False,),
    "return_sampling_mask": (False,),
    "return_weight_versions": (False,),
}
UNSUPPORTED_OPTIONS: NeutralValues = {
    **PROMPT_OPTIONS,
    **_DECODING_OPTIONS,
    **_SERVICE_OPTIONS,
    **_REPLY_OPTIONS,
}

# A text completion has no template, and its output is not parsed.
CHAT_ONLY_OPTIONS: NeutralValues = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "top_logprobs": (0,),
    "reasoning_effort": ("none",),
    "reasoning": ({}, {"effort": "none"}, {"enabled": False}),
    "thinking": ({"type": "disabled"},),
    "enable_thinking": (False,),
    "include_reasoning": (True,),
    "thinking_token_budget": (-1,),
    "thinking_budget": (-1,),
    "thinking_budget_tokens": (-1,),
    "reasoning_budget": (-1,),
    "max_thinking_tokens": (-1,),
    "custom_params": ({},),
}


def unsupported(param: str, condition: str = "") -> ApiError:
    message = f"{param} is not supported{condition and ' '}{condition}; leave it out."
    return ApiError(400, message, param, "unsupported_parameter")


def refuse_unsupported(body: Json, options: NeutralValues, condition: str = "") -> None:
    for name, neutral_values in options.items():
        if body.get(name) is not None and not any(is_same(body[name], v) for v in neutral_values):
            raise unsupported(name, condition)


def refuse_fields(body: Json, options_by_condition: Mapping[str, NeutralValues]) -> None:
    for condition, options in options_by_condition.items():
        refuse_unsupported(body, options, condition)


def is_same(value: object, neutral: object) -> bool:
    # To Python, True equals 1.
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
