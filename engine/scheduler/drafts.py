"""Finds pages for a step's draft tokens, and afterwards keeps only those that were accepted."""

from collections.abc import Callable

from engine.scheduler.request import Request, ScheduledTokens
from kvstore.cache_manager import CacheManager
from wire.keys import pages_for


class DraftScheduler:
    """From `add` until `record`, no other step may be running or be planned."""

    def __init__(
        self, cache: CacheManager, page_size: int, record: Callable[[ScheduledTokens], None]
    ) -> None:
        self._cache = cache
        self._page_size = page_size
        self._record = record
        self.accepted_tokens = self.rejected_tokens = 0

    def room(self, request: Request) -> int:
        """The most draft tokens that a decoding request's step could take, given free pages."""
        if request.replayed_tokens or not request.output_tokens:
            return 0
        # The answer's last token is never computed.
        tokens = request.max_tokens - request.output_tokens - 1
        if self._cache.uses_checkpoints:
            own_end = request.total_tokens
            return min(tokens, self._cache.draft_limit(own_end - 1) - own_end)
        return tokens

    def add(self, scheduled: ScheduledTokens, tokens: int, spare_pages: int) -> ScheduledTokens:
        """Lengthens an entry of a plan by up to `tokens` of its `room`.

        It takes pages only if `spare_pages` are left, since it keeps them even if it is rejected.
        """
        allocation, own_end = scheduled.request.held_allocation, scheduled.end_token
        total_pages = pages_for(own_end + tokens, self._page_size)
        if not self._cache.grow(allocation, total_pages, spare_pages):
            tokens = min(tokens, -own_end % self._page_size)
        if not (tokens and self._cache.begin_draft(allocation, own_end - 1, own_end + tokens)):
            return scheduled
        return scheduled._replace(end_token=own_end + tokens, draft_tokens=tokens)

    def record(self, scheduled: ScheduledTokens, accepted_tokens: int) -> None:
        """In place of the scheduler's, once the step is over and the request has those tokens.

        Rejected ones stay uncomputed, so their pages are private until they are written again.
        """
        request, start_token = scheduled.request, scheduled.start_token
        rejected_tokens = scheduled.draft_tokens - accepted_tokens
        self.accepted_tokens += accepted_tokens
        self.rejected_tokens += rejected_tokens
        self._cache.end_draft(request.held_allocation, start_token, is_whole=not rejected_tokens)
        end_token = scheduled.end_token - rejected_tokens
        if rejected_tokens and self._cache.replays_after_rejection:
            request.replayed_tokens = end_token - start_token
        else:
            self._record(scheduled._replace(end_token=end_token))
