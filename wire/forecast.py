"""What a request's pages are worth as time passes, and what making room would cost a worker.

Worth is in expected hits for each second that a page is held. Routers learn it, and workers evict
by it.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from wire import relay_pb2 as pb

# A curve has a worth for each span between these ages, and none after the last, at about 3 hours.
AGES_S = (0.0, *(2 ** (step / 2) for step in range(-2, 28)))
# It falls with age, so pages that nothing is known of go in LRU order.
DEFAULT_CURVE = tuple(0.25 / (age_s + 4) for age_s in AGES_S[1:])


class ReuseForecast(NamedTuple):
    """Ages count from when the worker releases the request, or gets this if that is later."""

    own: Sequence[float] = DEFAULT_CURVE
    shared: Sequence[float] = DEFAULT_CURVE
    shared_pages: int = 0  # at the prompt's start, that other conversations have too
    retention_s: float = 0.0  # that its client asked for

    def to_message(self) -> pb.Forecast:
        return pb.Forecast(**self._asdict())

    @classmethod
    def from_message(cls, message: pb.Forecast) -> "ReuseForecast":
        """A router of an earlier release sends none."""
        # A worker keeps one for each cached prompt, and arrays are a tenth of the size.
        own, shared = (array("f", each) or DEFAULT_CURVE for each in (message.own, message.shared))
        return cls(own, shared, message.shared_pages, message.retention_s)


class EvictionRun(NamedTuple):
    """Pages that a worker would evict together. Free pages are a run with no worth."""

    tokens: int
    worth: float = 0.0
    age_s: float = 0.0
