"""What is sent to a simulated cluster. Traces and named workloads both come as this."""

from collections.abc import Iterable
from typing import NamedTuple

from router.tenants.tenant import DEFAULT_TENANT, Tenant
from wire.keys import PageKey


class SimTurn(NamedTuple):
    delay_s: float  # after its conversation's previous turn ended; for the first, after time 0
    prompt_tokens: int
    output_tokens: int
    # Of every whole page of the prompt and then the output. Equal keys mean equal prefixes.
    keys: list[PageKey]
    priority: int = 0
    # Stands for the prompt's tokens after its last whole page. Without it, a client's turns extend
    # each other there, and no other client's.
    tail_id: int | None = None
    tenant: Tenant = DEFAULT_TENANT


class SimTraffic(NamedTuple):
    """It can be run once. A turn is made only when it is due, so that long runs fit in memory."""

    # In the order of their first turns' delays. A row of a trace is a conversation of one turn.
    conversations: Iterable[Iterable[SimTurn]]
    requests: int  # in all of them, for showing progress
