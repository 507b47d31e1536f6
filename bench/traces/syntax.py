"""Tells a trace's format from its first lines, and cuts each later line into fields."""

import csv
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, product
from typing import NamedTuple

from bench.traces.fields import TraceFields, read_count, read_hash_ids
from bench.traces.formats import (
    AzureFormat,
    BailianFormat,
    BurstGptFormat,
    MooncakeFormat,
    TraceFormat,
)
from bench.traces.trace import MAX_INPUT_TOKENS
from wire.keys import pages_for

_MOST_TITLE_LINES = 20  # above a table's header
_TABLES: tuple[type[TraceFormat], ...] = (AzureFormat, BurstGptFormat)
# "1,200" is left out, since it has two readings.
_DECIMAL_COMMA = re.compile(r"(?<=[0-9]),(?=([0-9]{1,2}|[0-9]{4,20})$)")


class TraceRecords(NamedTuple):
    format: TraceFormat
    records: Iterator[TraceFields]  # each has the format's needed fields


def open_records(first: str, lines: Iterator[str]) -> TraceRecords:
    """No line is empty. A ValueError is about the line that was taken last."""
    if first.lstrip().startswith(("{", "[", "```")):
        kind: type[TraceFormat] = BailianFormat if _is_bailian(first) else MooncakeFormat
        return TraceRecords(kind(), map(partial(_object, kind.NEEDED), chain([first], lines)))
    if first.startswith("version https://git-lfs"):
        raise ValueError("it is Git LFS's pointer to a trace, which `git lfs pull` fetches")
    for header in chain([first], islice(lines, _MOST_TITLE_LINES)):
        if header.lstrip().startswith("{"):
            raise ValueError("what is above it is not valid JSON; a trace has one object a line")
        for kind, delimiter in product(_TABLES, ",;\t|"):
            names = [_folded(name).strip('"') for name in header.split(delimiter)]
            missing = [name for name in kind.NEEDED if _folded(name) not in names]
            if not missing:
                return TraceRecords(kind(), _table(kind, names, delimiter, lines))
            if len(missing) == 1:
                raise ValueError(f"the header is like {kind.NAME}'s, but lacks {missing[0]}")
    columns = " or ".join(f"{kind.NAME}'s {', '.join(kind.NEEDED)}" for kind in _TABLES)
    raise ValueError(
        "no known format up to here; a trace has one JSON object a line, "
        f"or is a CSV file whose header has {columns}"
    )


def _is_bailian(line: str) -> bool:
    """One that was converted to Mooncake's blocks and milliseconds may have kept its chats' ids."""
    fields = _object(MooncakeFormat.NEEDED, line)
    if not set(BailianFormat.NEEDED) <= fields.keys():
        return False
    tokens = read_count(fields, "input_length", 1, MAX_INPUT_TOKENS)
    ids = len(read_hash_ids(fields))
    is_converted = ids == pages_for(tokens, MooncakeFormat.BLOCK_TOKENS)
    return not is_converted or ids >= tokens // BailianFormat.BLOCK_TOKENS


def _object(needed: tuple[str, ...], line: str) -> TraceFields:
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
    if missing := [name for name in needed if name not in fields]:
        raise ValueError(f"missing {', '.join(missing)}")
    return fields


def _table(
    kind: type[TraceFormat], names: list[str], delimiter: str, lines: Iterator[str]
) -> Iterator[TraceFields]:
    known = [name for name in (*kind.NEEDED, *kind.OPTIONAL) if _folded(name) in names]
    if twice := [name for name in known if names.count(_folded(name)) > 1]:
        raise ValueError(f"two columns are named {twice[0]}")
    places = {name: names.index(_folded(name)) for name in known}
    least_cells = max(places.values()) + 1
    for cells in _rows(lines, delimiter):
        if not "".join(cells).strip():
            continue
        if len(cells) != len(names) and (len(cells) < least_cells or any(cells[len(names) :])):
            raise ValueError(f"it has {len(cells)} cells, but the header has {len(names)}")
        fields = {
            name: _DECIMAL_COMMA.sub(".", cells[place]) if "," in cells[place] else cells[place]
            for name, place in places.items()
        }
        # Files that were joined repeat their header.
        if not fields[known[0]][:1].isalpha() or list(map(_folded, cells)) != names:
            yield fields


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    try:
        # Strictly, or a stray quote would take all later rows for one cell.
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    except csv.Error as error:
        raise ValueError(f"not valid CSV ({error}); look for a stray quote up to here") from None


def _folded(name: str) -> str:
    return name.replace(" ", "").replace("_", "").replace("-", "").lower()
