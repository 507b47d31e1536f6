"""Translates GBNF, the EBNF of llama.cpp and XGrammar, into llguidance's Lark.

llguidance's own translator misreads escapes, takes quadratic time, and splits even a regular
grammar into lexemes, which never give a character back.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator

from router.json_schema.patterns import parts_of
from router.openai.lexemes import MAX_LEXEME_PARTS, written_out

_NAME = r"[A-Za-z0-9_-]++"
_TOKEN = re.compile(
    rf"""(?P<skipped>\s++|\#[^\n]*+) | (?P<head>{_NAME})\s*+::= | (?P<name>{_NAME})
      | "(?P<literal>(?:\\.|[^"\\])*+)" | \[(?P<members>(?:\\.|[^\]\\])*+)\] | (?P<dot>\.)
      | (?P<count>[*+?]|\{{\s*+[0-9]++\s*+(?:,\s*+[0-9]*+\s*+)?\}}) | (?P<operator>[()|])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_ROOT = "root"

_Token = tuple[str, str]  # its kind and its text


def gbnf_as_lark(gbnf: str) -> str:
    """Raises ValueError. A small rule without recursion becomes one lexeme, which is faster."""
    rules = _rules_of(gbnf)
    lexemes = _lexemes_among(rules)
    # Lark tells lexemes from rules by the case of their names.
    names = {name: f"R{at}" if name in lexemes else f"r{at}" for at, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(_spelled(body, names))}" for name, body in rules.items()]
    return "\n".join([f"start: {names[_ROOT]}", *lines])


def _rules_of(gbnf: str) -> dict[str, list[_Token]]:
    rules: dict[str, list[_Token]] = {}
    body: list[_Token] | None = None
    at = 0
    while at < len(gbnf):
        match = _TOKEN.match(gbnf, at)
        if not match or (body is None and match.lastgroup not in ("skipped", "head")):
            line = gbnf.count("\n", 0, at) + 1
            raise ValueError(f"Line {line} is not GBNF from {gbnf[at : at + 20]!r} on")
        kind, at = str(match.lastgroup), match.end()
        if kind == "head":
            if match[kind] in rules:
                raise ValueError(f"The rule {match[kind]!r:.80} is defined twice")
            body = rules[match[kind]] = []
        elif body is not None and kind != "skipped":
            body.append((kind, match[kind]))
    if _ROOT not in rules:
        raise ValueError(f"There is no rule named {_ROOT}")
    return rules


def _lexemes_among(rules: dict[str, list[_Token]]) -> set[str]:
    own_parts, uses = {}, {}
    for name, body in rules.items():
        uses[name] = Counter(text for kind, text in body if kind == "name")
        for other in uses[name]:
            if other not in rules:
                raise ValueError(f"The rule {other!r:.80} is not defined")
        syntax = "".join(text if kind in ("count", "operator") else "x" for kind, text in body)
        own_parts[name] = parts_of(syntax) + ("|" in syntax)
    parts = written_out(own_parts, uses)
    return {name for name, count in parts.items() if count <= MAX_LEXEME_PARTS}


def _spelled(body: list[_Token], names: dict[str, str]) -> Iterator[str]:
    is_empty = True  # the alternative so far
    for kind, text in body:
        is_operator = kind == "operator"
        if is_empty and is_operator and text != "(":
            yield '""'
        is_empty = is_operator and text != ")"
        if kind == "name":
            yield names[text]
        elif kind == "literal":
            yield json.dumps("".join(map(_character, _CHARACTER.findall(text))))
        elif kind == "members":
            yield _class(text)
        else:
            yield "/(?s:.)/" if kind == "dot" else "".join(text.split())
    if is_empty:
        yield '""'


def _class(members: str) -> str:
    if members == "^":
        return "/(?s:.)/"
    negation = "^" * members.startswith("^")
    written = _CHARACTER.findall(members, len(negation))
    spelled: list[str] = []
    free_at = 0  # the first that is not the end of a range
    for at, one in enumerate(written):
        if one == "-" and free_at < at < len(written) - 1:
            spelled.append("-")
            free_at = at + 2
        else:
            spelled.append(rf"\x{{{ord(_character(one)):x}}}")
    return f"/[{negation}{''.join(spelled)}]/"


def _character(written: str) -> str:
    if len(written) > 2 and (code := int(written[2:], 16)) <= 0x10FFFF:
        return chr(code)
    if len(written) == 1 or (len(written) == 2 and not written[1].isalnum()):
        return written[-1]
    if written[1:] not in _CONTROLS:
        raise ValueError(f"GBNF has no escape {written}")
    return _CONTROLS[written[1:]]
