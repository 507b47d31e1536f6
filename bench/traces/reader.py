"""Reads traces in Mooncake's format: a JSON object for each request, one a line."""

import io
import json
import re
import reprlib
from pathlib import Path
from typing import Any

from bench.traces.trace import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS, Trace, TraceRow
from router.tenants.tenant import DEFAULT_TENANT
from wire.errors import StartupError
from wire.keys import pages_for

BLOCK_TOKENS = 512
MAX_TRACE_BYTES = 256 << 20
MAX_TIMESTAMP_MS = 10**13  # leaves room for Unix time
MAX_SPAN_DAYS = 366
MAX_TENANT_CHARS = 256
_FINISH_REASONS = {"tool_calls": "tool_calls", "tool_use": "tool_calls", "length": "length"}
_EXACT_FLOATS = 2**53  # past it, two ids may have been rounded to one
# What pasting, or joining files, leaves behind. No field that we read can hold one.
_ODD_SPACES = re.compile("[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]")
_NUMERAL = re.compile(r"-?[0-9]{1,40}(?P<fraction>\.[0-9]{1,2}|\.[0-9]{4,20})?")


def read_trace(file: Path) -> Trace:
    rows = {}
    for number, line in enumerate(io.StringIO(_read_text(file), newline=None), start=1):
        try:
            if line.strip():
                rows[number] = _parse_row(line.rstrip())
        except ValueError as error:
            raise StartupError(f"{file}, line {number}: {error}") from None
    if not rows:
        raise StartupError(f"{file} is empty: it holds no requests")
    lines = sorted(rows, key=rows.__getitem__)
    if rows[lines[-1]].timestamp_ms - rows[lines[0]].timestamp_ms > MAX_SPAN_DAYS * 86_400_000:
        raise StartupError(
            f"{file}, line {lines[-1]}: timestamp is over {MAX_SPAN_DAYS} days after that of "
            f"line {lines[0]}; timestamps are milliseconds"
        )
    return Trace([rows[number] for number in lines], BLOCK_TOKENS)


def _read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_TRACE_BYTES + 1)
        if len(content) > MAX_TRACE_BYTES:
            raise StartupError(f"{file} is over {MAX_TRACE_BYTES >> 20} MiB, too large for a trace")
        return _ODD_SPACES.sub(" ", content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(
            f"{file}, line {number}: not UTF-8 text; unpack the file, or save it as UTF-8"
        ) from None


def _parse_row(line: str) -> TraceRow:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if line.strip() == "[":
            cause = "it opens an array, which `jq -c '.[]'` turns into lines"
        elif line.startswith("```"):
            cause = "it is a Markdown fence"
        raise ValueError(f"not valid JSON ({cause}); a trace has one object a line") from None
    except (RecursionError, ValueError):
        raise ValueError("its JSON is nested too deeply, or has an endless number") from None
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object; a trace has one object a line")
    needed = ("timestamp", "input_length", "output_length", "hash_ids")
    if missing := [name for name in needed if name not in fields]:
        raise ValueError(f"missing {', '.join(missing)}")

    timestamp_ms = _number(fields, "timestamp", -MAX_TIMESTAMP_MS, MAX_TIMESTAMP_MS)
    input_tokens = _count(fields, "input_length", 1, MAX_INPUT_TOKENS)
    # A prefill always draws a token, even for a client that left before reading it.
    output_tokens = max(1, _count(fields, "output_length", 0, MAX_OUTPUT_TOKENS))
    hash_ids = _ids(fields["hash_ids"])
    if len(hash_ids) != (blocks := pages_for(input_tokens, BLOCK_TOKENS)):
        raise ValueError(
            f"hash_ids has {len(hash_ids)} ids, but an input_length of {input_tokens} needs "
            f"{blocks}, one for each block of {BLOCK_TOKENS} tokens"
        )
    names = _name(fields, "tenant") or DEFAULT_TENANT.name, _name(fields, "session_id")
    finish_reason = _FINISH_REASONS.get(_name(fields, "finish_reason").lower(), "stop")
    return TraceRow(timestamp_ms, hash_ids, input_tokens, output_tokens, *names, finish_reason)


def _name(fields: dict[str, Any], field: str) -> str:
    """Anonymised traces number their tenants, and a converter from CSV leaves "" for none."""
    written = fields.get(field)
    if type(written) is float and written.is_integer():
        written = int(written)
    name = "" if written is None else str(written).strip()
    is_name = len(name) <= MAX_TENANT_CHARS and name.isprintable()
    if not is_name or (name and type(written) not in (str, int)):
        raise ValueError(f"{field} is {reprlib.repr(written)}, but should be a name or an integer")
    return name


def _ids(written: Any) -> list[int]:
    if isinstance(written, list) and set(map(type, written)) <= {int}:
        return written
    ids: list[Any] = list(map(_unquote, written)) if isinstance(written, list) else [None]
    if not all(type(one) is int or (type(one) is float and one.is_integer()) for one in ids):
        raise ValueError(f"hash_ids is {reprlib.repr(written)}, but should be a list of integers")
    if rounded := [one for one in ids if type(one) is float and abs(one) >= _EXACT_FLOATS]:
        raise ValueError(f"hash_ids has {rounded[0]}, which has lost digits; write ids as integers")
    return list(map(int, ids))


def _unquote(value: Any) -> Any:
    """Converters from CSV quote numbers. "1.200" stays text, since it has two readings."""
    if isinstance(value, str) and (numeral := _NUMERAL.fullmatch(value.strip())):
        return float(value) if numeral["fraction"] else int(value)
    return value


def _number(fields: dict[str, Any], name: str, least: int, most: int) -> float:
    value: float = _unquote(fields[name])
    if type(value) not in (int, float) or not least <= value <= most:
        raise ValueError(
            f"{name} is {reprlib.repr(value)}, but should be a number from {least:,} to {most:,}"
        )
    return value


def _count(fields: dict[str, Any], name: str, least: int, most: int) -> int:
    value = _number(fields, name, least, most)
    if value != int(value):
        raise ValueError(f"{name} is {value}, but should be a whole number")
    return int(value)
