"""Measured speeds, which say whether a page is quicker to read or to compute, and where.

Only full-attention pages are counted, since each stands for a page of tokens. The time includes
that of any sliding-window or recurrent state that moved with them.
"""

# A store found slow is not read, and so not measured. Forgetting is how it gets another chance.
STORE_MEMORY_S = 10.0
# A shorter read measures latency, and says little of a long one.
_LEAST_READ_PAGES = 4
_DECAY = 0.75


class MeasuredRate:
    """Seconds a page, over recent samples weighted by their size.

    A small sample is mostly overhead, so it also makes earlier ones fade by less.
    """

    def __init__(self) -> None:
        self._pages = self._elapsed_s = self._most_pages = 0.0

    def add(self, pages: float, elapsed_s: float) -> None:
        if not pages:
            return
        self._most_pages = max(self._most_pages, pages)
        decay = _DECAY ** (pages / self._most_pages)
        self._pages = self._pages * decay + pages
        self._elapsed_s = self._elapsed_s * decay + elapsed_s

    @property
    def page_s(self) -> float:
        """0 until measured."""
        return self._pages and self._elapsed_s / self._pages


class Rates:
    def __init__(self) -> None:
        self.compute = MeasuredRate()
        self.load = MeasuredRate()
        self.transfer = MeasuredRate()
        self.store = MeasuredRate()
        self._read_s = 0.0

    def note_read(self, pages: int, elapsed_s: float, now_s: float) -> None:
        if pages >= _LEAST_READ_PAGES:
            if now_s - self._read_s > STORE_MEMORY_S:
                self.store = MeasuredRate()
            self.store.add(pages, elapsed_s)
            self._read_s = now_s

    def computing_is_faster(self, now_s: float) -> bool:
        recent = now_s - self._read_s <= STORE_MEMORY_S
        return recent and 0 < self.compute.page_s < self.store.page_s
