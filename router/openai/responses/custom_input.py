"""A custom tool's free text, which the model writes as the one argument of a function."""

import json
import re

from router.api.errors import ApiError
from router.api.json_body import Json, json_object

PARAMETERS: Json = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input, as raw text"}},
    "required": ["input"],
    "additionalProperties": False,
}

_HEAD = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string, so never the first half of a surrogate pair.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)
# More than a head or an escape has. What is held past it will never match.
_MOST_HELD_CHARS = 64


def as_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def input_of(arguments: str) -> str | None:
    """None unless they are a whole object. A model may misname the argument, or make up others."""
    try:
        values = json_object(arguments.encode())
    except ApiError:
        return None
    text = next(iter(values.values())) if len(values) == 1 else values.get("input")
    return text if isinstance(text, str) else arguments if values else ""


class CustomInputDecoder:
    """Gives the text as its arguments come. It gives up where they are not as usual."""

    def __init__(self) -> None:
        self._held = ""
        self._is_in_string = False

    def add(self, arguments: str) -> str:
        if len(self._held) > _MOST_HELD_CHARS:
            return ""
        self._held += arguments
        if not self._is_in_string:
            if not (head := _HEAD.match(self._held)):
                return ""
            self._held, self._is_in_string = self._held[head.end() :], True
        whole = _CHARACTERS.match(self._held)
        assert whole is not None
        self._held = self._held[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text
