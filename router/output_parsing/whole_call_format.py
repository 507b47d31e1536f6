"""Finds out how a model's chat template writes calls, reasoning and roles."""

import functools
import re
from enum import Enum, auto
from typing import Any, NamedTuple

from router.text.chat import EFFORTS
from router.text.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"


class ToolCallFormat(Enum):
    QWEN = auto()
    LLAMA = auto()
    HARMONY = auto()


class Thinking(Enum):
    """Whether an output begins with reasoning that ends at `</think>`."""

    NO = auto()
    MAYBE = auto()  # if it writes `<think>`
    BEGUN = auto()  # by the prompt


class TemplateFormat(NamedTuple):
    format: ToolCallFormat | None
    has_think_tags: bool
    reads_calls: bool
    reads_developer: bool
    reads_text_arguments: bool
    reads_parsed_arguments: bool
    reads_results: bool
    efforts: tuple[str, ...]  # the values of `reasoning_effort` that it takes, if it reads that
    reads_enable_thinking: bool


# Some templates put XML and not JSON in `<tool_call>`, so each is given a call to write.
_CALL = {"name": "probe", "arguments": {"x": 1}}
_MESSAGES: list[dict[str, Any]] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _CALL}]},
]
_SHOWN = "text to be shown"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "?"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "?", "parameters": _SCHEMA}}
]
_WRITTEN_WITHOUT_SPACES = {
    ToolCallFormat.QWEN: CALL + '{"name":"probe","arguments":{"x":1}}' + END_CALL,
    ToolCallFormat.LLAMA: '<|end_header_id|>{"name":"probe","parameters":{"x":1}}',
}

# More than a marker spelled a byte at a time, with the newlines after it.
_PROMPT_TAIL_TOKENS = 16


@functools.lru_cache(maxsize=1)
def detect_format(tokenizer: Tokenizer) -> TemplateFormat:
    source = tokenizer.template_source
    return TemplateFormat(
        format=_format_of(tokenizer),
        has_think_tags=THINK in source or END_THINK in source,
        reads_calls="tool_calls" in source,
        reads_developer=bool(re.search("""["']developer["']""", source)),
        reads_text_arguments=_shows(tokenizer, _with_arguments(_SHOWN)),
        reads_parsed_arguments=_shows(tokenizer, _with_arguments({"x": _SHOWN})),
        reads_results=_shows(tokenizer, [*_MESSAGES, {"role": "tool", "content": _SHOWN}]),
        efforts=tuple(
            effort
            for effort in EFFORTS
            if "reasoning_effort" in source
            and tokenizer.try_template(_MESSAGES[:1], reasoning_effort=effort)
        ),
        reads_enable_thinking="enable_thinking" in source,
    )


def _shows(tokenizer: Tokenizer, messages: list[dict[str, Any]]) -> bool:
    return _SHOWN in tokenizer.try_template(messages)


def _with_arguments(arguments: object) -> list[dict[str, Any]]:
    call = {"id": "123456789", "type": "function", "function": _CALL | {"arguments": arguments}}
    return [_MESSAGES[0], _MESSAGES[1] | {"tool_calls": [call]}]


def _format_of(tokenizer: Tokenizer) -> ToolCallFormat | None:
    has_markers = tokenizer.added_token_ids.keys() >= {START, CHANNEL, CONSTRAIN, MESSAGE, END}
    if has_markers and CHANNEL in tokenizer.template_source:
        return ToolCallFormat.HARMONY
    written = "".join(tokenizer.try_template(_MESSAGES, _TOOLS).replace(PYTHON_TAG, "").split())
    return next(
        (call_format for call_format, call in _WRITTEN_WITHOUT_SPACES.items() if call in written),
        None,
    )


def thinking_after(prompt: list[int], tokenizer: Tokenizer) -> Thinking:
    tail = tokenizer.continuation(prompt[-_PROMPT_TAIL_TOKENS:]).rstrip()
    if not detect_format(tokenizer).has_think_tags or tail.endswith(END_THINK):
        return Thinking.NO
    return Thinking.BEGUN if tail.endswith(THINK) else Thinking.MAYBE
