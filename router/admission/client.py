"""What a router knows of whoever waits for a reply."""

from collections.abc import Hashable
from typing import NamedTuple

KEEPALIVE_INTERVAL_S = 15.0
# How soon a silent stream that was denied a keep-alive asks again.
KEEPALIVE_RETRY_S = 1.0


class ClientTerms(NamedTuple):
    id: Hashable  # tells a tenant's clients apart, as far as their address and headers can
    timeout_s: float | None  # that it has stated, for the first bytes of its reply
    streamed: bool  # if not, those come with the answer's end
    prompts: int = 1  # of its request. The first stands for all in admission
    choices: int = 1  # of each prompt
    is_length_fixed: bool = False  # nothing ends an answer before its `max_tokens`
