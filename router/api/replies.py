"""What the replies of every API share, as /openapi.json describes them.

The router itself builds plain dicts. These allow no other field, so the tests that hold real
replies to the document fail on a new one.
"""

from typing import NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12


@with_config(ConfigDict(extra="forbid"))
class Closed(TypedDict):
    pass


class ChangedAt(Closed):
    """Where the prompt departs from its conversation's previous one."""

    token: int
    field: str


class Served(Closed):
    """Who served a request, and what the cache held of its prompt."""

    prefill_worker: str | None
    decode_worker: str | None
    cached_tokens: dict[str, int]
    missed_tokens: dict[str, int]
    changed_at: ChangedAt | None
    transferred_tokens: int
    repeated_tokens: NotRequired[int]
    recoveries: int
    timings_ms: dict[str, float]
