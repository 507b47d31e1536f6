"""How a decode worker reads pages from a prefill worker's pool."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class TransferError(Exception):
    """The destination holds nothing usable, and no more bytes will arrive in it."""


class Piece(NamedTuple):
    """Bytes that are contiguous in both pools."""

    remote_offset: int
    local_offset: int
    size_bytes: int


class Transport(Protocol):
    """Serves one block of a worker's memory. Nobody writes into another process's."""

    endpoint: str  # what a peer passes to `read`

    def read(self, endpoint: str, pieces: Sequence[Piece]) -> None:
        """Copies from a peer's pool into ours. It blocks, and may run on several threads."""


def pieces_of(
    remote_pages: Sequence[int], local_pages: Sequence[int], page_bytes: int
) -> list[Piece]:
    """Pairs the pages up, joining neighbours."""
    pieces: list[Piece] = []
    following = None
    for remote, local in zip(remote_pages, local_pages, strict=True):
        if (remote, local) == following:
            pieces[-1] = pieces[-1]._replace(size_bytes=pieces[-1].size_bytes + page_bytes)
        else:
            pieces.append(Piece(remote * page_bytes, local * page_bytes, page_bytes))
        following = (remote + 1, local + 1)
    return pieces
