"""Reads the tool calls of one format, and forgives the slips that leave a model's intent plain."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial

from router.output_parsing.cursor import Cursor, Waits, marker, up_to
from router.output_parsing.formats import FENCE, HARMONY, CallFormat, ObjectSyntax
from router.output_parsing.objects import CLOSERS, ObjectReader, as_json
from router.output_parsing.segments import MalformedCall, SegmentWriter
from router.output_parsing.shapes import ValueShape
from router.output_parsing.tags import TagReader
from router.output_parsing.value_end import CallContext

_ARGUMENT_KEYS = ("arguments", "parameters")  # models of any format write both
WRAPPERS = {FENCE: FENCE, "<tools>": "</tools>"}  # that models put around a call's JSON
_NAME_PREFIX = "functions."
_ANYTHING = re.compile(r".*", re.DOTALL)


class CallReader:
    def __init__(
        self,
        text: Cursor,
        out: SegmentWriter,
        call_format: CallFormat,
        tools: Mapping[str, ValueShape],
        has_grammar: bool = False,
    ) -> None:
        self._text = text
        self._out = out
        self._format = call_format
        self._tools = tools
        self._openers = call_format.openers
        starts = () if call_format.is_json_call else call_format.call_starts
        # A code fence is optional, in the formats that have one and in those that do not.
        self._call_starts = [marker(start.replace(f"{FENCE}json", "")) for start in starts]
        self._closers, self._calls_end = call_format.closers, call_format.calls_end.strip()
        self._call_end = next((each for each in self._closers if each != self._calls_end), "")
        self._context = CallContext(
            call_format, has_grammar, self.is_at_opener, self._is_at_call_end
        )
        syntax = call_format.arguments
        self._quote = syntax.quote if isinstance(syntax, ObjectSyntax) else '"'

    def is_at_opener(self) -> Waits[bool]:
        for opener in self._openers:
            if (yield from self._text.sees(opener)):
                return True
        return False

    def read_calls(self, gap: str = "") -> Waits[bool]:
        """Returns whether the last was a call. What is none becomes text, after `gap`."""
        text = self._text
        place = text.place()
        is_marked = yield from self.is_at_opener()
        yield from text.take(self._format.calls_start.strip())
        while (yield from self._attempt(partial(self._call, is_marked), gap, place)):
            place, gap = text.place(), ""
            yield from text.spaces()
            while ending := (yield from text.take(*self._closers, ",", ";", FENCE)):
                place = text.place()
                yield from text.spaces()
                if ending == self._calls_end:
                    break
            if ending or not (yield from self._is_at_call_start()):
                text.go_back(place)
                return True
        return False

    def read_message(self, recipient: str) -> Waits[bool]:
        """Text that is all one call's arguments."""

        def read() -> Waits[None]:
            yield from self._arguments(self._choose_tool(recipient))
            yield from self._skip_leftovers()
            if (yield from self._text.peek()):
                raise MalformedCall

        return self._attempt(read, f"to={recipient} ", self._text.place())

    def _attempt(self, read: Callable[[], Waits[None]], before: str, place: int) -> Waits[bool]:
        text, out = self._text, self._out
        out.begin_call()
        try:
            yield from read()
            out.end_call()
        except MalformedCall:
            failed_at, is_cut = text.place(), text.is_cut
            if self._format is HARMONY:
                yield from text.run(_ANYTHING)
            elif failed_at == place:
                yield from text.take(*self._openers)
            elif out.has_argument and not (yield from self.is_at_opener()):
                yield from self._skip_arguments()
            out.fail_call(before + text.since(place), text.since(failed_at), is_cut)
            return False
        return True

    def _skip_arguments(self) -> Waits[None]:
        """What is left of a malformed call's must not be taken for more calls."""
        text, plain = self._text, up_to([*self._closers, *self._openers])
        while (yield from text.peek()) and not (yield from text.take(*self._closers[-1:])):
            if not self._closers and (yield from self.is_at_opener()):
                return
            text.arrived(plain)

    def _is_at_call_start(self) -> Waits[bool]:
        text = self._text
        return (yield from text.sees("{")) or bool(
            (yield from text.sees_marker(*self._call_starts))
        )

    def _call(self, is_marked: bool) -> Waits[None]:
        text = self._text
        yield from self._skip_wrapper()
        if (yield from text.sees("{")):  # models fall back on this, whatever their format
            yield from self._json_call(is_marked)
        elif fields := (yield from text.take_marker(*self._call_starts)):
            yield from self._arguments(self._choose_tool(fields["name"]))
        else:
            raise MalformedCall
        yield from self._end_call()

    def _end_call(self) -> Waits[None]:
        """Any other follower suggests that a quote and a brace in a string were read as syntax."""
        text = self._text
        first = text.place()
        yield from self._skip_leftovers()
        if (yield from text.take(self._call_end)) or (yield from self._is_at_call_end()):
            return
        gap = text.since(first)
        if (yield from text.take(",", ";")):
            gap = ""
            yield from text.spaces()
        is_unmarked = not self._openers
        is_apart = ("\n" in gap or (is_unmarked and gap.isspace())) and not text.is_cut
        is_last = not (self._closers or (yield from text.peek()))
        if not (is_apart or is_last or (yield from self._is_at_call_start())):
            raise MalformedCall
        if gap.isspace():
            text.go_back(first)

    def _choose_tool(self, written: object) -> ValueShape:
        """A call of an unknown tool is read on, so that all of it becomes text."""
        if not isinstance(written, str):
            raise MalformedCall
        name = written.strip()
        name = name if name in self._tools else name.removeprefix(_NAME_PREFIX)
        alike = (
            [name] if name in self._tools else [n for n in self._tools if n.lower() == name.lower()]
        )
        self._out.tool_name = alike[0] if len(alike) == 1 else None
        return self._tools[alike[0]] if alike else ValueShape()

    def _arguments(self, shape: ValueShape) -> Waits[None]:
        text, out, syntax = self._text, self._out, self._format.arguments
        yield from self._skip_wrapper()
        if (yield from text.peek()) in CLOSERS:
            yield from self._object()
            return
        if isinstance(syntax, ObjectSyntax):
            out.write_arguments("{")
        else:
            yield from TagReader(text, out, syntax, self._context).members(shape)
            yield from text.spaces()
        # A name alone may be prose, or the start of a call that was never finished.
        is_ended = self._is_at_closer if self._closers else self._is_at_call_end
        if not out.has_argument and not (yield from is_ended()):
            raise MalformedCall

    def _object(self) -> Waits[None]:
        reader = self._reader(self._out.write_arguments)

        def value(key: str) -> Waits[None]:
            self._out.begin_argument()
            return reader.value()

        return reader.members(value)

    def _json_call(self, is_marked: bool) -> Waits[None]:
        """One object with the name and the arguments, and nothing else that would be lost."""
        text, reader = self._text, self._reader(lambda part: None)
        keys: set[str] = set()

        def value(key: str) -> Waits[None]:
            key = _ARGUMENT_KEYS[0] if key in _ARGUMENT_KEYS else key
            if key in keys or key not in ("name", "type", "id", _ARGUMENT_KEYS[0]):
                raise MalformedCall
            keys.add(key)
            if key == _ARGUMENT_KEYS[0] and (yield from text.sees("{")):
                yield from self._object()
                return
            if (yield from text.peek()) in ("{", "["):
                raise MalformedCall
            held = json.loads((yield from reader.held_value()), parse_int=float)
            if key == "name":
                self._choose_tool(held)
            elif key == _ARGUMENT_KEYS[0]:
                self._write_encoded(held)
            elif key == "type" and held != "function":
                raise MalformedCall

        yield from reader.members(value)
        if _ARGUMENT_KEYS[0] not in keys:
            if not is_marked:  # a name alone is as likely an answer
                raise MalformedCall
            self._out.write_arguments("{")

    def _write_encoded(self, held: object) -> None:
        """Arguments in a string, as OpenAI's API has them."""
        arguments = as_json(held or "{}") if isinstance(held, str | None) else None
        if not arguments or arguments[0] != "{":
            raise MalformedCall
        self._out.write_arguments(arguments[:-1].encode(errors="replace").decode())

    def _reader(self, write: Callable[[str], object]) -> ObjectReader:
        return ObjectReader(self._text, write, self._quote, self._is_at_call_end)

    def _skip_wrapper(self) -> Waits[None]:
        yield from self._text.spaces()
        yield from self._text.take(f"{FENCE}json", *WRAPPERS)
        yield from self._text.spaces()

    def _skip_leftovers(self) -> Waits[None]:
        yield from self._text.spaces()
        while (yield from self._text.take("}", *WRAPPERS.values())):
            yield from self._text.spaces()

    def _is_at_closer(self) -> Waits[bool]:
        place = self._text.place()
        closer = yield from self._text.take(*self._closers)
        self._text.go_back(place)
        return bool(closer)

    def _is_at_call_end(self) -> Waits[bool]:
        if (yield from self._is_at_closer()) or (yield from self.is_at_opener()):
            return True
        return (yield from self._text.has_stopped())
