"""Parses one choice's tokens into text, reasoning and tool calls."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from router.text.detokenizer import Detokenizer
from router.text.tokenizer import Tokenizer

SegmentKind = Literal["text", "reasoning", "call", "arguments", "call_end"]


class Segment(NamedTuple):
    """A piece of output. Neighbours of one kind continue each other.

    A call is a "call" with its tool's name, then "arguments" that join to a JSON object, then a
    "call_end". If it is cut short or malformed once a stream has begun it, it has no "call_end",
    and its arguments may not be JSON. Only "call_end" has an empty text.
    """

    kind: SegmentKind
    text: str = ""


class ParserOptions(NamedTuple):
    # If not, a call is held until it is whole, and one that never is comes out as text.
    streams_calls: bool
    skip_special_tokens: bool = True


class OutputParser(Protocol):
    """It never raises. It gets every token of the output but a stop token, on the event loop."""

    reasoning_tokens: int  # so far, with the markers around them

    def add(self, token_id: int) -> Sequence[Segment]:
        """What is now certain."""

    def rest(self, is_cut: bool) -> Sequence[Segment]:
        """What it has held back, once the output has ended: by a limit, or else by the model."""


class PlainParser:
    reasoning_tokens = 0

    def __init__(self, tokenizer: Tokenizer, options: ParserOptions, continues_text: bool) -> None:
        spelled_ids = () if options.skip_special_tokens else tokenizer.special_token_ids
        self._detokenizer = Detokenizer(tokenizer, continues_text, spelled_ids)

    def add(self, token_id: int) -> Sequence[Segment]:
        return (Segment("text", text),) if (text := self._detokenizer.add(token_id)) else ()

    def rest(self, is_cut: bool) -> Sequence[Segment]:
        return (Segment("text", text),) if (text := self._detokenizer.rest()) else ()
