"""Respells a JavaScript or Python pattern for llguidance, which takes Rust's, less assertions."""

import re
from typing import NamedTuple

_TOKEN = re.compile(
    r"""\\[pPux]\{[^{}]*\} | \\k<\w+> | \\c[A-Za-z] | \\[1-9]\d* | \\.
      | \[\^\](?![^\[]*\]) | \[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]?
      | \(\?P=\w+\) | \(\?<?[=!] | \(\?P?<\w+> | \(\?[a-zA-Z-]*[:)>]
      | (?:[*+?]|\{\d++,?\d*+\}|\{,\d+\})\?? | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(r"\\[pPux]\{[^{}]*\}|\\c[A-Za-z]|\\.|\[:\w+:\]|.", re.DOTALL)
_SURROGATE_PAIR = re.compile(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<|\(\?P=")
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_RESPELLED = {r"\0": r"\x00", r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{", "[^]": "(?s:.)"}

# What zod's email and pydantic's Decimal rule out at the start, and the patterns for the rest.
_COMPLEMENTS = {
    r"\.": r"^(?:[^.](?s:.*))?$",
    r".*\.\.": r"^(?:\.?[^.])*\.?$",
    "^[-+.]*$": "[^-+.]",
}
# zod's duration, whose look-aheads only demand some component after the P and the T.
_SECONDS = r"\d+(?:[.,]\d+)?S"
_TIME = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_EQUIVALENTS = {
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (  # noqa: E501
        rf"^P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_TIME})?|{_TIME})$"
    )
}

# One step through a run of optional parts takes quadratic time and memory before any of
# llguidance's limits is checked, and a trial cannot find that, since the run may begin at any
# token. So many take about a quarter of a second at worst.
MAX_REGEX_PARTS = 2000
# A group counts even without a quantifier, since one of its alternatives may be empty.
_PART = re.compile(r"\\.|\(\?|(\)?[*+?{]|\))", re.DOTALL)


def parts_of(regex: str) -> int:
    return sum(map(bool, _PART.findall(regex)))


class Respelled(NamedTuple):
    patterns: list[str]  # whatever matches the original matches all of these
    is_exact: bool  # and nothing else does


def respelled(pattern: str) -> Respelled:
    pattern = _SURROGATE_PAIR.sub(_joined, _EQUIVALENTS.get(pattern, pattern))
    tokens = _TOKEN.findall(pattern)
    kept: list[str] = []
    others: list[str] = []
    is_exact, depth, has_branches = True, 0, False
    look: list[str] = []  # the look-around that is being read
    look_depth = 0
    for token in tokens:
        depth += _nesting(token)
        if look or token in _LOOKS:
            look_depth = look_depth if look else depth
            look.append(token)
            if depth < look_depth:
                other = _as_own_pattern(look) if kept == ["^"] else None
                others += [other] if other else []
                is_exact &= other is not None
                kept += [] if kept == ["^"] else ["(?:)"]
                look = []
        elif token in (r"\b", r"\B") or _BACK_REFERENCE.match(token):
            kept.append("(?:)" if token in (r"\b", r"\B") else "(?s:.*)")
            is_exact = False
        else:
            has_branches |= token == "|" and depth == 0
            kept.append(_respelled_token(token))
    if look:  # it is never closed, as llguidance will say
        return Respelled([pattern], True)
    if has_branches and others:  # they bind only the first branch
        others, is_exact = [], False
    return Respelled(["".join(kept), *others], is_exact)


def repetitions(pattern: str) -> int:
    """Roughly, its atoms when every counted repetition is written out. It saturates."""
    sums, last = [0], 0
    for token in _TOKEN.findall(pattern):
        if (nesting := _nesting(token)) > 0:
            sums.append(0)
        elif token[0] == "{" and (counts := re.findall(r"\d+", token)):
            sums[-1] += last * max(int(counts[-1][:10]) - 1, 0)
            last = sums[-1]
        else:
            last = sums.pop() if nesting and len(sums) > 1 else 1
            sums[-1] += last
        sums[-1] = min(sums[-1], 1 << 40)
    return sum(sums)


def _nesting(token: str) -> int:
    return (token[0] == "(" and token[-1] != ")") - (token == ")")


def _as_own_pattern(look: list[str]) -> str | None:
    """A look-ahead at the very start is one more pattern for the whole string."""
    inside = look[1:-1]
    if look[0] == "(?!":
        return _COMPLEMENTS.get("".join(inside))
    if look[0] != "(?=" or any(token in _LOOKS for token in inside):
        return None
    end = inside.pop() if inside[-1:] == ["$"] and "|" not in inside else ""
    own = respelled(f"^(?:{''.join(inside)}){end}")
    return own.patterns[0] if own.is_exact and "$" not in inside else None


def _respelled_token(token: str) -> str:
    if token in _RESPELLED:
        return _RESPELLED[token]
    if token[0] == "[" and token[-1] == "]":
        start = 2 if token[1] == "^" else 1
        return f"{token[:start]}{''.join(map(_member, _IN_CLASS.findall(token[start:-1])))}]"
    if token.startswith("{,"):
        return "{0" + token[1:]
    if token.startswith(("(?<", "(?P<", "(?>")):
        return "(?:"
    return _escape(token) if token[0] == "\\" else token


def _member(token: str) -> str:
    if token in ("[", "&", "~"):  # Rust has classes within classes, and operators for them
        return "\\" + token
    return {r"\b": r"\x08", r"\0": r"\x00"}.get(token) or _escape(token)


def _escape(token: str) -> str:
    if token.startswith(r"\c") and len(token) == 3:
        return rf"\x{ord(token[2]) % 32:02x}"
    is_needless = len(token) == 2 and (token[1] in "<>" or not token.isascii())
    return token[1] if is_needless else token


def _joined(pair: re.Match[str]) -> str:
    return bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
