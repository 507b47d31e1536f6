"""Counts each warmed token as used or wasted, once the next turn has shown which."""

from collections.abc import Callable
from typing import NamedTuple

from router.warming.credit import WarmingCredit
from wire import relay_pb2 as pb


class NextTurnHits(NamedTuple):
    """From the start of its prompt, and only as far as that has the warmed pages."""

    device_tokens: int = 0
    any_tier_tokens: int = 0


class WarmingOutcomes:
    """Of one answer. A worker's report may come before or after the next turn's."""

    def __init__(self, count: Callable[[str, int], None]) -> None:
        """`count` takes an outcome and its tokens."""
        self._count = count
        self._unsettled: list[tuple[range, range, WarmingCredit]] = []
        self._hits: NextTurnHits | None = None

    def add(self, warmed: pb.Warmed, credit: WarmingCredit) -> None:
        if warmed.end_token > warmed.start_token:
            found_token = min(warmed.found_token, warmed.end_token)
            loaded = range(warmed.start_token, found_token)
            self._unsettled.append((loaded, range(found_token, warmed.end_token), credit))
        if self._hits is not None:
            self.settle(self._hits)

    def settle(self, hits: NextTurnHits) -> None:
        self._hits = hits
        while self._unsettled:
            loaded, computed, credit = self._unsettled.pop()
            # What was only loaded would have hit anyway, so it counts only on the device.
            used = _below(loaded, hits.device_tokens) + _below(computed, hits.any_tier_tokens)
            tokens = len(loaded) + len(computed)
            self._count("used", used)
            self._count("wasted", tokens - used)
            credit.settle(used / tokens)


def _below(tokens: range, end_token: int) -> int:
    return len(range(tokens.start, min(tokens.stop, end_token)))
