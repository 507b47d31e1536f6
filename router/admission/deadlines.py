"""By when a request needs a token, and how much of that time it may spend behind others."""

from typing import NamedTuple

from router.admission.waits import Wait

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

    def allowed_wait_s(self, wait: Wait) -> float:
        """For a request that has just arrived."""
        spare_s = self.limit_s - wait.alone_s
        return max(spare_s - self.reserve_s(wait), _LEAST_WAIT_SHARE * self.limit_s)

    def reserve_s(self, wait: Wait) -> float:
        spare_s = max(self.limit_s - wait.alone_s, 0)
        return min(_MOST_RESERVE_SHARE * spare_s, max(_RESERVE_S, _LEAST_RESERVE_SHARE * spare_s))

    def spare_s(self, wait: Wait, age_s: float) -> float:
        return self.limit_s - age_s - wait.queue_s - wait.alone_s
