"""What each page holds, so that a step which reads a wrong, stale or unfilled one fails."""

from collections.abc import Iterable, Sequence

from engine.scheduler.request import ScheduledTokens
from kvstore.memory.allocator import PageAllocator
from kvstore.memory.page_ids import FULL, STATE, WINDOW, page_ids
from wire.keys import PageKey, pages_for

# The key of the page that it was computed for, and how many of that page's tokens it has.
Content = tuple[PageKey, int]


class Memory:
    """Of one worker, by page id."""

    pool: PageAllocator  # of full-attention pages on the device, once the worker has one

    def __init__(self, page_size: int, window_tokens: int) -> None:
        self.page_size = page_size
        self.device: dict[int, Content | None] = {}
        self.host: dict[int, Content | None] = {}
        self._window_tokens = window_tokens

    def is_free(self, page: int) -> bool:
        return page < self.pool.total_pages and not self.pool._in_use[page]

    def read(self, page: int) -> Content | None:
        """What a peer reads. A free page counts as reused already."""
        return None if self.is_free(page) else self.device.get(page)

    def fill(self, pages: Sequence[int], contents: Iterable[Content | None]) -> None:
        assert not any(map(self.is_free, pages)), "a copy lands in a free page"
        self.device.update(zip(pages, contents, strict=True))

    def begin(self, scheduled: ScheduledTokens, keys: Sequence[PageKey]) -> None:
        """A step writes as early as it may. `keys` has one for the last page too, whole or not."""
        start_token, end_token = scheduled.start_token, scheduled.end_token
        self._expect(scheduled, keys, start_token, state_index=0)
        pages = self._pages(scheduled, keys, end_token, state_index=1, from_token=start_token)
        self.device.update(pages)

    def end(self, scheduled: ScheduledTokens, keys: Sequence[PageKey]) -> None:
        """And it reads as late as it may."""
        self._expect(scheduled, keys, scheduled.end_token, state_index=1)

    def _expect(
        self, scheduled: ScheduledTokens, keys: Sequence[PageKey], tokens: int, state_index: int
    ) -> None:
        for page, content in self._pages(scheduled, keys, tokens, state_index):
            if (found := self.device.get(page)) != content:
                raise AssertionError(
                    f"request {scheduled.request.id} reads {found} in page {page:#x}, for {content}"
                )

    def _pages(
        self,
        scheduled: ScheduledTokens,
        keys: Sequence[PageKey],
        tokens: int,
        state_index: int,
        from_token: int = 0,
    ) -> list[tuple[int, Content]]:
        """What the request's pages must hold once it has computed `tokens`."""
        size, tables = self.page_size, scheduled.request.tables
        end_page = pages_for(tokens, size)
        contents = [(keys[page], min(size, tokens - page * size)) for page in range(end_page)]
        first_tokens = {FULL: from_token}
        if WINDOW in tables:
            first_tokens[WINDOW] = max(from_token, scheduled.start_token - self._window_tokens + 1)
        pages: list[tuple[int, Content]] = []
        for component, first_token in first_tokens.items():
            if first_token < tokens:
                places = slice(first_token // size, end_page)
                ids = page_ids(component, tables[component][places])
                pages += zip(ids, contents[places], strict=True)
        if STATE in tables and tokens:
            pages.append((page_ids(STATE, tables[STATE])[state_index], contents[-1]))
        return pages
