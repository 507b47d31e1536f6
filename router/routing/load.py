"""The requests that are open on one worker, and the work and room that they still need."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from wire.forecast import EvictionRun
from wire.keys import PageKey
from wire.settings import Role


@dataclass(slots=True)
class RequestLoad:
    keys: Sequence[PageKey] | None  # None once the prompt is done
    work_tokens: int  # loads count as the tokens that could be computed in their time
    room_tokens: int
    alone: bool  # it has no prefill worker


@dataclass(slots=True, eq=False)
class WorkerLoad:
    worker_id: str
    role: Role
    pool_tokens: int
    serial: int  # a worker that comes back under its id has another
    requests: dict[str, RequestLoad] = field(default_factory=dict)
    work_tokens: int = 0
    room_tokens: int = 0
    next_evictions: Sequence[EvictionRun] = ()
    reported_s: float = 0.0  # when those last changed
    last_chosen: int = 0  # the serial number of the placement that last chose it

    def open(self, request_id: str, request: RequestLoad) -> None:
        self.requests[request_id] = request
        self.work_tokens += request.work_tokens
        self.room_tokens += request.room_tokens

    def prompt_done(self, request_id: str) -> None:
        request = self.requests[request_id]
        self.work_tokens -= request.work_tokens
        request.keys, request.work_tokens = None, 0

    def close(self, request_id: str) -> None:
        request = self.requests.pop(request_id)
        self.work_tokens -= request.work_tokens
        self.room_tokens -= request.room_tokens
