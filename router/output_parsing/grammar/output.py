"""Writes the grammar of a whole output: any reasoning, and then text, calls or both."""

import json
import re
from collections.abc import Mapping, Sequence

from router.json_schema.rules import OutputConstraint
from router.output_parsing.formats import (
    CHANNEL,
    END,
    HARMONY,
    MESSAGE,
    PYTHON_TAG,
    START,
    CallFormat,
    ReasoningFormat,
)
from router.output_parsing.grammar.arguments import ArgumentsWriter
from router.output_parsing.grammar.lark import ANY_TEXT, LarkWriter
from router.output_parsing.marked import Thinking
from router.output_parsing.shapes import ValueShape
from router.text.chat import ChatTool

_JSON_LEXEMES = re.compile(r'"[^"]*"|[:,] |.')
_NO_MARKERS = ReasoningFormat("", "")


class GrammarWriter:
    def __init__(
        self,
        marker_tokens: Mapping[str, int],
        call_format: CallFormat,
        reasoning_format: ReasoningFormat | None,
    ) -> None:
        self.shapes: dict[str, ValueShape] = {}  # of the tools whose arguments it has spelled out
        self._lark = LarkWriter(marker_tokens)
        self._format = call_format
        self._markers = reasoning_format or _NO_MARKERS
        self._arguments = ArgumentsWriter(self._lark, call_format.arguments)
        self._arguments_of: dict[str, str] = {}

    def allow_calls(self, tools: Sequence[ChatTool], only_strict_are_held: bool) -> None:
        for tool in tools:
            if only_strict_are_held and not tool.strict:
                self._arguments_of[tool.name] = self._arguments.free()
                continue
            self._arguments_of[tool.name], shape = self._arguments.enforced(tool.arguments_schema)
            if shape:
                self.shapes[tool.name] = shape

    def only_calls(self, several: bool) -> str:
        start = self._lark.literal(self._markers.text_end + self._format.calls_start)
        return f"{start} {self._calls(several)}"

    def calls_or(self, constraint: OutputConstraint, several: bool) -> str:
        lark, markers = self._lark, self._markers
        answer = lark.rule(lark.json.right_side(*constraint))
        if self._format is HARMONY:
            answer = f"{lark.literal(f'{CHANNEL}final{MESSAGE}')} {answer}"
        if not self._arguments_of:
            return answer
        start = lark.literal(markers.text_end + self._format.calls_start)
        return lark.one_of([answer, f"{start} {self._calls(several, beside_json=True)}"])

    def text_and_calls(self, several: bool) -> str:
        """Text is free until it opens a call."""
        lark, call_format, markers = self._lark, self._format, self._markers
        if call_format is HARMONY:
            preamble = f"({self._message('commentary', ANY_TEXT)})?"
            endings = [f"{lark.literal(f'{CHANNEL}final{MESSAGE}')} {ANY_TEXT}"]
            endings += [self.only_calls(several)] if self._arguments_of else []
            return f"{preamble} {lark.one_of(endings)}"
        openers = call_format.openers if self._arguments_of else ()
        text = lark.without(markers.start, markers.text_end, *openers)
        closed = lark.literal(markers.text_end + markers.turn_end)
        endings = [f"{text} ({closed})?" if closed else text]
        if not self._arguments_of:
            return endings[0]
        if not openers:  # a call can only begin the output
            leads = " | ".join(map(json.dumps, call_format.unmarked_leads(self._arguments_of)))
            text = lark.without(markers.start, PYTHON_TAG)
            text = lark.terminal(rf"{text} & ~(/\s*/ ({leads}) {ANY_TEXT})")
            return lark.one_of([text, self._calls(several)])
        if call_format.calls_start:
            start = lark.followed_by(text, markers.text_end + call_format.calls_start)
            endings.append(f"{start} {self._calls(several)}")
        if call_format.is_call_start_an_opener and not markers.text_end:
            endings.append(self._calls(several, after_text=text))
        return lark.one_of(endings)

    def grammar(self, thinking: Thinking, budget_tokens: int | None, answer: str) -> str:
        return self._lark.grammar(f"{self._reasoning(thinking, budget_tokens)} {answer}")

    def _reasoning(self, thinking: Thinking, budget_tokens: int | None) -> str:
        lark, markers = self._lark, self._markers
        if thinking is Thinking.NO:
            return ""
        if self._format is HARMONY:
            if budget_tokens == 0:
                return ""
            return f"({self._message('analysis', self._within(ANY_TEXT, budget_tokens))})?"
        end = markers.end + markers.text_start
        text = lark.without(end)
        if lark.begins_with_token(end) or budget_tokens == 0:
            thought = f"{self._within(text, budget_tokens)} {lark.literal(end)}"
        elif budget_tokens is None:
            thought = lark.followed_by(text, end)
        else:
            # A lexeme that runs out of tokens counts as matched, unless another outlasts it.
            ended = self._within(f"{text} {json.dumps(end)}", budget_tokens, "ended_thought")
            cut = self._within(text, budget_tokens + 1)
            thought = f"({ended} | {cut} {lark.literal(end)})"
        thought += r" /\n\n?/?"
        if thinking is Thinking.BEGUN:
            return thought
        # GLM 4.5 begins on a new line, and MiniMax M3 writes the end alone if it does not think.
        starts = [lark.literal(markers.start), lark.literal(f"\n{markers.start}")]
        alone = f" | {lark.literal(end)}" * lark.begins_with_token(end)
        return f"({lark.one_of(starts)} {thought}{alone})?"

    def _within(self, text: str, budget_tokens: int | None, name: str = "thought") -> str:
        if budget_tokens is None:
            return text
        if budget_tokens:
            self._lark.rule(text, f"{name}[max_tokens={budget_tokens}]")
        return name if budget_tokens else ""

    def _message(self, channel: str, text: str) -> str:
        header = self._lark.literal(f"{CHANNEL}{channel}{MESSAGE}")
        return f"{header} {text} {self._lark.literal(f'{END}{START}assistant')}"

    def _calls(self, several: bool, after_text: str = "", beside_json: bool = False) -> str:
        """All that follows `calls_start`."""
        lark, call_format = self._lark, self._format
        first = self._call(after_text, beside_json)
        if not call_format.openers and lark.begins_with_token(PYTHON_TAG):
            first = f"{lark.literal(PYTHON_TAG)}? {first}"
        end = lark.literal(call_format.calls_end + self._markers.turn_end)
        if not several or call_format.separator is None:
            return f"{first} {end}"
        # Some end with a line break, which would otherwise commit them to one more call.
        ends = lark.one_of([end, lark.literal(f"{call_format.calls_end}\n")])
        return f"{first} ({lark.literal(call_format.separator)} {self._call()})* {ends}"

    def _call(self, after_text: str = "", beside_json: bool = False) -> str:
        lark, start = self._lark, self._format.call_start
        opener, spellings = "", [[start]]
        if after_text:
            before, name, after = start.partition("$name")
            opener, spellings = lark.followed_by(after_text, before), [[name + after]]
        elif beside_json and not self._format.openers:
            # In JSON's own lexemes: the lexer never turns back, and an answer may begin alike.
            spellings = [_JSON_LEXEMES.findall(start)]
        elif not self._format.openers:
            spellings = [[each] for each in self._format.call_starts]
        calls = [
            " ".join([*(lark.literal(part, name=name) for part in parts), arguments])
            for name, arguments in self._arguments_of.items()
            for parts in spellings
        ]
        return f"{opener} {lark.one_of(calls)} {lark.literal(self._format.call_end)}"
