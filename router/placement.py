"""Chooses among the workers of one role. It touches no clock, socket or message."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from wire.keys import PageKey
from wire.settings import RoutePolicy

# Small beside a real prefix, yet enough that a chat template's preamble does not outweigh load.
OPEN_REQUEST_COST_TOKENS = 32


@dataclass(slots=True)
class _Worker:
    page_size: int
    pages: set[PageKey] = field(default_factory=set)
    # Open requests, each with its share of `backlog_tokens`.
    requests: dict[str, int] = field(default_factory=dict)
    # Uncached prompt tokens whose KV the worker does not have yet.
    backlog_tokens: int = 0
    last_turn: int = 0

    def missing_tokens(self, keys: Sequence[PageKey], prompt_tokens: int) -> int:
        # Workers evict a prefix from its tail, so matches come first. A rare gap costs a hit.
        held_pages = bisect_left(keys, True, key=lambda key: key not in self.pages)
        return prompt_tokens - held_pages * self.page_size


class Placement:
    def __init__(self, policy: RoutePolicy, max_imbalance: int) -> None:
        self._policy = policy
        self._max_imbalance = max_imbalance
        self._workers: dict[str, _Worker] = {}
        self._turn = 0

    def add_worker(self, worker_id: str, page_size: int) -> None:
        self._workers[worker_id] = _Worker(page_size)

    def remove_worker(self, worker_id: str) -> None:
        del self._workers[worker_id]

    def record_pages(
        self, worker_id: str, stored: Iterable[PageKey], evicted: Iterable[PageKey]
    ) -> None:
        pages = self._workers[worker_id].pages
        pages.update(stored)
        pages.difference_update(evicted)

    def place(self, request_id: str, keys: Sequence[PageKey], prompt_tokens: int) -> str | None:
        """Opens the request on a worker and returns its id, or None if there are no workers."""
        if not self._workers:
            return None
        fewest = min(len(worker.requests) for worker in self._workers.values())

        def rank(worker_id: str) -> tuple[float, int]:
            # Ties go to the worker that has waited longest, which spreads cold prefixes.
            worker = self._workers[worker_id]
            return self._cost(worker, keys, prompt_tokens, fewest), worker.last_turn

        worker_id = min(self._workers, key=rank)
        worker = self._workers[worker_id]
        self._turn += 1
        worker.last_turn = self._turn
        worker.requests[request_id] = worker.missing_tokens(keys, prompt_tokens)
        worker.backlog_tokens += worker.requests[request_id]
        return worker_id

    def prompt_done(self, worker_id: str, request_id: str) -> None:
        """Takes the request's prompt off the backlog. The request stays open."""
        worker = self._workers[worker_id]
        worker.backlog_tokens -= worker.requests[request_id]
        worker.requests[request_id] = 0

    def release(self, worker_id: str, request_id: str) -> None:
        worker = self._workers[worker_id]
        worker.backlog_tokens -= worker.requests.pop(request_id)

    def open_requests(self, worker_id: str) -> int:
        return len(self._workers[worker_id].requests)

    def _cost(
        self, worker: _Worker, keys: Sequence[PageKey], prompt_tokens: int, fewest_open: int
    ) -> float:
        match self._policy:
            case "round-robin":
                return 0
            case "least-loaded":
                return len(worker.requests)
            case "affinity":
                if len(worker.requests) - fewest_open >= self._max_imbalance:
                    return float("inf")
                return (
                    worker.missing_tokens(keys, prompt_tokens)
                    + worker.backlog_tokens
                    + OPEN_REQUEST_COST_TOKENS * len(worker.requests)
                )
