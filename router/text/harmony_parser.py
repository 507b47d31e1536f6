"""Parses Harmony, the format of GPT-OSS: messages, each with a header that says what it is."""

# openai-harmony does not serve: it downloads its vocabulary when it runs.

import re
from collections.abc import Collection

from router.output_parsing.whole_call_format import CHANNEL, CONSTRAIN, END, MESSAGE, START
from router.text.detokenizer import Detokenizer
from router.text.tokenizer import Tokenizer
from router.text.tool_parser import checked_call
from router.text.whole_calls import ParsedOutput

# The last two come only where they do not stop the request.
_ENDS = (START, END, "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"(?<!\S)to=(\S+)")


class HarmonyParser:
    """Markers are tokens here. The same characters, in ordinary tokens, are text."""

    def __init__(self, tokenizer: Tokenizer, names: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._names = names
        added = tokenizer.added_token_ids
        self._markers = {added[m]: m for m in (CHANNEL, CONSTRAIN, MESSAGE, *_ENDS) if m in added}
        self._used_fields: set[str] = set()
        self._begin_message()

    def add(self, token_id: int) -> ParsedOutput:
        marker = self._markers.get(token_id)
        if marker in _ENDS:
            return self.rest()
        if marker is None:
            return self._take(self._detokenizer.add(token_id))
        if self._in_header and marker == MESSAGE:
            self._begin_body()
        elif self._in_header:
            self._has_channel |= marker == CHANNEL
            self._held.append(" ")
        return ParsedOutput()

    def rest(self) -> ParsedOutput:
        parsed = self._take(self._detokenizer.rest())
        held = "".join(self._held)
        if self._recipient:
            name = self._recipient.removeprefix("functions.")
            call = checked_call(name, held, self._names)
            parsed = (
                ParsedOutput(calls=[call]) if call else self._emit(f"to={self._recipient} {held}")
            )
        elif self._in_header and not self._is_bare_header(held):
            parsed = self._emit(held)  # a call was cut short, or the model left the format
        self._begin_message()
        return parsed

    def _is_bare_header(self, text: str) -> bool:
        if not self._has_channel:
            return "assistant".startswith(text.strip())
        return len(text.removeprefix("assistant").split()) < 2 and "to=" not in text

    def _begin_message(self) -> None:
        self._detokenizer = Detokenizer(self._tokenizer, continues_text=False)
        self._in_header = True
        self._has_channel = self._has_emitted = self._is_reasoning = False
        self._recipient = ""
        self._held: list[str] = []  # the header, and then a call's arguments

    def _begin_body(self) -> None:
        header = "".join(self._held)
        self._begin_message()
        self._in_header = False
        if match := _RECIPIENT.search(header):
            self._recipient = match[1]
        else:
            self._is_reasoning = "analysis" in header.split()

    def _take(self, text: str) -> ParsedOutput:
        if self._in_header or self._recipient:
            self._held.append(text)
            return ParsedOutput()
        return self._emit(text)

    def _emit(self, text: str) -> ParsedOutput:
        field = "reasoning" if self._is_reasoning else "content"
        if text and not self._has_emitted:
            text = f"\n{text}" if field in self._used_fields else text  # keeps messages apart
            self._used_fields.add(field)
            self._has_emitted = True
        return ParsedOutput(reasoning=text) if self._is_reasoning else ParsedOutput(text)
