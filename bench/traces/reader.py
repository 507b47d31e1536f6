"""Reads a trace of any format, or a window of one that is too large to hold."""

import io
import json
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.traces.blocks import find_block_rule, name_partial_blocks
from bench.traces.formats import TraceFormat
from bench.traces.syntax import open_records
from bench.traces.trace import Trace, TraceRow
from wire.errors import StartupError

# Of what is kept. A table's rows are short, so their number limits them first.
MAX_TRACE_BYTES = 256 << 20
MAX_TABLE_ROWS = 1_000_000
MAX_SPAN_DAYS = 366
# So many in a row end the reading. Fewer may be one conversation of a file that is not in order.
_ROWS_PAST_WINDOW = 100_000
_ROUNDING_S = 5e-7  # so that a row on the edge of a window is always on its later side
_TOO_LARGE = "too large for a trace; take a part of it with --trace-end, and --trace-start"
_NOT_TEXT = "not UTF-8 text; unpack the file, or save it as UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")
# What pasting, or joining files, leaves behind. No field that we read can hold one.
_ODD_SPACES = re.compile("[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]")


class TraceWindow(NamedTuple):
    """In seconds after the file's first row."""

    start_s: float = 0.0
    end_s: float = math.inf


WHOLE_FILE = TraceWindow()


class _TraceLines:
    """A file's lines that are not empty."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self.number = self.chars = 0  # up to the last that was taken
        encoding = json.detect_encoding(stream.peek(4))
        self._text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        for line in iter(partial(self._text.readline, MAX_TRACE_BYTES + 1), ""):
            self.number += 1
            self.chars += len(line)
            if len(line) > MAX_TRACE_BYTES:
                raise ValueError(f"the line is over {MAX_TRACE_BYTES >> 20} MiB")
            if not line.isascii():
                if _UNDECODED.search(line):
                    raise ValueError(_NOT_TEXT)
                line = _ODD_SPACES.sub(" ", line)
            if not line.isspace():
                yield line.rstrip("\n")


class _TraceExcerpt(NamedTuple):
    format: TraceFormat
    rows: dict[int, TraceRow]  # by line
    failed_requests: int


def read_trace(
    file: Path, window: TraceWindow = WHOLE_FILE, block_tokens: int | None = None
) -> Trace:
    kind, by_line, failed_requests = _read_file(file, window)
    lines = sorted(by_line, key=by_line.__getitem__)
    rows = [by_line[number] for number in lines]
    if rows[-1].timestamp_ms - rows[0].timestamp_ms > MAX_SPAN_DAYS * 86_400_000:
        raise StartupError(
            f"{file}, line {lines[-1]}: timestamp is over {MAX_SPAN_DAYS} days after that of "
            f"line {lines[0]}; timestamps are {kind.TIMES}"
        )
    notes = [] if kind.NAME == "Mooncake" else [f"in {kind.NAME}'s format"]
    if kind.BLOCK_TOKENS:
        try:
            rule = find_block_rule(by_line, kind.BLOCK_TOKENS, block_tokens)
        except ValueError as error:
            raise StartupError(f"{file}{error}") from None
        block_tokens = rule.tokens
        rows = rows if rule.names_partial else name_partial_blocks(rows, block_tokens)
        if block_tokens != kind.BLOCK_TOKENS:
            notes.append(f"with blocks of {block_tokens} tokens")
    elif block_tokens:
        raise StartupError(f"--trace-block-size does not apply to {file}, which has no hash_ids")
    elif any(row.session_id for row in rows):
        notes.append("with turns assumed to repeat their sessions' prompts")
    else:
        notes.append("with no shared prefixes")
    if failed_requests:
        notes.append(f"less {failed_requests:,} failed requests")
    return Trace(kind.linked(rows), block_tokens, tuple(notes))


def _read_file(file: Path, window: TraceWindow) -> _TraceExcerpt:
    try:
        if window == WHOLE_FILE and file.stat().st_size > MAX_TRACE_BYTES:
            raise StartupError(f"{file} is over {MAX_TRACE_BYTES >> 20} MiB, {_TOO_LARGE}")
        with file.open("rb") as stream:
            lines = _TraceLines(stream)
            return _read_rows(file, lines, window)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{file} is {_NOT_TEXT}") from None
    except ValueError as error:
        raise StartupError(f"{file}, line {lines.number}: {error}") from None


def _read_rows(file: Path, lines: _TraceLines, window: TraceWindow) -> _TraceExcerpt:
    texts = iter(lines)
    if (first := next(texts, None)) is None:
        raise StartupError(f"{file} is empty: it holds no requests")
    kind, records = open_records(first, texts)
    rows: dict[int, TraceRow] = {}
    is_part, origin_ms, latest_s = window != WHOLE_FILE, None, 0.0
    failed_requests = rows_past = kept_chars = read_chars = 0
    for fields in records:
        row_chars, read_chars = lines.chars - read_chars, lines.chars
        timestamp_ms = kind.timestamp_ms(fields)
        if is_part:
            origin_ms = timestamp_ms if origin_ms is None else origin_ms
            time_s = (timestamp_ms - origin_ms) / 1000 + _ROUNDING_S
            if time_s < 0:
                raise ValueError("it is earlier than the first row; sort the file to take a part")
            latest_s = max(latest_s, time_s)
            rows_past = rows_past + 1 if time_s >= window.end_s else 0
            if rows_past == _ROWS_PAST_WINDOW:
                break
            if not window.start_s <= time_s < window.end_s:
                continue
        if row := kind.row(fields, timestamp_ms):
            rows[lines.number] = row
        else:
            failed_requests += 1
        if (kept_chars := kept_chars + row_chars) > MAX_TRACE_BYTES:
            raise ValueError(
                f"the rows up to here are over {MAX_TRACE_BYTES >> 20} MiB, {_TOO_LARGE}"
            )
        if not kind.BLOCK_TOKENS and len(rows) > MAX_TABLE_ROWS:
            raise ValueError(f"the rows up to here are over {MAX_TABLE_ROWS:,}, {_TOO_LARGE}")
    if rows:
        return _TraceExcerpt(kind, rows, failed_requests)
    if failed_requests:
        raise StartupError(f"{file} holds no requests but failed ones, which have no tokens")
    if origin_ms is None:
        raise StartupError(f"{file} is empty: it holds no requests")
    last = f"; its last is at {latest_s:,.0f} s" if latest_s < window.start_s else ""
    raise StartupError(f"{file} holds no requests from --trace-start to --trace-end{last}")
