"""A reasoning item's `encrypted_content`, which some clients send back in place of its text.

It is only encoded, since the reply shows the reasoning anyway. So every router can read it.
"""

import base64

_PREFIX = "kvrelay1:"


def encode_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(encoded: str) -> str:
    """Empty for another provider's, since a conversation may have begun there."""
    if not encoded.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(encoded.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("Input should be as a reply gave it") from None
