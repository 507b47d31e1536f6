"""The movements of pages that a scheduler orders, and that every rank makes for its own heads.

On each rank an op that touches pages begins only after every earlier Backup has ended. Pages in
memory are listed by their ids (kvstore/memory/page_ids.py), so one op may move those of several
components.

Where ranks share a host pool, rank 0 makes them alone, except for LoadBack and FanOut.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvstore.memory.page_ids import FULL
from wire.keys import PageKey


class OpStatus(NamedTuple):
    """How far an op has got. An op has got as far as its slowest rank."""

    ended: bool = False  # nothing touches its pages any more
    pages: int = 0  # done, from the first on
    error: str = ""
    elapsed_s: float = 0.0


class StoredPage(NamedTuple):
    key: PageKey
    parent: PageKey  # empty for a first page
    component: str = FULL


def stored_pages(keys: Sequence[PageKey], parent: PageKey) -> list[StoredPage]:
    return list(map(StoredPage, keys, [parent, *keys]))


@dataclass(eq=False)
class Op:
    id: int = field(default_factory=itertools.count().__next__, init=False)


@dataclass(eq=False)
class Backup(Op):
    """Copies pages to host memory. Every later op waits for it, so they enter the tree at once.

    It locks no device page. If one is evicted early, the next step waits for it instead.
    """

    device_pages: list[int]
    host_pages: list[int]


@dataclass(eq=False)
class LoadBack(Op):
    """Copies hits to the device. Their request keeps its pages until the end, even if aborted."""

    host_pages: list[int]
    device_pages: list[int]


@dataclass(eq=False)
class Lookup(Op):
    """Counts the pages that the store has, up to the first gap."""

    pages: list[StoredPage]
    renews: bool = False  # puts off the eviction of all of them, also beyond a gap


@dataclass(eq=False)
class FindCheckpoint(Op):
    """Counts `pages` up to the deepest position at which the store can resume hybrid components.

    The count is `least_pages` if no position beyond that will do. Only its last report counts.
    """

    pages: list[StoredPage]
    reach_pages: Mapping[str, int]  # by component
    least_pages: int


@dataclass(eq=False)
class Read(Op):
    """From the store. A page enters the tree once its checksum agrees on every rank."""

    pages: list[StoredPage]
    host_pages: list[int]


@dataclass(eq=False)
class Write(Op):
    """To the store. It locks its host pages, but one that awaits its turn locks nothing."""

    pages: list[StoredPage]
    host_pages: list[int]


@dataclass(eq=False)
class Clear(Op):
    """Removes this model's pages from the store. The router first has all writes finished."""


@dataclass(eq=False)
class Stage(Op):
    """Copies pages to where a peer can read them."""

    device_pages: Sequence[int]
    staged_pages: Sequence[int]


@dataclass(eq=False)
class Fetch(Op):
    """Reads the pages that a prefill worker offers, by way of `staged_pages` if there are any."""

    endpoints: Sequence[str]  # of its ranks
    remote_pages: Sequence[int]
    device_pages: Sequence[int]
    staged_pages: Sequence[int] = ()
    transport: str = ""


@dataclass(eq=False)
class FanOut(Op):
    """Rank 0 copies pages to spare ones of a shared host pool, and then the others load them."""

    device_pages: Sequence[int]
    host_pages: Sequence[int]


@dataclass(eq=False)
class Trial(Op):
    """Reads a prefill worker's known bytes. However it ends, an Unpair must follow."""

    transport: str
    endpoints: Sequence[str]


@dataclass(eq=False)
class Unpair(Op):
    """Lets go of a prefill worker's memory, once no read is using it."""

    transport: str
    endpoints: Sequence[str]


class Cancel(NamedTuple):
    """Asks a Read to end early. It still reports its end."""

    op_id: int


Order = Op | Cancel
