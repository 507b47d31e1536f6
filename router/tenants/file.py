"""Reads the file that --tenants names.

Errors give lines and quote no value, since a key can slip into any place of the file.
"""

import contextlib
import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from router.tenants.tenant import Tenant
from wire.errors import StartupError
from wire.parsing.spelling import fold_choice, read_secret, respell_count
from wire.parsing.yaml_text import NULL_TAG, parse_yaml, read_text, scalar_text

MIN_WEIGHT, MAX_WEIGHT = 0.001, 1_000_000
_LIMITS = ("max_concurrent_requests", "max_queued_requests", "tokens_per_minute")
_FIELDS = ("name", "keys", "weight", "cache_secret", *_LIMITS)
# A name is a metric's label and a word of a log line.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_DECIMAL = re.compile(r"\+?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?", re.I)
_COUNT = re.compile(r"\+?[0-9](_?[0-9]){0,14}")
_VARIABLE = re.compile(r"\$(\{.*\}|\(.*\)|[A-Z_]+)")
_SHAPE = "a list of entries, each with `- name: NAME` and, below it, `keys: [KEY]`"


@dataclass(frozen=True, slots=True)
class TenantEntry:
    tenant: Tenant
    keys: tuple[str, ...] = field(repr=False)
    cache_secret: str | None = field(repr=False)
    # For errors. They are left out of comparisons, so that the file's layout does not count.
    name_line: int = field(compare=False)
    secret_lines: Mapping[str, int] = field(compare=False, repr=False)  # by key or cache_secret

    @property
    def cache_secrets(self) -> tuple[str, ...]:
        """All that its pages are salted with."""
        return (self.cache_secret,) if self.cache_secret else self.keys


def read_tenants(path: str | Path) -> list[TenantEntry]:
    """Raises StartupError with the file, the line and the cause."""
    return parse_tenants(read_tenants_text(Path(path)), Path(path))


def read_tenants_text(file: Path) -> str:
    # A pipe gives its text only once, and opening one can block for ever.
    with contextlib.suppress(OSError):  # reading it will name the cause
        if file.is_fifo():
            raise StartupError(f"{file} is a pipe, which cannot be reloaded; save it as a file")
    return read_text(file)


def parse_tenants(text: str, file: Path) -> list[TenantEntry]:
    root = parse_yaml(text, file)
    try:
        entries = [_entry(node) for node in _entry_nodes(root)]
        _check_distinct(entries)
    except StartupError as error:
        raise StartupError(f"{file}, {error}") from None
    return entries


