"""Gives the output of the parsers that read whole calls as segments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from router.output_parsing.parser import ParserOptions, Segment


class ParsedToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ParsedOutput(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: Sequence[ParsedToolCall] = ()


class WholeCalls:
    def __init__(self, new_parser: Callable[[], Any], options: ParserOptions) -> None:
        self._parser = new_parser()
        self.reasoning_tokens = 0

    def add(self, token_id: int) -> Sequence[Segment]:
        parsed = self._parser.add(token_id)
        self.reasoning_tokens += bool(parsed.reasoning)
        return _segments(parsed)

    def rest(self, is_cut: bool) -> Sequence[Segment]:
        return _segments(self._parser.rest())


def _segments(parsed: ParsedOutput) -> list[Segment]:
    texts = Segment("reasoning", parsed.reasoning), Segment("text", parsed.content)
    segments = [segment for segment in texts if segment.text]
    for name, arguments in parsed.calls:
        segments += [Segment("call", name), Segment("arguments", arguments), Segment("call_end")]
    return segments
