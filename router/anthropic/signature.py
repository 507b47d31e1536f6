"""A thinking block's signature, which carries the reasoning that a client asked not to be shown.

The router keeps no conversations, and the next prompt needs that reasoning to hit the cache. It is
neither secret nor authenticated: a client may ask to see it, and may send any reasoning it likes.
"""

import base64
import zlib

_MARK = b"kvrelay1"
_HEAD_BYTES = len(_MARK) + 4


def signature_of(reasoning: str) -> str:
    """Never empty, since some clients do not send back a block without one."""
    payload = reasoning.encode()
    return base64.b64encode(_head(payload) + payload).decode()


def reasoning_in(signature: str) -> str:
    """Empty if another server wrote the signature, or if it is damaged."""
    try:
        data = base64.b64decode(signature, validate=True)
        head, payload = data[:_HEAD_BYTES], data[_HEAD_BYTES:]
        return payload.decode() if head == _head(payload) else ""
    except ValueError:
        return ""


def _head(payload: bytes) -> bytes:
    return _MARK + zlib.crc32(payload).to_bytes(4)
