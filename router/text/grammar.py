"""Writes the grammar for an answer that must be calls, JSON or either, after any reasoning."""

import json
from collections.abc import Sequence

from router.json_schema.rules import JsonRules, OutputConstraint
from router.output_parsing.whole_call_format import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    END_CALL,
    END_THINK,
    MESSAGE,
    PYTHON_TAG,
    START,
    THINK,
    Thinking,
    ToolCallFormat,
)
from router.text.chat import ChatTool
from router.text.tokenizer import Tokenizer

_ANY_TEXT = "(?s:.*)"


class GrammarWriter:
    def __init__(
        self, tokenizer: Tokenizer, call_format: ToolCallFormat | None, thinking: Thinking
    ) -> None:
        self._token_ids = tokenizer.added_token_ids
        self._format = call_format
        self._thinking = thinking
        self._rules: list[str] = []
        self._json = JsonRules()

    def write(
        self, tools: Sequence[ChatTool], several: bool, schema: OutputConstraint | None
    ) -> str:
        endings = [self._calls(tools, several)] if tools else []
        if schema is not None:
            is_harmony = self._format is ToolCallFormat.HARMONY
            header = self._literal(CHANNEL, "final", MESSAGE) if is_harmony else ""
            answer = self._json.right_side(*schema)
            endings.append(f"{header} {self._rule(answer)}")
        start = f"start: {self._reasoning()} ({' | '.join(endings)})"
        return "\n".join([start, *self._rules]) + self._json.last_lines

    def _reasoning(self) -> str:
        if self._format is ToolCallFormat.HARMONY:
            header = self._literal(CHANNEL, "analysis", MESSAGE)
            return f"({header} /{_ANY_TEXT}/ {self._literal(END, START, 'assistant')})?"
        if self._thinking is Thinking.NO:
            return ""
        through_end = _ANY_TEXT + END_THINK.replace("/", r"\/")
        if END_THINK in self._token_ids:
            # The parser would take the marker's characters for the marker.
            self._rules.append(f"THOUGHT: /{_ANY_TEXT}/ & ~/{through_end}{_ANY_TEXT}/")
            thought = f"THOUGHT {self._literal(END_THINK)}"
        else:
            self._rules.append(f"thought[lazy]: /{through_end}/")
            thought = "thought"
        thought += r" /\n\n?/?"
        return (
            thought if self._thinking is Thinking.BEGUN else f"({self._literal(THINK)} {thought})?"
        )

    def _calls(self, tools: Sequence[ChatTool], several: bool) -> str:
        call = self._rule(" | ".join(map(self._call, tools)))
        if self._format is ToolCallFormat.HARMONY:
            return f"{self._literal(CHANNEL)} {call}"
        if self._format is ToolCallFormat.LLAMA:
            tag = f"{self._literal(PYTHON_TAG)}? " if PYTHON_TAG in self._token_ids else ""
            # In JSON's own lexemes: the lexer never turns back, and an answer may begin alike.
            return tag + " ".join([self._literal("{", '"name"', ": "), call, '"}"'])
        tagged = " ".join(
            [self._literal(CALL, '\n{"name": '), call, self._literal("}\n", END_CALL)]
        )
        return rf'{tagged} ("\n" {tagged})*' if several else tagged

    def _call(self, tool: ChatTool) -> str:
        """The part of a call that depends on its tool."""
        if self._format is ToolCallFormat.HARMONY:
            head = [f"commentary to=functions.{tool.name} ", CONSTRAIN, "json", MESSAGE]
        else:
            key = '"parameters"' if self._format is ToolCallFormat.LLAMA else '"arguments"'
            head = [f'"{tool.name}"', ", ", key, ": "]
        arguments = self._json.right_side(tool.arguments_schema, "tools")
        return f"{self._literal(*head)} {self._rule(arguments)}"

    def _rule(self, right_side: str) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {right_side}")
        return name

    def _literal(self, *texts: str) -> str:
        """A marker that has a token must be written with it, as the model was taught."""
        ids = self._token_ids
        return " ".join(
            f"<[{ids[text]}]>" if text.startswith("<") and text in ids else json.dumps(text)
            for text in texts
        )
