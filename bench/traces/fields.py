"""Reads one field of a trace's row. A ValueError says what is wrong with it."""

import math
import re
import reprlib
from datetime import UTC, datetime
from typing import Any

MAX_NAME_CHARS = 256
_MAX_TIME_S = 10**10  # leaves room for Unix time
_EXACT_FLOATS = 2**53  # past it, two ids may have been rounded to one
# "1.200" is left out, since it has two readings.
_NUMERAL = re.compile(r"-?[0-9]{1,40}(?P<fraction>\.[0-9]{1,2}|\.[0-9]{4,20})?")
_SCIENTIFIC = re.compile(r"[0-9](\.[0-9]{1,20})?[eE]\+?[0-9]{1,2}")
_SECONDS = re.compile(r"[0-9]{1,11}(\.[0-9]{1,20})?([eE]\+?[0-9]{1,2})?")

TraceFields = dict[str, Any]


def read_name(fields: TraceFields, field: str) -> str:
    """Anonymised traces number what they name, and a converter leaves "" or NaN for none."""
    written = fields.get(field)
    if type(written) is float and math.isnan(written):
        return ""
    if type(written) is float and written.is_integer():
        written = int(written)
    name = "" if written is None else str(written).strip()
    is_name = len(name) <= MAX_NAME_CHARS and name.isprintable()
    if not is_name or (name and type(written) not in (str, int)):
        raise ValueError(f"{field} is {reprlib.repr(written)}, but should be a name or an integer")
    return name


def read_hash_ids(fields: TraceFields) -> list[int]:
    written = fields["hash_ids"]
    if isinstance(written, list) and set(map(type, written)) <= {int}:
        return written
    ids: list[Any] = list(map(_unquote, written)) if isinstance(written, list) else [None]
    if not all(type(one) is int or (type(one) is float and one.is_integer()) for one in ids):
        raise ValueError(f"hash_ids is {reprlib.repr(written)}, but should be a list of integers")
    if rounded := [one for one in ids if type(one) is float and abs(one) >= _EXACT_FLOATS]:
        raise ValueError(f"hash_ids has {rounded[0]}, which has lost digits; write ids as integers")
    return list(map(int, ids))


def read_count(fields: TraceFields, field: str, least: int, most: int) -> int:
    value = _unquote(fields[field])
    if isinstance(value, str) and _SCIENTIFIC.fullmatch(value):
        value = float(value)
    value = _bounded(field, value, least, most)
    if value != int(value):
        raise ValueError(f"{field} is {value}, but should be a whole number")
    return int(value)


def read_milliseconds(fields: TraceFields, field: str) -> float:
    return _bounded(field, _unquote(fields[field]), -_MAX_TIME_S * 1000, _MAX_TIME_S * 1000)


def read_seconds(fields: TraceFields, field: str) -> float:
    """Here 1.200 has one reading, since times in seconds are often written to the millisecond."""
    value = fields[field]
    if isinstance(value, str) and _SECONDS.fullmatch(value.strip()):
        value = float(value)
    return _bounded(field, value, 0, _MAX_TIME_S)


def read_date_ms(fields: TraceFields, field: str) -> float:
    """Without a zone it is in UTC, so that this machine's summer time moves no request."""
    try:
        moment = datetime.fromisoformat(fields[field].strip())
    except ValueError:
        raise ValueError(
            f"{field} is {reprlib.repr(fields[field])}, but should be like 2024-01-31 23:59:59.25"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() * 1000


def _unquote(value: Any) -> Any:
    if isinstance(value, str) and (numeral := _NUMERAL.fullmatch(value.strip())):
        return float(value) if numeral["fraction"] else int(value)
    return value


def _bounded(field: str, value: float, least: int, most: int) -> float:
    if type(value) not in (int, float) or not least <= value <= most:
        raise ValueError(
            f"{field} is {reprlib.repr(value)}, but should be a number from {least:,} to {most:,}"
        )
    return value