def _entry_nodes(root: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(root, yaml.MappingNode):
        if any(_field_name(key) in _FIELDS for key, _ in root.value):
            line = next(_line(key) for key, _ in root.value if _field_name(key) in _FIELDS)
            raise StartupError(f"line {line}: a field is outside any entry; write {_SHAPE}")
        root = _fields(root, ["tenants"]).get("tenants")
    if root is None or root.tag == NULL_TAG or root.value == []:
        line = _line(root) if root else 1
        raise StartupError(f"line {line}: it lists no tenants, and needs at least one")
    if not isinstance(root, yaml.SequenceNode):
        raise StartupError(f"line {_line(root)}: the tenants must be {_SHAPE}")
    return list(root.value)


def _entry(node: yaml.Node) -> TenantEntry:
    if not isinstance(node, yaml.MappingNode):
        raise StartupError(f"line {_line(node)}: the tenants must be {_SHAPE}")
    fields = _fields(node, _FIELDS)
    for required in ("name", "keys"):
        if required not in fields:
            raise StartupError(f"line {_line(node)}: this tenant has no {required}")
    key_lines = _key_lines(fields["keys"])
    secret_lines, cache_secret = dict(key_lines), None
    if secret_node := fields.get("cache_secret"):
        cache_secret = _secret(secret_node, "cache_secret")
        secret_lines.setdefault(cache_secret, _line(secret_node))
    tenant = Tenant(
        _name(fields["name"]),
        _weight(fields.get("weight")),
        **{name: _limit(fields.get(name), name) for name in _LIMITS},
    )
    return TenantEntry(tenant, tuple(key_lines), cache_secret, _line(fields["name"]), secret_lines)


def _fields(mapping: yaml.MappingNode, known: Collection[str]) -> dict[str, yaml.Node]:
    fields: dict[str, yaml.Node] = {}
    for key, value in mapping.value:
        name = _field_name(key)
        if name not in known:
            raise StartupError(f"line {_line(key)}: {_unknown(key, known)}")
        if name in fields:
            hint = "; each tenant begins with `- `" if name == "name" else ""
            raise StartupError(f"line {_line(key)}: {name} is set twice{hint}")
        fields[name] = value
    return fields


def _field_name(key: yaml.Node) -> str:
    return fold_choice(key.value).replace("-", "_") if isinstance(key, yaml.ScalarNode) else ""


def _unknown(key: yaml.Node, known: Collection[str]) -> str:
    name = _field_name(key)
    if name == "<<":
        return "YAML's merge key is not supported; write the fields out"
    if ":" in name:
        return "a field needs a space after its colon"
    if name == "limits":
        return f"unknown field; write {', '.join(_LIMITS)} in the tenant's entry itself"
    if not name.isascii():
        return "a field's name has curly quotes, or another character outside ASCII"
    if guesses := difflib.get_close_matches(name, known, n=1):
        return f"unknown field; did you mean {guesses[0]}?"
    return f"unknown field; here it can be {', '.join(known)}"


def _name(node: yaml.Node) -> str:
    name = _text(node, "name")
    if not _NAME.fullmatch(name):
        raise StartupError(
            f"line {_line(node)}: name must be 1 to 64 ASCII letters, digits and . _ @ -, "
            "and begin with a letter or a digit"
        )
    return name


def _key_lines(node: yaml.Node) -> dict[str, int]:
    if node.tag == NULL_TAG or node.value == []:
        raise StartupError(f"line {_line(node)}: keys is empty, and a tenant needs at least one")
    if isinstance(node, yaml.ScalarNode) and _is_unspaced_item(node):
        raise StartupError(f"line {_line(node)}: a list's dash needs a space after it")
    lines: dict[str, int] = {}
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if "," in _text(item, "a key"):
            raise StartupError(f"line {_line(item)}: a key holds a comma; write several as [A, B]")
        key = _secret(item, "a key")
        if key in lines:
            raise StartupError(f"line {_line(item)}: a key repeats one on line {lines[key]}")
        lines[key] = _line(item)
    return lines


def _is_unspaced_item(node: yaml.ScalarNode) -> bool:
    """YAML reads `-KEY` on a line of its own as a key that begins with a dash."""
    mark = node.start_mark
    text, start = mark.buffer or "", mark.pointer or 0
    return text[start - mark.column : start + 1].lstrip() == "-"


def _secret(node: yaml.Node, what: str) -> str:
    source, text = f"line {_line(node)}: {what}", _text(node, what)
    if not text:
        raise StartupError(f"{source} is empty; put it in quotes if it begins with #, ! or &")
    if _VARIABLE.fullmatch(text):  # anyone could guess it
        raise StartupError(f"{source} names a variable, but none is expanded; write its value")
    return read_secret(text, source)


def _weight(node: yaml.Node | None) -> float:
    if node is None or not (text := _text(node, "weight")):
        return 1.0
    if not (_DECIMAL.fullmatch(text) and MIN_WEIGHT <= float(text) <= MAX_WEIGHT):
        raise StartupError(
            f"line {_line(node)}: weight must be a number from {MIN_WEIGHT} to {MAX_WEIGHT}, "
            "like 2 or 0.5"
        )
    return float(text)


def _limit(node: yaml.Node | None, name: str) -> int | None:
    if node is None or not (text := respell_count(_text(node, name))):
        return None
    if not (_COUNT.fullmatch(text) and int(text) > 0):
        raise StartupError(
            f"line {_line(node)}: {name} must be a whole number above 0, in at most 15 digits "
            "with no comma or unit; leave it out for no limit"
        )
    return int(text)


def _check_distinct(entries: list[TenantEntry]) -> None:
    name_lines: dict[str, int] = {}
    key_lines: dict[str, int] = {}
    salt_lines: dict[str, int] = {}
    secrets = {secret for entry in entries for secret in entry.secret_lines}
    for entry in entries:
        if entry.tenant.name in secrets:
            raise StartupError(
                f"line {entry.name_line}: name is also a key or a cache_secret, "
                "which metrics and logs would then show"
            )
        _claim(name_lines, entry.tenant.name, entry.name_line, "name repeats the one on line {}")
        for key in entry.keys:
            cause = "a key is also another tenant's, on line {}"
            _claim(key_lines, key, entry.secret_lines[key], cause)
        for secret in entry.cache_secrets:
            cause = "this tenant would share a cache with the one on line {}; change a cache_secret"
            _claim(salt_lines, secret, entry.secret_lines[secret], cause)


def _claim(lines: dict[str, int], value: str, line: int, cause: str) -> None:
    if value in lines:
        raise StartupError(f"line {line}: {cause.format(lines[value])}")
    lines[value] = line


def _text(node: yaml.Node, what: str) -> str:
    return scalar_text(node, f"line {_line(node)}: {what}")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
