"""What a worker tells a router, so that it can predict waits.

Work is counted in tokens at a prompt's start. Later ones count for more, since they attend to more.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from wire import relay_pb2 as pb
from wire.forecast import EvictionRun


def prompt_work(start_token: int, end_token: int, attention_share: float) -> float:
    """`attention_share` is the cost of attending to one token, over all other costs of a token."""
    return (end_token - start_token) * (1 + attention_share * (start_token + end_token) / 2)


class TenantLoad(NamedTuple):
    name: str
    weight: float
    requests: int
    unanswered: int  # of those, the ones with no token yet
    work: float  # that this worker has yet to do for their prompts


class LoadReport(NamedTuple):
    """Times are 0 until they are measured."""

    attention_share: float = 0.0
    work_token_s: float = 0.0
    # Of recent steps with no prompt in them: the mean time and rows, and the least time.
    decode_step_s: float = 0.0
    decode_rows: float = 0.0
    least_step_s: float = 0.0
    row_s: float = 0.0  # that each row added to the latest large one
    max_requests: int = 0
    admitted_requests: int = 0
    free_tokens: int = 0  # that no request holds
    step_s: float = 0.0  # for the prompts of the step that has just begun
    # Of each prompt that it is computing, the work left after that step.
    started: Mapping[str, float] = MappingProxyType({})
    other_routers: Sequence[TenantLoad] = ()
    next_evictions: Sequence[EvictionRun] = ()  # the first to go first

    def to_message(self) -> pb.Load:
        fields = self._asdict()
        fields["started"] = dict(self.started)
        fields["other_routers"] = [load._asdict() for load in self.other_routers]
        fields["next_evictions"] = [run._asdict() for run in self.next_evictions]
        return pb.Load(**fields)

    @classmethod
    def from_message(cls, message: pb.Load) -> "LoadReport":
        """It copies, since a part of an update keeps all of it in memory."""
        loads = [
            TenantLoad(*(getattr(load, name) for name in TenantLoad._fields))
            for load in message.other_routers
        ]
        runs = [EvictionRun(run.tokens, run.worth, run.age_s) for run in message.next_evictions]
        scalars = (getattr(message, name) for name in cls._fields[:-3])
        return cls._make((*scalars, dict(message.started), loads, runs))
