"""Writes a client's regex, choices or grammar as the right side of one rule of llguidance's Lark.

No text can end that rule early. Each function raises ValueError, and workers find the other faults.
"""

import re
from collections.abc import Sequence

from router.json_schema.patterns import respelled
from router.json_schema.work import work_of
from router.openai.gbnf import gbnf_as_lark

_MOST_CHEAP_WORK = 5000  # of a regex or choices, as `work_of` counts it

_IN_REGEX = re.compile(r"\\.?|/", re.DOTALL)
# \d would admit the digits of every script, which few clients could parse.
_RESPELLED = {"/": r"\/", "\\\n": r"\n", r"\d": "[0-9]"}
_PUNCTUATION = {code: rf"\x{code:02x}" for code in range(128) if not chr(code).isalnum()}

_BEGINS_AS_GBNF = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")
# As llguidance's lexer reads them. Inline JSON has no other strings or braces than these.
_LARK_TOKEN = re.compile(
    r"""(?:\#|//)[^\n]*+ | "(?:\\.|[^"\\\n])*+" | /(?:\\.|[^/\\])++/ | <[^<>\s]++>
      | (?P<option>temperature[ \t]*+=) | \w++ | [^"/<]""",
    re.VERBOSE,
)


def regex_rule(regex: str) -> str:
    """It must match the whole answer, with anchors or without."""
    (pattern, *look_aheads), is_exact = respelled(regex)
    if look_aheads or not is_exact:
        raise ValueError(r"Look-arounds, back-references and \b cannot be enforced")
    return _lexeme(_IN_REGEX.sub(_in_lark, pattern), work_of({"pattern": pattern}))


def choice_rule(choices: Sequence[str]) -> str:
    pattern = "|".join(choice.translate(_PUNCTUATION) for choice in choices)
    return _lexeme(pattern, work_of({"enum": list(choices)}))


def grammar_rule(grammar: str) -> str:
    """Takes GBNF or Lark."""
    if _BEGINS_AS_GBNF.match(grammar):
        return _nested(gbnf_as_lark(grammar))
    _check_is_enclosable(grammar)
    return _nested(grammar)


def _nested(lark: str) -> str:
    """Workers try a nested grammar out, under limits, before they compile it."""
    return f"%lark {{\n{lark}\n}}"


def _lexeme(pattern: str, work: float) -> str:
    lexeme = f"/{pattern}/" if pattern else '""'
    return lexeme if work <= _MOST_CHEAP_WORK else _nested(f"start: {lexeme}")


def _in_lark(match: re.Match[str]) -> str:
    if match[0] == "\\":
        raise ValueError("The regex ends in a lone backslash")
    return _RESPELLED.get(match[0], match[0])


def _check_is_enclosable(lark: str) -> None:
    at = depth = 0
    while at < len(lark):
        match = _LARK_TOKEN.match(lark, at)
        if not match or (depth := depth + (match[0] == "{") - (match[0] == "}")) < 0:
            line = lark.count("\n", 0, at) + 1
            raise ValueError(f"Line {line} is not Lark from {lark[at : at + 20]!r} on")
        if match["option"]:
            raise ValueError("A rule cannot have a temperature of its own")
        at = match.end()
    if depth:
        raise ValueError("The grammar has a { that is never closed")
