"""What admission knows of one open request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from router.admission.deadlines import Deadline
from router.admission.patience import outlasted_s
from router.admission.waits import Demand, Waits


@dataclass(eq=False, slots=True)
class Ticket:
    arrived_s: float
    relies_on_leaving: bool = False  # nothing else limits its wait in a queue
    demand: Demand | None = None  # of its latest attempt, or of the one that it was not given
    attempt_id: str | None = None  # while that demand is added
    charged_tokens: int = 0  # for its prompt
    is_computed: bool = False  # some attempt that has ended had started on that prompt
    predicted: Waits | None = None  # at its arrival and uncorrected, unless it has been set aside
    first_token_s: float | None = None
    kept_alive_s: float | None = None  # when it was last granted a keep-alive
    _next_review_s: float = -math.inf
    _reviewed_timeout_s: float = math.inf

    @property
    def is_queued(self) -> bool:
        """It has workers, and none has ever started on its prompt."""
        if self.is_computed or not (self.attempt_id and self.demand):
            return False
        return not self.demand.is_started

    def reviewed(self, timeouts: Sequence[Deadline], margin_s: float, now_s: float) -> None:
        """The finding stands for longer, the further the request is from being just in time."""
        self._reviewed_timeout_s = min(each.limit_s for each in timeouts)
        self._next_review_s = now_s + min(abs(margin_s) / 2, self._reviewed_timeout_s / 10)

    def is_due(self, timeouts: Sequence[Deadline], now_s: float) -> bool:
        is_stale = now_s >= self._next_review_s
        return any(is_stale or outlasted_s(t.limit_s) < self._reviewed_timeout_s for t in timeouts)
