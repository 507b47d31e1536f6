"""Parses the formats whose markers stand in the output's text, which is all but Harmony."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from router.output_parsing.calls import WRAPPERS, CallReader
from router.output_parsing.cursor import Cursor, Waits, up_to
from router.output_parsing.formats import FENCE, JSON, PYTHON_TAG, CallFormat, ReasoningFormat
from router.output_parsing.parser import ParserOptions, Segment, SegmentKind
from router.output_parsing.segments import SegmentWriter
from router.output_parsing.shapes import ValueShape
from router.text.detokenizer import Detokenizer
from router.text.tokenizer import Tokenizer


class Thinking(Enum):
    """Whether an output begins with reasoning."""

    NO = auto()  # the prompt has ended it
    MAYBE = auto()  # if it writes the start marker
    BEGUN = auto()  # by the prompt


class ExpectedOutput(NamedTuple):
    call_format: CallFormat
    reasoning_format: ReasoningFormat | None
    thinking: Thinking
    tools: Mapping[str, ValueShape]  # that may be called
    marker_ids: Collection[int]  # the special tokens that the formats' markers hold
    continues_text: bool
    has_grammar: bool  # so nothing is taken for a call that the grammar did not hold to be one
    is_text_constrained: bool  # by that grammar, so it is kept exactly and holds no calls


class MarkedOutputParser:
    """White space around reasoning and calls is layout, and is dropped. All other text is kept."""

    def __init__(
        self, tokenizer: Tokenizer, expected: ExpectedOutput, options: ParserOptions
    ) -> None:
        self.reasoning_tokens = 0
        spelled = (
            expected.marker_ids if options.skip_special_tokens else tokenizer.special_token_ids
        )
        self._detokenizer = Detokenizer(tokenizer, expected.continues_text, spelled)
        self._expected = expected
        self._text = Cursor()
        self._out = SegmentWriter(options.streams_calls)
        self._calls = CallReader(
            self._text, self._out, expected.call_format, expected.tools, expected.has_grammar
        )
        self._openers = expected.call_format.openers if expected.tools else ()
        self._may_be_sloppy = bool(expected.tools) and not expected.has_grammar
        self._is_reasoning = expected.thinking is Thinking.BEGUN
        self._reader = self._read()

    def add(self, token_id: int) -> Sequence[Segment]:
        was_reasoning = self._is_reasoning
        segments = self._advance(self._detokenizer.add(token_id))
        self.reasoning_tokens += was_reasoning or self._is_reasoning
        return segments

    def rest(self, is_cut: bool) -> Sequence[Segment]:
        self._text.has_ended, self._text.is_cut = True, is_cut
        return self._advance(self._detokenizer.rest())

    def _advance(self, text: str) -> Sequence[Segment]:
        self._text.feed(text)
        next(self._reader, None)
        return self._out.take()

    def _read(self) -> Waits[None]:
        text, expected = self._text, self._expected
        markers = expected.reasoning_format
        gap, thought = (yield from text.spaces()), ""
        is_past = expected.continues_text or expected.is_text_constrained
        # Even when told not to think, Gemma 4 writes both markers, and others repeat the last.
        if markers and not (is_past and expected.thinking is Thinking.NO):
            if (yield from text.take(markers.start.strip())) or self._is_reasoning:
                thought = yield from self._read_reasoning(markers, gap * expected.continues_text)
                gap = yield from self._skip_layout(markers)
            elif (yield from text.take(markers.end)):
                gap = yield from self._skip_layout(markers)
        yield from self._read_answer(gap)
        if not (self._out.has_answered or text.is_cut or expected.is_text_constrained):
            self._write("text", thought)  # the model has answered in its reasoning

    def _skip_layout(self, markers: ReasoningFormat) -> Waits[str]:
        """Returns the white space that belongs to the answer."""
        yield from self._text.take(markers.text_start)
        gap = yield from self._text.spaces()
        return gap.removeprefix("\n").removeprefix("\n") * self._expected.is_text_constrained

    def _read_reasoning(self, markers: ReasoningFormat, gap: str) -> Waits[str]:
        text, word = self._text, up_to([markers.end, *self._openers], spaces_too=True)
        self._is_reasoning = True
        yield from text.spaces()
        first = text.place()
        while (yield from text.peek()):
            if (yield from text.take(markers.end)):
                self._is_reasoning = False
                break
            place = text.place()
            if self._may_be_sloppy and (yield from self._calls.is_at_opener()):
                if (yield from self._read_last_calls(markers.end)):
                    break
                mention, has_ended, _ = text.since(place).partition(markers.end)
                if has_ended:
                    text.go_back(place)
                    yield from text.take(mention.rstrip())
            self._write("reasoning", gap + (text.since(place) or text.arrived(word)))
            gap = yield from text.spaces()
        return text.since(first).removesuffix(markers.end).rstrip()

    def _read_last_calls(self, reasoning_end: str = "") -> Waits[bool]:
        """Where a call may be an example, it counts only if the model stops right after it."""
        text, held = self._text, SegmentWriter(streams_calls=False)
        reader = CallReader(text, held, self._expected.call_format, self._expected.tools)
        first = after = text.place()
        while (yield from reader.read_calls()):
            after = text.place()
            yield from text.spaces()
            if (yield from reader.is_at_opener()):
                continue
            is_within = not reasoning_end or reasoning_end not in text.since(first)
            yield from text.take(reasoning_end or FENCE)
            yield from text.spaces()
            if is_within and (yield from text.has_stopped()):
                self._out.write(held.take())
                return True
            text.go_back(after)
            break
        return False

    def _read_answer(self, gap: str) -> Waits[None]:
        text, expected = self._text, self._expected
        markers = expected.reasoning_format
        layout = [each for each in (markers.text_end, markers.turn_end) if each] if markers else []
        openers = self._openers
        is_loose = expected.has_grammar and expected.call_format.arguments != JSON
        first = text.place()
        has_called = yield from self._read_unmarked_calls(gap)
        if has_called is not None:
            gap = yield from text.spaces()
        fences, is_fenced = [FENCE] * self._may_be_sloppy, text.since(first).count(FENCE) % 2 == 1
        word = up_to([*openers, *layout, *fences], spaces_too=bool(openers))
        while (yield from text.peek()):
            text.forget()
            if layout and (yield from text.take(*layout)):
                continue
            if not (openers and (yield from self._calls.is_at_opener())):
                fence = fences and (yield from text.take(FENCE))
                self._write("text", gap + (fence or text.arrived(word)))
                is_fenced, has_called = is_fenced != bool(fence), False
                openers = () if expected.is_text_constrained else openers
            elif is_fenced and fences:
                has_called = yield from self._read_last_calls()
                self._write("text", "" if has_called else gap + text.since(0))
            else:
                has_called = yield from self._calls.read_calls(gap)
                # The grammar may take for a value what is left of a malformed call.
                is_lost = is_loose and self._out.has_argument and not has_called
                openers = () if is_lost else openers
            gap = (yield from text.spaces()) if openers else ""
        self._write("text", "" if has_called else gap)

    def _read_unmarked_calls(self, gap: str) -> Waits[bool | None]:
        """Only at the start, since JSON after prose is as likely an example as a call.

        Returns whether the last thing that it read was a call, or None if it read nothing.
        """
        text, expected = self._text, self._expected
        place = text.place()
        if expected.tools and not self._openers:
            yield from text.take(PYTHON_TAG)
            yield from text.spaces()
            leads = expected.call_format.unmarked_leads(expected.tools)
            for lead in leads if expected.has_grammar else ["{"]:
                if (yield from text.sees(lead)):
                    return (yield from self._calls.read_calls(gap + text.since(place)))
            text.go_back(place)
        if self._may_be_sloppy and (yield from text.take("{", *WRAPPERS)):
            text.go_back(place)
            if (yield from self._read_last_calls()):
                return True
            if written := text.since(place):
                self._write("text", gap + written)
                return False
        return None

    def _write(self, kind: SegmentKind, text: str) -> None:
        self._out.write([Segment(kind, text)])
