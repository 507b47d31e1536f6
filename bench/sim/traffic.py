"""What is sent to a simulated cluster. Traces and named workloads both come as this."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from router.tenants.tenant import DEFAULT_TENANT, Tenant
from wire.keys import PageKey

# What must come within a client's timeout. All but the last are streamed. A keep-alive counts as
# `any_bytes`, as with an HTTP library's read timeout, and the timeout then begins again.
WaitsFor = Literal["any_bytes", "first_token", "last_token", "unstreamed"]


class SimClient(NamedTuple):
    """The program that sends a turn. A router sees all conversations of one name as one client."""

    name: str = ""
    timeout_s: float | None = None  # after which it leaves, and does not try again
    states_timeout: bool = False
    waits_for: WaitsFor = "first_token"
    retries: int = 2  # of a 429, each after its Retry-After, as in OpenAI's and Anthropic's SDKs
    router: int | None = None  # by default, conversations take the routers in turn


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
    tenant: Tenant = DEFAULT_TENANT  # whose name salts the keys when the turn is sent
    client: SimClient = SimClient()
    prompts: int = 1  # in its request, all of these sizes and with no page in common
    session_id: str = ""  # its client's name for the conversation, if it gives one
    finish_reason: str = "stop"  # which the router learns only when the answer ends


class SimTraffic(NamedTuple):
    """It can be run once. A turn is made only when it is due, so that long runs fit in memory."""

    # In the order of their first turns' delays. In an open loop, each has one turn.
    conversations: Iterable[Iterable[SimTurn]]
    requests: int  # in all of them, for showing progress
    until_s: float = math.inf  # after which nothing is sent
