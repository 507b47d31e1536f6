"""Collects a grammar's rules, and spells markers and free text in them."""

import json
import re
from collections.abc import Mapping
from itertools import groupby

from router.json_schema.rules import JsonRules
from router.output_parsing.cursor import marker

ANY_TEXT = "/(?s:.*)/"
# For the fields of a marker that the model fills in.
_FREE_FIELDS = {
    "$key": r"""/[^ \t\r\n<>"'\/:=,(){}][^\n<>":=,(){}]{0,63}/""",
    "$index": "/[0-9]{1,5}/",
    "$id": "/[A-Za-z0-9]{9}/",
    "$type": "/[a-z]{1,16}/",
    "$is_string": "/true|false/",
}


class LarkWriter:
    """Its methods return expressions for the right side of a rule."""

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self.json = JsonRules()
        self._tokens = marker_tokens
        longest_first = map(re.escape, sorted(marker_tokens, key=len, reverse=True))
        self._pieces = re.compile(f"({'|'.join([*longest_first, '[$][a-z_]+'])})")
        self._names: dict[str, str] = {}  # by right side
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines]) + self.json.last_lines

    def rule(self, right_side: str, name: str | None = None) -> str:
        if name is None and right_side in self._names:
            return self._names[right_side]
        name = name or self._names.setdefault(right_side, f"rule_{len(self._names)}")
        self._lines.append(f"{name}: {right_side.strip() or json.dumps('')}")
        return name

    def terminal(self, right_side: str) -> str:
        if right_side not in self._names:
            self.rule(right_side, self._names.setdefault(right_side, f"TEXT_{len(self._names)}"))
        return self._names[right_side]

    def one_of(self, choices: list[str]) -> str:
        return self.rule(" | ".join(choice.strip() or '""' for choice in choices))

    def literal(self, markers: str, **fields: str) -> str:
        return " ".join(self._spelled(markers, fields))

    def begins_with_token(self, markers: str) -> bool:
        return "".join(self._spelled(markers, {})[:1]).startswith("<[")

    def without(self, *markers: str, text: str = ANY_TEXT) -> str:
        """The parser would take a marker's characters for the marker, even in ordinary tokens."""
        # Letter by letter, or `unforced_if_needed` would find tokens that the output must spell.
        leads = (" ".join(map(json.dumps, marker(each).lead)) for each in markers if each)
        return self.terminal(
            " & ".join([f"({text})", *(f"~({ANY_TEXT} {lead} {ANY_TEXT})" for lead in leads)])
        )

    def followed_by(self, text: str, markers: str, **fields: str) -> str:
        """The lexer never turns back, so free text and the characters after it are one lexeme."""
        pieces = self._spelled(markers, fields)
        if self.begins_with_token(markers):
            return " ".join([self.terminal(text), *pieces])
        return " ".join([self.terminal(f"{text} {pieces[0]}"), *pieces[1:]])

    def _spelled(self, markers: str, fields: Mapping[str, str]) -> list[str]:
        """What has a token is written with it, as the model was taught. Fields are always text."""
        pieces: list[tuple[bool, str]] = []  # whether each is text
        for piece in filter(None, self._pieces.split(markers)):
            if piece in self._tokens:
                pieces.append((False, f"<[{self._tokens[piece]}]>"))
            elif piece[0] == "$" and piece[1:] not in fields:
                pieces.append((False, _FREE_FIELDS[piece]))
            else:
                pieces.append((True, fields[piece[1:]] if piece[0] == "$" else piece))
        spelled: list[str] = []
        for is_text, run in groupby(pieces, lambda piece: piece[0]):
            texts = [text for _, text in run]
            spelled += [json.dumps("".join(texts))] if is_text else texts
        return spelled
