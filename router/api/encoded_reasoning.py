"""Reasoning as clients carry it back: in a thinking block's signature, or as `encrypted_content`.

The router keeps no conversations, and the next prompt needs that reasoning to hit the cache. It is
neither secret nor authenticated: a client may ask to see it, and may send any reasoning it likes.
"""

import base64
import zlib

_MARK = b"kvrelay1"
_HEAD_BYTES = len(_MARK) + 4


def encode_reasoning(reasoning: str) -> str:
    """Never empty, since some clients do not send back a block without a signature."""
    payload = reasoning.encode()
    return base64.b64encode(_head(payload) + payload).decode()


def decode_reasoning(encoded: str) -> str:
    """Empty if it is damaged or another server's, since a conversation may have begun there."""
    try:
        data = base64.b64decode(encoded, validate=True)
        head, payload = data[:_HEAD_BYTES], data[_HEAD_BYTES:]
        return payload.decode() if head == _head(payload) else ""
    except ValueError:
        return ""


def _head(payload: bytes) -> bytes:
    return _MARK + zlib.crc32(payload).to_bytes(4)
