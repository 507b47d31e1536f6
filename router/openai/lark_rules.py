"""Writes a client's regex, choices or grammar as the right side of one rule of llguidance's Lark.

No text can end that rule early. Each function raises ValueError, and workers find the other faults.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from router.json_schema.patterns import MAX_REGEX_PARTS, parts_of, respelled
from router.json_schema.work import work_of
from router.openai.gbnf import gbnf_as_lark
from router.openai.lexemes import MAX_LEXEME_PARTS, written_out

_MOST_CHEAP_WORK = 5000  # of a regex or choices, as `work_of` counts it

_IN_REGEX = re.compile(r"\\.?|/", re.DOTALL)
# \d would admit the digits of every script, which few clients could parse.
_RESPELLED = {"/": r"\/", "\\\n": r"\n", r"\d": "[0-9]"}
_PUNCTUATION = {code: rf"\x{code:02x}" for code in range(128) if not chr(code).isalnum()}

_BEGINS_AS_GBNF = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")
# As llguidance's lexer reads them. Inline JSON has no other strings or braces than these.
_LARK_TOKEN = re.compile(
    r"""(?<![^\n{]) [ \t]*+ [?!]*+ (?P<head>[\w-]++) [ \t]*+ (?=(?P<options>\[)|[:.])
      | (?P<ignore>%ignore) | (?P<temperature>temperature[ \t]*+=)
      | (?P<terminal>_?[A-Z][_A-Z0-9-]*+) | [a-z][_a-z0-9-]*+
      | (?:\#|//)[^\n]*+ | "(?:\\.|[^"\\\n])*+" | (?P<regex>/(?:\\.|[^/\\])++/) | <[^<>\s]++>
      | (?P<part>\)?[*+?~]|[)\]]) | [^"/<]""",
    re.VERBOSE,
)


def regex_rule(regex: str) -> str:
    """It must match the whole answer, with anchors or without."""
    (pattern, *look_aheads), is_exact = respelled(regex)
    if look_aheads or not is_exact:
        raise ValueError(r"Look-arounds, back-references and \b cannot be enforced")
    _check_regex(pattern)
    return _lexeme(_IN_REGEX.sub(_in_lark, pattern), work_of({"pattern": pattern}))


def choice_rule(choices: Sequence[str]) -> str:
    pattern = "|".join(choice.translate(_PUNCTUATION) for choice in choices)
    return _lexeme(pattern, work_of({"enum": list(choices)}))


def grammar_rule(grammar: str) -> str:
    """Takes GBNF or Lark."""
    if _BEGINS_AS_GBNF.match(grammar):
        return _nested(gbnf_as_lark(grammar))
    _check_lexemes(_tokens_of(grammar))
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


def _check_regex(regex: str) -> None:
    if parts_of(regex) > MAX_REGEX_PARTS:
        raise ValueError(f"A regex may have at most {MAX_REGEX_PARTS} groups and quantifiers")


def _tokens_of(lark: str) -> Iterator[re.Match[str]]:
    """Their braces must balance, or the grammar could end the one that encloses it."""
    at = depth = 0
    while at < len(lark):
        token = _LARK_TOKEN.match(lark, at)
        if not token or (depth := depth + (token[0] == "{") - (token[0] == "}")) < 0:
            line = lark.count("\n", 0, at) + 1
            raise ValueError(f"Line {line} is not Lark from {lark[at : at + 20]!r} on")
        if token["temperature"]:
            raise ValueError("A rule cannot have a temperature of its own")
        yield token
        at = token.end()
    if depth:
        raise ValueError("The grammar has a { that is never closed")


def _check_lexemes(tokens: Iterator[re.Match[str]]) -> None:
    own_parts: Counter[str] = Counter()
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    lexeme, has_alternatives = None, False  # of the definition that is being read
    has_schema = False
    for token in tokens:
        has_schema |= token.string.startswith("%json", token.start())
        if token["regex"]:
            _check_regex(token[0])
        elif has_schema and token[0].startswith('"'):  # it may be a pattern
            _check_regex(json.loads(token[0].removesuffix("i")))
        if head := token["head"] or token["ignore"]:
            is_lexeme = head.isupper() or token["options"] or token["ignore"]
            lexeme = head if is_lexeme else None
            has_alternatives = False
        elif lexeme:
            own_parts[lexeme] += bool(token["part"]) or token[0] == "{"
            own_parts[lexeme] += token[0] == "|" and not has_alternatives
            has_alternatives |= token[0] == "|"
            if token["regex"]:
                own_parts[lexeme] += parts_of(token[0]) + ("|" in token[0])
            elif token["terminal"]:
                uses[lexeme][token[0]] += 1
    parts = written_out(own_parts, uses)
    for name in own_parts:
        if name not in parts:
            raise ValueError(f"The terminal {name!r:.80} leads to recursion, as only a rule may")
        if parts[name] > MAX_LEXEME_PARTS:
            limit = f"{MAX_LEXEME_PARTS} groups and quantifiers"
            raise ValueError(f"Written out, the terminal {name!r:.80} has over {limit}")
