"""Reads arguments that each stand between markers, and writes them as a JSON object."""

import json

from router.output_parsing.cursor import Cursor, Waits, marker, up_to
from router.output_parsing.formats import TagSyntax
from router.output_parsing.objects import MAX_DEPTH, ObjectReader, as_json, escaped
from router.output_parsing.segments import MalformedCall, SegmentWriter
from router.output_parsing.shapes import ValueShape
from router.output_parsing.value_end import CallContext, ValueEnd

_TYPE_BY_FIRST = {'"': "string", "{": "object", "[": "array", "n": "null"}
_TYPE_BY_FIRST |= dict.fromkeys("tf", "boolean")
_CDATA, _END_CDATA = "<![CDATA[", "]]>"
_UNDECLARED = ValueShape()


class TagReader:
    """Its methods raise MalformedCall."""

    def __init__(
        self, text: Cursor, out: SegmentWriter, syntax: TagSyntax, call: CallContext
    ) -> None:
        self._text = text
        self._out = out
        self._write = out.write_arguments
        self._syntax = syntax
        self._call = call
        self._starts, self._end = list(map(marker, syntax.starts)), marker(syntax.end)
        # The line breaks that belong to the markers. Any others belong to the value.
        self._after_start = syntax.start[len(syntax.start.rstrip()) :]
        self._before_end = syntax.end[: len(syntax.end) - len(syntax.end.lstrip())]
        markers = (
            syntax.start,
            syntax.end,
            self._end.lead,
            *call.format.openers,
            *call.format.closers,
        )
        self._plain = up_to([*markers, "\n", _END_CDATA])
        self._depth = 0

    def members(self, shape: ValueShape) -> Waits[None]:
        """Writes all but the last brace."""
        self._write("{")
        keys: set[str] = set()

        def is_awaited(key: str) -> bool:
            return key in shape.members and key not in keys

        while fields := (yield from self._next_start()):
            if (key := fields["key"].strip()) in keys:  # one of the two is part of another's value
                raise MalformedCall
            self._write(f"{', ' * bool(keys)}{json.dumps(key, ensure_ascii=False)}: ")
            self._out.begin_argument()
            keys.add(key)
            own = shape.members.get(key, _UNDECLARED)
            end = ValueEnd(self._text, self._syntax, self._call, key, is_awaited)
            yield from self._value(_as_stated(own, fields), end)

    def _next_start(self) -> Waits[dict[str, str] | None]:
        text = self._text
        place = text.place()
        yield from text.spaces()
        # GLM sometimes ends an argument that it never began.
        while not self._syntax.nests and (yield from text.take_marker(self._end)) is not None:
            place = text.place()
            yield from text.spaces()
        if (fields := (yield from text.take_marker(*self._starts))) is None:
            text.go_back(place)
        return fields

    def _value(self, shape: ValueShape, end: ValueEnd) -> Waits[None]:
        """With its end marker."""
        text = self._text
        yield from text.take(self._after_start)
        place = text.place()
        yield from text.few_spaces()
        is_nested = self._syntax.nests and (yield from text.sees_marker(*self._starts))
        is_json = "string" not in shape.types and (yield from text.peek()) in ("{", "[")
        if is_nested and not shape.is_enforced:
            yield from self._nested(shape, is_nested["key"], end)
        elif is_json or (shape.is_enforced and not shape.is_text):
            yield from ObjectReader(text, self._write).value()
        else:
            text.go_back(place)
            yield from self._unquoted(shape, end)
            return
        yield from text.spaces()
        yield from text.take_marker(self._end)

    def _nested(self, shape: ValueShape, first_key: str, end: ValueEnd) -> Waits[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH // 2:
            raise MalformedCall
        if first_key == "item" and "array" in shape.types:
            self._write("[")
            separator = ""
            while (yield from self._next_start()):
                self._write(separator)
                yield from self._value(shape.items or _UNDECLARED, end)
                separator = ", "
            self._write("]")
        else:
            yield from self.members(shape)
            self._write("}")
        self._depth -= 1

    def _unquoted(self, shape: ValueShape, end: ValueEnd) -> Waits[None]:
        """Text is written as it comes. Any other value is held, since its type is not yet clear."""
        text = self._text
        is_cdata = self._syntax.cdata and (yield from text.take(_CDATA))
        before_end = _END_CDATA if is_cdata else self._before_end
        held: list[str] | None = []
        while not (yield from end.take(before_end)):
            if not (yield from text.peek()):
                raise MalformedCall  # perhaps in the middle of a file, so it is not completed
            part = text.arrived(self._plain)
            if held is None:
                self._write(escaped(part))
                continue
            held.append(part)
            if (shape.is_text or is_cdata) and not _may_be_null("".join(held), shape):
                self._write(f'"{escaped("".join(held))}')
                held = None
        self._write('"' if held is None else self._typed("".join(held), shape))

    def _typed(self, written: str, shape: ValueShape) -> str:
        as_text = f'"{escaped(written)}"'
        if shape.is_text:
            return "null" if "null" in shape.types and written in ("null", "None") else as_text
        if not written.strip() and "string" not in shape.types:
            empty = {"array": "[]", "object": "{}", "null": "null"}
            return next((text for kind, text in empty.items() if kind in shape.types), as_text)
        value = as_json(written)
        if value is None:
            return as_text
        kind = _TYPE_BY_FIRST.get(value[0], "number")
        if kind == "string" and kind not in shape.types:  # in needless quotes, perhaps
            return as_json(json.loads(value).encode(errors="replace").decode()) or value
        is_text = kind == "string" or kind not in shape.types
        return as_text if is_text and "string" in shape.types else value


def _as_stated(shape: ValueShape, fields: dict[str, str]) -> ValueShape:
    """Some markers say whether a value is a string. They decide where the schema allows either."""
    stated = fields.get("is_string") or fields.get("type")
    if not stated or shape.is_enforced:
        return shape
    types = shape.types & {"string"} if stated in ("true", "string") else shape.types - {"string"}
    return ValueShape(types, shape.members, shape.items) if types else shape


def _may_be_null(written: str, shape: ValueShape) -> bool:
    return "null" in shape.types and ("null".startswith(written) or "None".startswith(written))
