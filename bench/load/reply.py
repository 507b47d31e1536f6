"""Reads a streamed completion, and times it."""

import json
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wire.metrics import TIERS

MAX_LINE_BYTES = 16 << 20
_MAX_COUNT = 2**40
_FIELDS = (b"data", b"event", b"id", b"retry", b"")  # a comment has no name


class Failure(NamedTuple):
    kind: str
    message: str


class Failed(Exception):
    def __init__(self, kind: str, message: str) -> None:
        self.failure = Failure(kind, message)


@dataclass(slots=True)
class Reply:
    """Times are on the clock of `time.perf_counter`."""

    sent_s: float
    asked_tokens: int
    prompt_tokens: int  # as planned, until the server's usage says
    output_tokens: int = 0  # without usage, one for each chunk
    has_usage: bool = False
    cached_tokens: int | None = None
    cached_by_tier: dict[str, int] | None = None
    chunks_s: "array[float]" = field(default_factory=lambda: array("d"))  # of those with text
    finished_s: float | None = None  # when the server said that the answer was whole
    ended_s: float | None = None  # None if the run was interrupted first
    failure: Failure | None = None

    @property
    def completed(self) -> bool:
        return self.ended_s is not None and self.failure is None

    @property
    def first_s(self) -> float:
        """Of a completed reply. Special tokens have no text, and may be all of an answer."""
        assert self.finished_s is not None
        return self.chunks_s[0] if self.chunks_s else self.finished_s

    @property
    def ttft_s(self) -> float:
        return self.first_s - self.sent_s

    @property
    def last_s(self) -> float:
        """If there were more tokens than chunks, the last of them may have had no text."""
        assert self.finished_s is not None
        return self.finished_s if self.output_tokens > len(self.chunks_s) else self.chunks_s[-1]

    @property
    def itl_s(self) -> float | None:
        """The mean time from one token to the next, however they were put into chunks."""
        if self.output_tokens < 2 or not self.chunks_s:
            return None
        return (self.last_s - self.first_s) / (self.output_tokens - 1)


class StreamReader:
    """Fills in a reply from the bytes of its server-sent events. Raises `Failed`."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._rest = bytearray()
        self._texts: list[str] = []
        self._stray = b""  # the first line that is no field of an event
        self._has_data = False
        self.is_done = False

    def feed(self, received: bytes, now_s: float) -> None:
        self._rest += received
        if b"\n" in received:
            *lines, self._rest = self._rest.split(b"\n")
            for line in filter(None, lines):
                self._take_line(line, now_s)
        if len(self._rest) > MAX_LINE_BYTES:
            raise Failed("bad_reply", f"a line is over {MAX_LINE_BYTES >> 20} MiB")

    def end(self, now_s: float) -> str:
        """Returns the answer's text."""
        try:
            self._take_line(self._rest, now_s)
        except Failed as error:
            if error.failure.kind == "bad_reply":
                raise Failed("cut_short", "the stream ended within an event") from None
            raise
        reply = self._reply
        if self._stray and not self._has_data:
            raise Failed("bad_reply", f"not a stream: {error_message(self._stray)}")
        if reply.finished_s is None:
            raise Failed("cut_short", "the stream ended with no finish_reason and no [DONE]")
        if not reply.has_usage:
            reply.output_tokens = len(reply.chunks_s)
        if not reply.output_tokens:
            raise Failed("empty", "the answer has no token")
        return "".join(self._texts)

    def _take_line(self, line: bytearray, now_s: float) -> None:
        name, _, value = line.partition(b":")
        if name == b"error":  # as llama.cpp sends it
            raise Failed("error_event", error_message(value))
        if name.strip() not in _FIELDS and not self._stray:
            self._stray = bytes(line)
        if name != b"data" or not (value := value.strip()):
            return
        self._has_data = True
        if value == b"[DONE]":
            self._reply.finished_s = self._reply.finished_s or now_s
            self.is_done = True
            return
        try:
            event = json.loads(value.decode(errors="replace"))
            if event.get("error") or event.get("object") == "error":
                raise Failed("error_event", error_message(value))
            for choice in event.get("choices") or ():
                self._take_choice(choice, now_s)
            if event.get("usage"):
                self._take_usage(event)
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            text = value.decode(errors="replace")
            raise Failed("bad_reply", f"not a chunk of a completion: {text}") from None

    def _take_choice(self, choice: dict[str, Any], now_s: float) -> None:
        delta = choice.get("delta") or {}
        if text := choice.get("text") or delta.get("content"):
            self._texts.append(str(text))
        reasoning = delta.get("reasoning") or delta.get("reasoning_content")
        if text or reasoning or any(map(_has_output, delta.get("tool_calls") or ())):
            self._reply.chunks_s.append(now_s)
        if reason := choice.get("finish_reason"):
            if reason in ("error", "abort"):
                raise Failed("error_event", f"the finish_reason is {reason}")
            self._reply.finished_s = now_s

    def _take_usage(self, event: dict[str, Any]) -> None:
        reply, usage = self._reply, event["usage"]
        reply.prompt_tokens = _count(usage["prompt_tokens"])
        reply.output_tokens = _count(usage["completion_tokens"])
        reply.has_usage = True
        if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            reply.cached_tokens = _count(cached)
        if tiers := (event.get("kvrelay") or {}).get("cached_tokens"):
            reply.cached_by_tier = {tier: _count(tiers[tier]) for tier in TIERS}


def error_message(body: bytes | bytearray) -> str:
    """The message in OpenAI's error body, or all of any other."""
    text = body.decode(errors="replace")
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return text


def _has_output(call: dict[str, Any]) -> bool:
    """Some servers end a call with empty arguments. A custom tool's call has no `function`."""
    function = call.get("function")
    return function is None or bool(function.get("name") or function.get("arguments"))


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < _MAX_COUNT:
        raise ValueError("not a count of tokens")
    return value
