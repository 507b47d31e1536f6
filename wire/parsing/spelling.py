"""Reads names, counts and secrets as people spell them, in flags and in files."""

import re
from decimal import Decimal

from wire.errors import StartupError

MAX_SECRET_CHARS = 1024
_WHOLE = re.compile(r"\d{1,18}(\.\d{1,18})?e\+?\d{1,2}|\d{1,18}\.0{1,2}", re.I)


def fold_choice(text: str) -> str:
    """Every choice is named in lower case, with hyphens."""
    return re.sub(r"[\s_\u2010-\u2015]", "-", text.strip().lower())


def respell_count(text: str) -> str:
    """4.4e5 and 32.0 become digits. 8.000 does not, since its writer may have meant 8000."""
    if not _WHOLE.fullmatch(text):
        return text
    number = Decimal(text)
    return str(int(number)) if number == int(number) else text


def read_secret(text: str, source: str) -> str:
    """It must fit an HTTP header. No error shows any of it."""
    secret = text.strip()
    if not secret:
        raise StartupError(f"{source} is empty or holds an empty key; give a value or leave it out")
    if not re.fullmatch(r"[!-~]+", secret):
        raise StartupError(f"{source} must be printable ASCII, with no space or line break inside")
    if len(secret) > MAX_SECRET_CHARS:
        raise StartupError(f"{source} is longer than {MAX_SECRET_CHARS} characters")
    return secret
