"""Chooses the grammar that a chat's output is held to, and the parser that reads it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from router.output_parsing.detection import detect_call_format, detect_reasoning_format
from router.output_parsing.formats import END, HARMONY, PYTHON_TAG, START, TagSyntax
from router.output_parsing.grammar.output import GrammarWriter
from router.output_parsing.harmony import HarmonyParser
from router.output_parsing.marked import ExpectedOutput, MarkedOutputParser, Thinking
from router.output_parsing.parser import OutputParser, ParserOptions, PlainParser
from router.output_parsing.shapes import ValueShape, shape_of
from router.text.chat import Chat, ChatTool
from router.text.tokenizer import Tokenizer
from wire.grammars import COSTLY

NewParser = Callable[[ParserOptions], OutputParser]

# More than a marker spelled a byte at a time, with the newlines after it.
_PROMPT_TAIL_TOKENS = 32
_NEVER_REACHED_TOKENS = 1 << 24


class OutputPlan(NamedTuple):
    new_parser: NewParser  # for each choice
    grammar: str = ""
    grammar_param: str | None = None  # to blame, if a worker refuses the grammar
    may_call: bool = False


def plan_output(chat: Chat, prompt: list[int], tokenizer: Tokenizer) -> OutputPlan:
    """Call it off the event loop. It raises ApiError for a schema that cannot be enforced."""
    tools, thinking = chat.callable_tools(), _thinking(chat, prompt, tokenizer)
    call_format, reasoning = detect_call_format(tokenizer), detect_reasoning_format(tokenizer)
    tokens, continues = _marker_tokens(tokenizer), chat.continue_final_message
    writer = GrammarWriter(tokens, call_format, reasoning)
    grammar, blamed = _grammar(writer, chat, tools, thinking)
    is_constrained = chat.output_constraint is not None and not chat.must_call
    shapes = {tool.name: writer.shapes.get(tool.name) or _shape(tool, tokenizer) for tool in tools}

    new_parser: NewParser
    if call_format is HARMONY:
        new_parser = partial(HarmonyParser, tokenizer, shapes, continues)
    elif tools or reasoning:
        ids = frozenset(tokens.values())
        expected = ExpectedOutput(
            call_format, reasoning, thinking, shapes, ids, continues, bool(grammar), is_constrained
        )
        new_parser = partial(MarkedOutputParser, tokenizer, expected)
    else:
        new_parser = partial(PlainParser, tokenizer, continues_text=continues)
    return OutputPlan(
        new_parser, unforced_if_needed(grammar, tokenizer), blamed, may_call=bool(tools)
    )


def _grammar(
    writer: GrammarWriter, chat: Chat, tools: Sequence[ChatTool], thinking: Thinking
) -> tuple[str, str | None]:
    """With the fields that ask for it."""
    constraint = None if chat.must_call else chat.output_constraint
    budget = chat.thinking_budget_tokens
    if thinking is Thinking.NO or (budget or 0) >= _NEVER_REACHED_TOKENS:
        budget = None
    is_free = not (chat.must_call or constraint)
    if is_free and budget is None and not any(tool.strict for tool in tools):
        return "", None
    several = chat.parallel_tool_calls and chat.tool_mode != "function"
    writer.allow_calls(tools, only_strict_are_held=is_free)
    if chat.must_call:
        answer = writer.only_calls(several)
    elif constraint:
        answer = writer.calls_or(constraint, several)
    else:
        answer = writer.text_and_calls(several)
    blamed = ["tools"] * bool(tools) + ([constraint.param] if constraint else [])
    return writer.grammar(thinking, budget, answer), " or ".join(blamed) or None


def _shape(tool: ChatTool, tokenizer: Tokenizer) -> ValueShape:
    syntax = detect_call_format(tokenizer).arguments
    return (
        shape_of(tool.parameters, syntax.nests) if isinstance(syntax, TagSyntax) else ValueShape()
    )


def _thinking(chat: Chat, prompt: list[int], tokenizer: Tokenizer) -> Thinking:
    markers, continues = detect_reasoning_format(tokenizer), chat.continue_final_message
    if markers is None:
        is_harmony = detect_call_format(tokenizer) is HARMONY
        return Thinking.MAYBE if is_harmony and not continues else Thinking.NO
    start = markers.start.strip()
    tail = tokenizer.continuation(prompt[-_PROMPT_TAIL_TOKENS:]).rstrip()
    if tail.endswith(start):
        return Thinking.BEGUN
    if continues and (written := chat.messages[-1].content):
        return Thinking.BEGUN if written.rfind(start) > written.rfind(markers.end) else Thinking.NO
    return Thinking.NO if tail.endswith(markers.text_start or markers.end) else Thinking.MAYBE


def unforced_if_needed(grammar: str, tokenizer: Tokenizer) -> str:
    """llguidance would write out such a token for the text that it forces, and then reject it."""
    if not grammar or grammar.endswith(COSTLY):
        return grammar
    unescaped = grammar.replace("\\", "")
    return grammar + COSTLY * any(text in unescaped for text in _tokens_without_text(tokenizer))


@functools.lru_cache(maxsize=1)
def _tokens_without_text(tokenizer: Tokenizer) -> dict[str, int]:
    """To llguidance, which matches them only by their ids."""
    return {
        text: token_id
        for text, token_id in tokenizer.added_token_ids.items()
        if token_id in tokenizer.special_token_ids or (text[0], text[-1]) == ("<", ">")
    }


@functools.lru_cache(maxsize=1)
def _marker_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Those that the formats' markers hold."""
    call_format = detect_call_format(tokenizer)
    own = (START, END) if call_format is HARMONY else (PYTHON_TAG,)
    markers = " ".join(_strings((call_format, detect_reasoning_format(tokenizer), own)))
    return {
        text: token_id
        for text, token_id in _tokens_without_text(tokenizer).items()
        if text in markers
    }


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, tuple):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value
