"""Queues, admission and batching, as both roles use them.

Schedulers decide and shells act: nothing here touches a tensor, a socket, a thread or a clock, or
sees a token id. Time and completions come in as calls, and plans go out.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvstore.ops import Op, Status
from kvstore.tiers import Hits, Tiers, Visit
from kvstore.tree import Claim
from wire.keys import PageKey, pages_for

LOADING = "loading"  # has pages, and its hits are on their way from host memory
RUNNING = "running"


class Refusal(Exception):
    """A request that this worker could never finish. The message is for the client."""


@dataclass(eq=False, slots=True)
class Request:
    """Cache hits, chunks, hand-offs and retraction are all arithmetic on `computed_tokens`."""

    id: str
    prompt_tokens: int
    max_tokens: int
    keys: list[PageKey]  # of the whole pages so far, generated ones included
    output_tokens: int = 0  # may count one that a running step has yet to draw
    computed_tokens: int = 0  # whose KV is in the claim's pages
    claim: Claim | None = None
    # Prompt tokens that this worker found cached and never had to compute; None until admitted.
    cached_tokens: Hits | None = None
    visit: Visit = field(default_factory=Visit)
    arrival: int = 0  # its rank among this scheduler's requests
    queue: str | None = None  # None once released
    entered_s: float = 0.0
    spent_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def pending_tokens(self) -> int:
        return self.total_tokens - self.computed_tokens

    @property
    def tables(self) -> dict[str, list[int]]:
        return _claim_of(self).tables


def _claim_of(request: Request) -> Claim:
    assert request.claim is not None
    return request.claim


class Span(NamedTuple):
    """Tokens of one request to compute in the next step."""

    request: Request
    start_token: int
    end_token: int
    samples: bool  # it reaches the request's last token


class _Loading(NamedTuple):
    request: Request
    end_page: int
    then: Callable[[Request], None]


class Scheduler(ABC):
    QUEUES: Sequence[str]  # a new request enters the first
    FILLING_QUEUES: Sequence[str] = (LOADING,)  # where an op is writing to a request's pages

    def __init__(
        self, tiers: Tiers, page_size: int, chunk_tokens: int, max_running_requests: int
    ) -> None:
        self.tiers = tiers
        self.tree = tiers.tree
        self.page_size = page_size
        self.pool_tokens = sum(self.tree.page_counts()) * page_size
        self.queues: dict[str, dict[str, Request]] = {name: {} for name in self.QUEUES}
        self.retractions = 0
        self.now_s = 0.0  # the shell sets it before it reports anything
        self._chunk_tokens = chunk_tokens
        self._max_running_requests = max_running_requests
        self._arrivals = 0
        self._loads: dict[Op, _Loading] = {}
        self._loaded: list[_Loading] = []

    def add(self, request: Request) -> None:
        """Queues a request, or raises Refusal."""
        self._check_fits(request)
        request.arrival = self._arrivals
        self._arrivals += 1
        self._move(request, self.QUEUES[0])
        self._prefetch(request)

    def plan(self) -> list[Span]:
        """Admits what fits, and returns the next step. Each span must then be `record`ed."""
        # Not as each is reported, or an abort could come between a transfer's plan and its start.
        loaded, self._loaded = self._loaded, []
        for request, end_page, then in loaded:
            request.computed_tokens = end_page * self.page_size
            if request.queue is None:
                self._drop_claim(request)
            else:
                self.tree.commit(_claim_of(request), request.keys[:end_page])
                then(request)
        return self._plan()

    def record(self, span: Span) -> None:
        """The span's KV is in its pages, or will be before any later step or transfer begins."""
        request = span.request
        request.computed_tokens = span.end_token
        if span.end_token // self.page_size > span.start_token // self.page_size:
            self._commit(request)

    def report(self, op: Op, status: Status) -> None:
        """An op from `tiers.take_orders` has moved on."""
        self.tiers.report(op, status, self.now_s)
        if status.ended and op in self._loads:
            self._loaded.append(self._loads.pop(op))

    def release(self, request: Request) -> None:
        """The one way out, from any queue: finish, abort and failure all end here."""
        self.tiers.leave(request.visit)
        # A copy cannot be recalled, so its destination is quarantined until it has ended.
        if request.queue not in self.FILLING_QUEUES:
            self._drop_claim(request)
        self._move(request, None)

    def time_in_s(self, request: Request, queue: str) -> float:
        current_s = self.now_s - request.entered_s if request.queue == queue else 0.0
        return request.spent_s[queue] + current_s

    @abstractmethod
    def _plan(self) -> list[Span]: ...

    @abstractmethod
    def _check_fits(self, request: Request) -> None: ...

    def _move(self, request: Request, queue: str | None) -> None:
        if request.queue is not None:
            request.spent_s[request.queue] = self.time_in_s(request, request.queue)
            del self.queues[request.queue][request.id]
        request.queue, request.entered_s = queue, self.now_s
        if queue is not None:
            self.queues[queue][request.id] = request

    def _reusable_keys(self, request: Request) -> list[PageKey]:
        # The last token is always computed, because sampling needs its logits.
        return request.keys[: (request.total_tokens - 1) // self.page_size]

    def _prefetch(self, request: Request) -> None:
        if request.visit.prefetch is None:
            self.tiers.prefetch(request.visit, self._reusable_keys(request))

    def _waits_for_store(self, request: Request) -> bool:
        """Ask only when the request is next in line. Those behind it may go first."""
        self._prefetch(request)
        return not self.tiers.is_ready(request.visit, self.now_s)

    def _step_has_room(self) -> bool:
        """A request is matched only once it can run, to find what those ahead have just cached."""
        pending = (other.pending_tokens for other in self.queues[RUNNING].values())
        return sum(tokens for tokens in pending if tokens > 1) < self._chunk_tokens

    def _claim(
        self,
        request: Request,
        keys: Sequence[PageKey],
        spare_pages: int,
        then: Callable[[Request], None],
    ) -> Hits | None:
        """Gives the request pages for all its tokens, cached ones where there are, or none.

        `then` is called once the cached ones are on the device. Returns them, in tokens.
        """
        total_pages = pages_for(request.total_tokens, self.page_size)
        grant = self.tiers.claim(request.visit, keys, total_pages, spare_pages)
        if grant is None:
            return None
        request.claim = grant.claim
        request.computed_tokens = grant.claim.shared_pages * self.page_size
        if grant.load is None:
            then(request)
        else:
            self._loads[grant.load] = _Loading(request, sum(grant.hit_pages), then)
            self._move(request, LOADING)
        return Hits(*(pages * self.page_size for pages in grant.hit_pages))

    def _admit(self, request: Request, spare_pages: int = 0) -> bool:
        """Starts computing a request here, if it fits."""
        hits = self._claim(request, self._reusable_keys(request), spare_pages, self._run)
        if hits is None:
            return False
        # After a retraction it may find its own pages again, and those are not hits.
        if request.cached_tokens is None or sum(hits) < sum(request.cached_tokens):
            request.cached_tokens = hits
        return True

    def _run(self, request: Request) -> None:
        self._move(request, RUNNING)

    def _spans(self, requests: Sequence[Request]) -> list[Span]:
        """One token for each decoding request, and a chunk shared by the others in order."""
        spans = []
        budget_tokens = self._chunk_tokens
        for request in requests:
            tokens = request.pending_tokens
            if tokens > 1:
                tokens = min(tokens, budget_tokens)
                budget_tokens -= tokens
            if tokens:
                start = request.computed_tokens
                spans.append(Span(request, start, start + tokens, tokens == request.pending_tokens))
        return spans

    def _commit(self, request: Request, *, published: bool = False) -> None:
        keys = request.keys[: request.computed_tokens // self.page_size]
        self.tiers.commit(request.visit, _claim_of(request), keys, published=published)

    def _drop_claim(self, request: Request) -> None:
        """Leaves what was computed in the cache, and frees the rest."""
        if request.claim is not None:
            self._commit(request)
            self.tree.release(request.claim)
            request.claim, request.computed_tokens = None, 0
