"""One rank's end of the hand-off: which bytes of whose pool are its heads."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from kvstore.host_pool import Copy
from kvstore.layout import Shard
from kvstore.ops import Fetch, Stage
from kvstore.transport import Transport, pieces_of


class Staging(NamedTuple):
    """Host memory that the transport serves, where it cannot reach the pool."""

    pages: Tensor
    copy: Copy


class Dock:
    """Its methods block. No step may be using a page that they are to fill."""

    def __init__(
        self,
        pool: Tensor,
        transport: Transport,
        staging: Staging | None,
        shard: Shard,
        total_heads: int,
    ) -> None:
        self.pool = pool
        self.endpoint = transport.endpoint
        self.staging_pages = len(staging.pages) if staging else 0
        self._transport = transport
        self._staging = staging
        self._shard = shard
        self._total_heads = total_heads

    def stage(self, op: Stage) -> None:
        assert self._staging is not None
        self._staging.copy(_runs(self.pool, op.device_pages, self._staging.pages, op.staged_pages))

    def fetch(self, op: Fetch) -> None:
        """Raises TransferError."""
        own_heads = self.pool.shape[1]
        for lender, heads in self._lenders(len(op.endpoints)).items():
            lent_heads = len(Shard(lender, len(op.endpoints)).kv_heads(self._total_heads))
            pages = op.staged_pages or op.device_pages
            pieces = pieces_of(
                [page * lent_heads + theirs for page in op.lent_pages for theirs, _ in heads],
                [page * own_heads + ours for page in pages for _, ours in heads],
                self.pool[0, 0].nbytes,
            )
            self._transport.read(op.endpoints[lender], pieces)
        if self._staging is not None:
            staged = self._staging.pages
            self._staging.copy(_runs(staged, op.staged_pages, self.pool, op.device_pages))

    def _lenders(self, ranks: int) -> dict[int, list[tuple[int, int]]]:
        """For each peer rank to read from: each head's index in its pages, and in ours."""
        lenders = defaultdict(list)
        for ours, head in enumerate(self._shard.kv_heads(self._total_heads)):
            # Of the ranks that hold copies of a head, different readers ask different ones.
            copy = self._shard.rank % Shard(0, ranks).copies(self._total_heads)
            lender = Shard(head * ranks // self._total_heads + copy, ranks)
            lenders[lender.rank].append((lender.kv_heads(self._total_heads).index(head), ours))
        return lenders


def _runs(
    source: Tensor, source_pages: Sequence[int], target: Tensor, target_pages: Sequence[int]
) -> list[tuple[Tensor, Tensor]]:
    runs = pieces_of(source_pages, target_pages, 1)  # in pages, not bytes
    return [(source[at : at + size], target[to : to + size]) for at, to, size in runs]
