"""The fields that are refused, since ignoring them would change a reply."""

from collections.abc import Mapping

from router.api.unsupported import (
    CHAT_ONLY_OPTIONS,
    UNSUPPORTED_OPTIONS,
    NeutralValues,
)

_OWN = ("tools", "tool_choice", "thinking", "chat_template_kwargs")
_OFF_IF_FALSE = (
    *("add_special_tokens", "echo", "ignore_eos", "include_stop_str_in_output", "logprobs"),
    *("no_stop_trim", "return_token_ids", "return_tokens_as_token_ids"),
)
_OFF_IF_ABSENT = (
    *("ebnf", "guided_choice", "guided_grammar", "guided_json", "guided_regex", "json_schema"),
    *("prompt_logprobs", "regex", "structured_outputs", "truncate_prompt_tokens"),
)
_OFF_IF_ZERO = ("frequency_penalty", "min_new_tokens", "min_tokens", "presence_penalty")
# By what their errors say after "is not supported".
IN_ANY_BODY: Mapping[str, NeutralValues] = {
    "here, where thinking and output_config.effort take its place": {"reasoning_effort": ()},
    "here, where output_config.format takes its place": {"response_format": ({"type": "text"},)},
    "here, where stop_sequences takes its place": {"stop": ("", [])},
    "here, where max_tokens takes its place": {"max_completion_tokens": ()},
    "here, since nothing is stored: send the whole conversation in messages": {"thread": ({},)},
    "on this route": {
        **UNSUPPORTED_OPTIONS,
        **{name: values for name, values in CHAT_ONLY_OPTIONS.items() if name not in _OWN},
        **dict.fromkeys(_OFF_IF_FALSE, (False,)),
        **dict.fromkeys(_OFF_IF_ABSENT, ()),
        **dict.fromkeys(_OFF_IF_ZERO, (0,)),
        **dict.fromkeys(("separate_reasoning", "skip_special_tokens"), (True,)),
        "logit_bias": ({},),
        "n": (1,),
        "stop_token_ids": ([],),
    },
}
IN_MESSAGES_BODY = {**IN_ANY_BODY, "here: ask for a summary in a user message": {"compaction": ()}}
