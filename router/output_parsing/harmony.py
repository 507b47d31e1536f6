"""Parses Harmony, the format of GPT-OSS: messages, each with a header that says what it is."""

# openai-harmony does not serve: it downloads its vocabulary when it runs.

import re
from collections.abc import Mapping, Sequence

from router.output_parsing.calls import CallReader
from router.output_parsing.cursor import Cursor, Waits
from router.output_parsing.formats import CHANNEL, CONSTRAIN, END, HARMONY, MESSAGE, START
from router.output_parsing.parser import ParserOptions, Segment, SegmentKind
from router.output_parsing.segments import SegmentWriter
from router.output_parsing.shapes import ValueShape
from router.text.detokenizer import Detokenizer
from router.text.tokenizer import Tokenizer

# The last two come only where they do not stop the request.
_ENDS = (START, END, "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"(?<!\S)to=(\S+)")


class HarmonyParser:
    """Markers are tokens here. The same characters, in ordinary tokens, are text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Mapping[str, ValueShape],
        continues_text: bool,
        options: ParserOptions,
    ) -> None:
        self.reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._tools = tools
        self._spelled_ids = () if options.skip_special_tokens else tokenizer.special_token_ids
        added = tokenizer.added_token_ids
        self._markers = {added[m]: m for m in (CHANNEL, CONSTRAIN, MESSAGE, *_ENDS) if m in added}
        self._out = SegmentWriter(options.streams_calls)
        self._used_kinds: set[str] = set()
        self._thought: list[str] = []  # the last message of reasoning
        self._tokens = 0  # of this message, that are not yet counted as reasoning
        self._begin_message(continues_text)
        self._in_header = not continues_text

    def add(self, token_id: int) -> Sequence[Segment]:
        self._tokens += 1
        marker = self._markers.get(token_id)
        if marker is None:
            self._take(self._detokenizer.add(token_id))
        elif self._in_header and marker == MESSAGE:
            self._begin_body()
        elif self._in_header and marker not in _ENDS:
            self._has_channel |= marker == CHANNEL
            self._held.append(" ")
        if self._kind == "reasoning":
            self.reasoning_tokens += self._tokens
            self._tokens = 0
        if marker in _ENDS:
            self._end_message(is_cut=False)
        return self._out.take()

    def rest(self, is_cut: bool) -> Sequence[Segment]:
        self._end_message(is_cut)
        if not (is_cut or self._out.has_answered):  # it has answered on the channel for reasoning
            self._write("".join(self._thought))
        return self._out.take()

    def _begin_message(self, continues_text: bool = False) -> None:
        self._detokenizer = Detokenizer(self._tokenizer, continues_text, self._spelled_ids)
        self._in_header = True
        self._has_channel = self._has_written = False
        self._kind: SegmentKind = "text"
        self._tokens = 0
        self._held: list[str] = []  # the header, and then any reasoning
        self._call: tuple[Cursor, Waits[bool]] | None = None

    def _begin_body(self) -> None:
        header, tokens = "".join(self._held), self._tokens
        self._begin_message()
        self._in_header, self._tokens = False, tokens
        if match := _RECIPIENT.search(header):
            text = Cursor()
            reader = CallReader(text, self._out, HARMONY, self._tools)
            self._call = text, reader.read_message(match[1])
        elif "analysis" in header.split():
            self._kind, self._thought = "reasoning", self._held

    def _end_message(self, is_cut: bool) -> None:
        if self._call:
            self._call[0].has_ended, self._call[0].is_cut = True, is_cut
        self._take(self._detokenizer.rest())
        if self._in_header and not self._is_bare_header(held := "".join(self._held)):
            self._write(held)  # a call was cut short, or the model left the format
        self._begin_message()

    def _is_bare_header(self, text: str) -> bool:
        if not self._has_channel:
            return "assistant".startswith(text.strip())
        return len(text.removeprefix("assistant").split()) < 2 and "to=" not in text

    def _take(self, text: str) -> None:
        if self._in_header or self._kind == "reasoning":
            self._held.append(text)
        if self._call:
            self._call[0].feed(text)
            next(self._call[1], None)
        elif not self._in_header:
            self._write(text)

    def _write(self, text: str) -> None:
        if text and not self._has_written:
            text = f"\n{text}" if self._kind in self._used_kinds else text  # keeps messages apart
            self._used_kinds.add(self._kind)
            self._has_written = True
        self._out.write([Segment(self._kind, text)])
