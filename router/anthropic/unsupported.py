"""The fields that are refused, since ignoring them would change a reply."""

from collections.abc import Mapping

from router.api.errors import ApiError
from router.api.json_body import Json

_OF_CHAT_COMPLETIONS = (
    "allowed_token_ids",
    "bad_words",
    "chat_template",
    "ebnf",
    "frequency_penalty",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "ignore_eos",
    "json_schema",
    "kv_transfer_params",
    "logit_bias",
    "lora_path",
    "min_tokens",
    "presence_penalty",
    "regex",
    "stop_token_ids",
    "structured_outputs",
    "truncate_prompt_tokens",
)
# With what to do instead.
IN_ANY_BODY = {
    **dict.fromkeys(_OF_CHAT_COMPLETIONS, "leave it out"),
    "reasoning_effort": "use thinking and output_config.effort",
    "response_format": "use output_config.format",
    "stop": "use stop_sequences",
    "thread": "send the whole conversation in messages",
}
IN_MESSAGES_BODY = IN_ANY_BODY | {"compaction": "ask for a summary in a user message"}


def refuse_fields(body: Json, advice_by_field: Mapping[str, str]) -> None:
    """An empty, zero or false value changes nothing."""
    for name, advice in advice_by_field.items():
        if body.get(name):
            message = f"{name} is not supported on this route; {advice}."
            raise ApiError(400, message, name, "unsupported_parameter")
