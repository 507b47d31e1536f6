"""Parses YAML as people save and paste it. No error quotes the file, which may hold secrets."""

import json
import re
from pathlib import Path

import yaml

from wire.errors import StartupError

MAX_CONFIG_BYTES = 1 << 20
NULL_TAG = "tag:yaml.org,2002:null"
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_WIDE = "\xa0\u2000-\u200a\u202f\u205f\u3000"  # spaces that YAML takes for letters
_GAP = f"[ \t{_WIDE}]"
# Only where they lay the file out, so a name keeps those within it. A tab has no known width.
_LAYOUT = re.compile(
    rf"^[ {_WIDE}]+|(?<=[:,\[{{-]){_GAP}+|(?<!{_GAP}){_GAP}++(?=[#:,\]}}\r]|$)", re.MULTILINE
)
# An alias needs a name, so this is the wildcard.
_BARE_STAR = re.compile(r"^([^#'\"\n]*(?:[:,-] +|\[ *))\*(?= *(?:[#,\]\r]|$))", re.MULTILINE)
_NO_SEPARATOR = re.compile(r"[\w-]+ *(:\S|[=\uff1a])|[\w-]+ +[^\s:#][^:]*$")
_NO_SPACE = re.compile(r"[ -]*[A-Za-z_][A-Za-z_-]*(:\S|\uff1a| *= *[^=\s])")  # at any depth
_QUOTED = re.compile(r""" (?!'[:,\]}]')('.*'|".*")""")  # but for the punctuation that it expected


def parse_yaml(text: str, file: Path) -> yaml.Node | None:
    text = _INVISIBLE.sub("", text)
    if text.lstrip().startswith(("{", "[")):  # as in JSON, where indentation means nothing
        text = text.replace("\t", " ")
    text = _BARE_STAR.sub(r"\1'*'", _LAYOUT.sub(lambda gap: " " * len(gap[0]), text))
    loader = None
    try:
        loader = yaml.SafeLoader(text)
        return loader.get_single_node()
    except (yaml.YAMLError, RecursionError) as error:
        cause = _cause(error, text)
    except (ValueError, OverflowError):  # PyYAML lets them through for an escape like \Uffffffff
        cause = f"line {loader.line + 1 if loader else 1} has a number that is out of range"
    raise StartupError(f"{file} is not valid YAML: {cause}")


def scalar_text(node: yaml.Node, source: str) -> str:
    """The text as it was typed, so that 0123 and `no` survive. A null is empty."""
    if not isinstance(node, yaml.ScalarNode):
        raise StartupError(f"{source} takes a single value")
    if node.style is None and node.value.startswith(tuple(_CURLY_QUOTES)):
        raise StartupError(f"{source} has curly quotes; write straight ones, or none")
    return "" if node.tag == NULL_TAG else str(node.value).strip()


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise StartupError(f"{file} is over {MAX_CONFIG_BYTES} bytes, too large for a config")
        return content.decode(json.detect_encoding(content))  # YAML has the same encodings
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{file}, line {number}: not UTF-8 text; save it as UTF-8") from None


def _cause(error: Exception, text: str) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        number = text.count("\n", 0, error.position) + 1
        return f"line {number} has a control character"
    if not isinstance(error, yaml.MarkedYAMLError):
        return "it is nested too deeply"
    # PyYAML reads on from such a line, and blames a later one.
    before = text.splitlines()[: error.problem_mark.line + 1 if error.problem_mark else 0]
    for number, line in enumerate(before, start=1):
        if line.startswith("```"):
            return f"line {number} is a Markdown fence; remove it"
        if line.lstrip().startswith("//"):
            return f"line {number} is not a YAML comment, which begins with #"
        if number == len(before) and line.lstrip(" ").startswith("\t"):
            return f"line {number} is indented with a tab; use spaces"
        if _NO_SEPARATOR.match(line) or (number >= len(before) - 1 and _NO_SPACE.match(line)):
            return f"line {number} should be `key: value`, with a space after the colon"
    places = [
        f"{re.sub(_QUOTED, '', words)} at line {mark.line + 1}, column {mark.column + 1}"
        for words, mark in (
            (error.context, error.context_mark),
            (error.problem, error.problem_mark),
        )
        if words and mark
    ]
    return "; ".join(places)
