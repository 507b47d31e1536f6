"""Turns one choice's tokens into deltas of text, reasoning and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from router.api.preprocess import Prompt, TokenizedRequest
from router.dispatch.stream import TokenStream
from router.output_parsing.parser import ParserOptions, Segment
from router.text.detokenizer import StopFilter
from wire import relay_pb2 as pb

_FINISH_REASONS = {pb.STOP: "stop", pb.LENGTH: "length"}


@dataclass(slots=True)
class OutputDelta:
    """A stream sends each delta as it comes; an unstreamed choice is one long delta."""

    index: int  # of its choice
    is_first: bool = False
    segments: list[Segment] = field(default_factory=list)  # in the order of the output
    token_ids: list[int] = field(default_factory=list)
    # Only where logprobs are wanted. With `echo` the first delta begins with the prompt's.
    tokens: list[pb.Token] = field(default_factory=list)
    # For each of those, the characters of the whole choice that were complete before it.
    text_offsets: list[int] = field(default_factory=list)
    # For `prompt_logprobs`, in the first delta. The first token has no logprob.
    scored_prompt: Sequence[pb.Token] = ()
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    stop_string: str | None = None  # the one that ended it

    def joined(self, kind: str) -> str:
        return "".join([text for own_kind, text in self.segments if own_kind == kind])

    def plain_text(self) -> str:
        """Its text if it has nothing else, which most deltas of a stream do."""
        texts = [text for kind, text in self.segments if kind == "text"]
        is_plain = len(texts) == len(self.segments) and not (self.is_first or self.finish_reason)
        return "".join(texts) if is_plain else ""


class OutputProcessor:
    def __init__(self, request: TokenizedRequest, index: int, stream: TokenStream) -> None:
        self.index = index
        self.stream = stream
        self.prompt: Prompt = request.prompts[index // request.params.n]
        self.output_tokens = 0
        params = request.params
        self._is_unwanted = params.max_tokens == 0
        self._min_tokens = params.min_tokens
        self._stops_at_first_call = request.stops_at_first_call
        self._with_logprobs = params.top_logprobs is not None
        self._with_prompt_logprobs = params.prompt_logprobs is not None
        self._hidden_ids = frozenset(
            () if params.includes_stop else self.prompt.submit.stop_token_ids
        )
        self._parser = request.new_parser(ParserOptions(params.stream, params.skip_special_tokens))
        self._stops = StopFilter(params.stop, params.includes_stop)
        self._text_chars = 0
        self._has_called = False

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    def begin(self, scored: Sequence[pb.Token]) -> OutputDelta:
        """`scored` is of the prompt's tokens but the first, which has no logprob."""
        delta = OutputDelta(self.index, is_first=True)
        if self._with_prompt_logprobs:
            delta.scored_prompt = [pb.Token(id=self.prompt.submit.prompt[0]), *scored]
        if echo := self.prompt.echo:
            _add_text(delta, echo.text)
            self._text_chars = len(echo.text)
            if self._with_logprobs:
                delta.tokens += [pb.Token(id=self.prompt.submit.prompt[0]), *scored]
                delta.text_offsets += echo.offsets
        return delta

    def extend(self, delta: OutputDelta) -> None:
        """Adds what its stream has. Tokens after one that completes a stop string are dropped."""
        token_ids, logprobs = self.stream.take()
        if self._is_unwanted:
            delta.finish_reason = "length"
            return
        for place, token_id in enumerate(token_ids):
            self.output_tokens += 1
            delta.token_ids.append(token_id)
            if logprobs:
                delta.tokens.append(logprobs[place])
                delta.text_offsets.append(self._text_chars)
            if token_id in self._hidden_ids:
                continue
            if self._append(delta, self._parser.add(token_id)):
                self._finish(delta, "stop")
                return
        if finish := self.stream.finish:
            stopped = self._append(delta, self._parser.rest(is_cut=finish == pb.LENGTH))
            self._finish(delta, "stop" if stopped else _FINISH_REASONS[finish])

    def _append(self, delta: OutputDelta, segments: Sequence[Segment]) -> bool:
        """Returns whether the choice ends here."""
        stops = self._stops
        for segment in segments:
            if segment.kind != "text":
                if segment.kind == "call" and self._has_called and self._stops_at_first_call:
                    return True  # the first was malformed, and so had no end
                _add_text(delta, stops.release())
                delta.segments.append(segment)
                self._has_called |= segment.kind == "call"
                if segment.kind == "call_end" and self._stops_at_first_call:
                    return True
                continue
            self._text_chars += len(segment.text)
            if not stops.is_active or self.output_tokens <= self._min_tokens:
                delta.segments.append(segment)
                continue
            _add_text(delta, stops.add(segment.text))
            if stops.matched is not None:
                return True
        return False

    def _finish(self, delta: OutputDelta, reason: str) -> None:
        _add_text(delta, self._stops.release())
        delta.finish_reason = "tool_calls" if self._has_called and reason == "stop" else reason
        delta.stop_string = self._stops.matched


def _add_text(delta: OutputDelta, text: str) -> None:
    if text:
        delta.segments.append(Segment("text", text))
