"""Chooses the grammar that a chat's output is held to, and the parser that reads it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from router.output_parsing.parser import OutputParser, ParserOptions, PlainParser
from router.output_parsing.whole_call_format import (
    Thinking,
    ToolCallFormat,
    detect_format,
    thinking_after,
)
from router.text.chat import Chat
from router.text.grammar import GrammarWriter
from router.text.harmony_parser import HarmonyParser
from router.text.tokenizer import Tokenizer
from router.text.tool_parser import ToolCallParser
from router.text.whole_calls import WholeCalls

NewParser = Callable[[ParserOptions], OutputParser]


class OutputPlan(NamedTuple):
    new_parser: NewParser  # for each choice
    grammar: str = ""
    grammar_param: str | None = None  # to blame, if a worker refuses the grammar
    may_call: bool = False


def plan_output(chat: Chat, prompt: list[int], tokenizer: Tokenizer) -> OutputPlan:
    """Call it off the event loop. It raises ApiError for a schema that cannot be enforced."""
    tools = chat.callable_tools()
    call_format, thinking = detect_format(tokenizer).format, thinking_after(prompt, tokenizer)
    names = frozenset(tool.name for tool in tools)
    new_parser: NewParser
    if call_format is ToolCallFormat.HARMONY:
        new_parser = partial(WholeCalls, partial(HarmonyParser, tokenizer, names))
    elif names or thinking is not Thinking.NO:
        parser = partial(ToolCallParser, tokenizer, call_format, thinking, names)
        new_parser = partial(WholeCalls, parser)
    else:
        new_parser = partial(PlainParser, tokenizer, continues_text=chat.continue_final_message)
    plan = OutputPlan(new_parser, may_call=bool(names))

    constraint = None if chat.must_call else chat.output_constraint
    if not chat.must_call and constraint is None:
        return plan
    several = chat.parallel_tool_calls and chat.tool_mode != "function"
    grammar = GrammarWriter(tokenizer, call_format, thinking).write(tools, several, constraint)
    blamed = ["tools"] * bool(tools) + ([constraint.param] if constraint else [])
    return plan._replace(grammar=grammar, grammar_param=" or ".join(blamed))
