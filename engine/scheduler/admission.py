"""The order in which one plan admits queued requests.

The tenant that holds the least room goes next. Its requests go in the schedule policy's order, and
once one of them has to wait, shorter ones may overtake it.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto

from engine.scheduler.batch import can_pass
from engine.scheduler.policy import SchedulePolicyQueue
from engine.scheduler.request import Request
from engine.scheduler.shares import RoomShares


class Admission(Enum):
    ADMITTED = auto()
    SKIPPED = auto()  # it waits for an op or for another's prefix, and those behind it may go first
    NO_ROOM = auto()


class AdmissionRound:
    def __init__(
        self,
        queue: SchedulePolicyQueue,
        room: RoomShares,
        running: Iterable[Request],
        chunk_tokens: int,
        computes: Callable[[Request], bool],
    ) -> None:
        self._queue = queue
        self._room = room
        self._chunk_tokens = chunk_tokens
        self._computes = computes
        self._prompts: dict[str, list[Request]] = {}  # that are running, by tenant
        # The first that found no room. What comes free is kept for it.
        self._blocked: Request | None = None
        for request in running:
            if request.has_prompt_left:
                self.runs(request)

    def runs(self, request: Request) -> None:
        self._prompts.setdefault(request.tenant.name, []).append(request)

    def run(self, admit: Callable[[Request], Admission]) -> None:
        lines = {name: self._line(name) for name in self._queue.tenant_names}
        while lines:
            name = next(iter(lines))
            if len(lines) > 1:
                name = min(lines, key=lambda n: (self._room.of(n), self._queue.turn_of(n)))
            for request in lines[name]:
                admission = admit(request)
                if admission is Admission.ADMITTED:
                    self._room.add(request)
                    break
                request.overtook = False
                if admission is Admission.NO_ROOM:
                    self._blocked = self._blocked or request
                    if request is not self._blocked:
                        del lines[name]
                        break
            else:
                del lines[name]

    def _line(self, tenant_name: str) -> Iterator[Request]:
        """Yields each request that is worth a try. Sets `overtook` before one that would."""
        tried = set()
        for head in self._queue.in_order(tenant_name):
            if self._blocked or not self._step_has_room(head):
                break
            tried.add(head)
            head.overtook = False
            yield head
            if head is self._blocked:
                break
        else:
            return
        for request in self._shorter_first(head):
            if request in tried:
                continue
            if not (self._may_overtake(request, head) and self._step_has_room(request)):
                return
            request.overtook = True
            yield request

    def _shorter_first(self, head: Request) -> Iterator[Request]:
        """Those of its tenant that may pass it, and then itself."""
        if head.is_new:
            head_tokens = self._queue.uncached_tokens(head)
            for request, tokens in self._queue.shortest_first(head.tenant.name):
                if not can_pass(request, tokens, head, head_tokens):
                    break
                yield request
        yield head

    def _may_overtake(self, request: Request, head: Request) -> bool:
        room, blocked = self._room, self._blocked
        # Sizes cannot show that its turn will come: output grows, hybrid pools are smaller, and
        # overtakers count against their tenant. But the requests older than it do end.
        if blocked and not room.has_older(blocked):
            return False
        if blocked and blocked.tenant.name != request.tenant.name:
            # With any more, it would be retracted to make room for the one that is blocked.
            return room.including(request) <= room.including(blocked) and room.may_overtake(
                request, blocked
            )
        return request is not head and room.may_overtake(request, head)

    def _step_has_room(self, request: Request) -> bool:
        """A request is matched only once it can run, to find what those ahead have just cached."""
        ahead = self._prompts.get(request.tenant.name)
        if not (ahead and self._computes(request)):
            return True
        tokens = self._queue.uncached_tokens(request)
        pending = (
            other.pending_tokens
            for other in ahead
            if not can_pass(request, tokens, other, other.pending_tokens)
        )
        return sum(pending) < self._chunk_tokens
