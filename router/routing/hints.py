"""What a client says of its conversation. It may steer routing and eviction, and nothing else."""

from typing import NamedTuple


class CacheHints(NamedTuple):
    # A hash of the client's name for the conversation, salted as its pages are. Empty for none.
    conversation: bytes = b""
    retention_s: float | None = None  # for how long it asks that its prompt be kept
