"""By when a request needs a token, and how much of that time it may spend behind others."""

from typing import NamedTuple

from router.admission.waits import Wait, Waits

# Kept back for a prediction's error: a share of the time to spare, a smaller one if that is long.
_MOST_RESERVE_SHARE = 0.25
_LEAST_RESERVE_SHARE = 0.1
_RESERVE_S = 2.0
# A request that is slow by itself may still wait this share of its deadline. Or a long prompt or
# answer would be refused whenever anything else was running.
_LEAST_WAIT_SHARE = 1 / 8


class Deadline(NamedTuple):
    limit_s: float  # from the request's arrival
    is_for_last_token: bool
    refuses: bool  # a request that would miss it. If not, that is only set aside
    is_timeout: bool = True  # the client leaves at it. If not, it is the operator's target

    def wait_of(self, waits: Waits, prompts: int = 1) -> Wait:
        if not self.is_for_last_token:
            return waits.first
        alone_s, queue_s, role = waits.last
        return Wait(alone_s + (prompts - 1) * waits.first.alone_s, queue_s, role)

    def is_near(self, waits: Waits) -> bool:
        return self.wait_of(waits).queue_s > _LEAST_WAIT_SHARE * self.limit_s

    def rests_on_length(self, waits: Waits) -> bool:
        """Whether a request that misses it would be in time, were its answer short."""
        return self.is_for_last_token and waits.first.queue_s <= self.allowed_wait_s(waits.first)

    def spare_s(self, waits: Waits | None) -> float:
        """What these waits leave of it, with no reserve. None stands for unknown ones."""
        wait = self.wait_of(waits) if waits else None
        return max(self.limit_s - wait.alone_s - wait.queue_s, 0) if wait else self.limit_s

    def margin_s(self, waits: Waits, reserve_share: float) -> float:
        """How long a request with these waits ahead of it may have waited already."""
        wait = self.wait_of(waits)
        return self.allowed_wait_s(wait, reserve_share) - wait.queue_s

    def allowed_wait_s(self, wait: Wait, reserve_share: float = 1) -> float:
        """From its arrival. `reserve_share` is of the usual reserve."""
        spare_s = max(self.limit_s - wait.alone_s, 0)
        reserve_s = min(
            _MOST_RESERVE_SHARE * spare_s, max(_RESERVE_S, _LEAST_RESERVE_SHARE * spare_s)
        )
        return max(spare_s - reserve_share * reserve_s, _LEAST_WAIT_SHARE * self.limit_s)
