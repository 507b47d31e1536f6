"""The prefill scheduler: bootstrap, waiting, loading, running, in flight."""

from collections.abc import Mapping
from typing import NamedTuple

from engine.scheduler.base import LOADING, RUNNING, RequestRejected, Scheduler
from engine.scheduler.policy import Policies
from engine.scheduler.request import Request, ScheduledTokens
from engine.scheduler.shares import RoomShares
from kvstore.cache_manager import CacheManager
from wire.keys import pages_for

BOOTSTRAP = "bootstrap"  # decode has not reserved room yet; holds no pages
WAITING = "waiting"  # for pages here, or for the store
IN_FLIGHT = "in_flight"  # computed; holds its pages until decode has read them


class ReadyPages(NamedTuple):
    """The next pages that decode may read. They stay put until the request is released."""

    request: Request
    pages: list[int]  # ids, from `CacheManager.pages_to_send`
    last: bool


class PrefillScheduler(Scheduler):
    """Only a request with room on its decode worker gets pages here, so waits cannot cycle."""

    QUEUES = (BOOTSTRAP, WAITING, LOADING, RUNNING, IN_FLIGHT)
    ADMITTING_QUEUE = WAITING

    def __init__(
        self,
        cache: CacheManager,
        page_size: int,
        chunk_tokens: int,
        max_running_requests: int,
        policies: Policies,
        attention_share: float = 0.0,
    ) -> None:
        limits = (page_size, chunk_tokens, max_running_requests)
        super().__init__(cache, *limits, policies, attention_share)
        # The first page that decode lacks, for each reserved request with an offer still to come.
        self._next_page: dict[Request, int] = {}
        self._hybrid_first_pages: dict[Request, Mapping[str, int]] = {}  # likewise

    def reserved(
        self,
        request: Request,
        first_page: int,
        hybrid_first_pages: Mapping[str, int] | None = None,
    ) -> None:
        """Decode has room for the request, and needs none of its pages before these."""
        self._hybrid_first_pages[request] = hybrid_first_pages or {}
        self._next_page[request] = first_page
        self._move(request, WAITING)

    def record(self, scheduled: ScheduledTokens) -> None:
        super().record(scheduled)
        if scheduled.samples:
            self._move(scheduled.request, IN_FLIGHT)

    def take_ready_pages(self) -> list[ReadyPages]:
        """What became readable since the last call: cached pages at once, then chunk by chunk."""
        offers = []
        for request in (*self.queues[RUNNING].values(), *self.queues[IN_FLIGHT].values()):
            start_page = self._next_page.get(request)
            if start_page is None:
                continue
            end_page, last = request.computed_tokens // self.page_size, request.queue == IN_FLIGHT
            if last:
                end_page = pages_for(request.prompt_tokens, self.page_size)
                del self._next_page[request]
            elif end_page > start_page:
                self._next_page[request] = end_page
            else:
                continue
            hybrid = self._hybrid_first_pages[request] if last else None
            pages = self.cache.pages_to_send(request.held_allocation, start_page, end_page, hybrid)
            offers.append(ReadyPages(request, pages, last))
        return offers

    def release(self, request: Request) -> None:
        self._next_page.pop(request, None)
        self._hybrid_first_pages.pop(request, None)
        super().release(request)

    def _plan(self) -> list[ScheduledTokens]:
        if self.queues[WAITING] and self._has_row():
            self._admit_queued(self._take_room)
        return self._build_batch(list(self.queues[RUNNING].values()))

    def _has_row(self) -> bool:
        return len(self.queues[LOADING]) + len(self.queues[RUNNING]) < self.max_running_requests

    def _take_room(self, request: Request, room: RoomShares) -> bool:
        return self._has_row() and self._admit(request)

    def _check_fits(self, request: Request) -> None:
        if request.prompt_tokens > self.pool_tokens:
            raise RequestRejected(
                f"The prompt has {request.prompt_tokens} tokens, "
                f"and the prefill worker's pool holds {self.pool_tokens}."
            )
