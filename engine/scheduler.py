"""Queues, admission and batching, as both roles use them.

Schedulers decide and shells act: nothing here touches a tensor, a socket, a thread or a clock, or
sees a token id. Time and completions come in as calls, and plans go out.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvstore.tree import Claim, RadixTree
from wire.keys import PageKey, pages_for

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
    cached_tokens: int | None = None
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
        assert self.claim is not None
        return self.claim.tables


class Span(NamedTuple):
    """Tokens of one request to compute in the next step."""

    request: Request
    start_token: int
    end_token: int
    samples: bool  # it reaches the request's last token


class Scheduler(ABC):
    QUEUES: Sequence[str]  # a new request enters the first

    def __init__(
        self, tree: RadixTree, page_size: int, chunk_tokens: int, max_running_requests: int
    ) -> None:
        self.tree = tree
        self.page_size = page_size
        self.pool_tokens = sum(tree.page_counts()) * page_size
        self.queues: dict[str, dict[str, Request]] = {name: {} for name in self.QUEUES}
        self.retractions = 0
        self.now_s = 0.0  # the shell sets it before it reports anything
        self._chunk_tokens = chunk_tokens
        self._max_running_requests = max_running_requests
        self._arrivals = 0

    def add(self, request: Request) -> None:
        """Queues a request, or raises Refusal."""
        self._check_fits(request)
        request.arrival = self._arrivals
        self._arrivals += 1
        self._move(request, self.QUEUES[0])

    @abstractmethod
    def plan(self) -> list[Span]:
        """Admits what fits, and returns the next step. Each span must then be `record`ed."""

    def record(self, span: Span) -> None:
        """The span's KV is in its pages, or will be before any later step or transfer begins."""
        request = span.request
        request.computed_tokens = span.end_token
        # Generated pages wait for the request's end, so that an answer is one node of the tree.
        if span.start_token < request.prompt_tokens:
            self._commit(request)

    def release(self, request: Request) -> None:
        """The one way out, from any queue: finish, abort and failure all end here."""
        self._drop_claim(request)
        self._move(request, None)

    def time_in_s(self, request: Request, queue: str) -> float:
        current_s = self.now_s - request.entered_s if request.queue == queue else 0.0
        return request.spent_s[queue] + current_s

    @abstractmethod
    def _check_fits(self, request: Request) -> None: ...

    def _move(self, request: Request, queue: str | None) -> None:
        if request.queue is not None:
            request.spent_s[request.queue] = self.time_in_s(request, request.queue)
            del self.queues[request.queue][request.id]
        request.queue, request.entered_s = queue, self.now_s
        if queue is not None:
            self.queues[queue][request.id] = request

    def _claim(self, request: Request, reusable_tokens: int, spare_pages: int) -> bool:
        """Gives the request pages for all its tokens, cached ones where there are, or none."""
        claim = self.tree.claim(request.keys[: reusable_tokens // self.page_size])
        if not self.tree.grow(claim, pages_for(request.total_tokens, self.page_size), spare_pages):
            self.tree.release(claim)
            return False
        request.claim = claim
        request.computed_tokens = claim.shared_pages * self.page_size
        return True

    def _admit(self, request: Request, spare_pages: int = 0) -> bool:
        """Starts computing a request here, if it fits and the next step has room for it."""
        # A request that could not run yet is not matched yet, so it finds what those ahead of it
        # are about to cache.
        pending = (other.pending_tokens for other in self.queues[RUNNING].values())
        if sum(tokens for tokens in pending if tokens > 1) >= self._chunk_tokens:
            return False
        # The last token is always computed, because sampling needs its logits.
        if not self._claim(request, request.total_tokens - 1, spare_pages):
            return False
        # After a retraction it may find its own pages again, and those are not hits.
        if request.cached_tokens is None or request.computed_tokens < request.cached_tokens:
            request.cached_tokens = request.computed_tokens
        self._move(request, RUNNING)
        return True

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

    def _commit(self, request: Request) -> None:
        assert request.claim is not None
        self.tree.commit(request.claim, request.keys[: request.computed_tokens // self.page_size])

    def _drop_claim(self, request: Request) -> None:
        """Leaves what was computed in the cache, and frees the rest."""
        if request.claim is not None:
            self._commit(request)
            self.tree.release(request.claim)
            request.claim, request.computed_tokens = None, 0
