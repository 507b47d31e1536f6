"""The `reuse` eviction policy: the pages with the fewest expected hits for their time go first.

The forecasts come from routers (router/routing/forecaster.py), which see all of a conversation.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from kvstore.radix.node import TreeNode
from wire.forecast import AGES_S, ReuseForecast

# Among their tenant's own, pages count for so much more during the lifetime that it asked for.
RETENTION_WEIGHT = 4


class PageWorth(NamedTuple):
    hits_per_s: float = 0.0
    weighted: float = 0.0  # by its client's hint
    until_s: float = math.inf  # when these change


@dataclass(eq=False, slots=True, weakref_slot=True)
class ReuseOutlook:
    """One request's forecast, for the nodes that it was the last to use."""

    forecast: ReuseForecast = field(default_factory=ReuseForecast)
    since_s: float = 0.0
    last_node: TreeNode | None = None  # once it has been released

    def worth(self, node: TreeNode, now_s: float) -> PageWorth:
        forecast, since_s = self.forecast, self.since_s
        is_shared = node.start_page + node.end_page < 2 * forecast.shared_pages  # most of it is
        curve = forecast.shared if is_shared else forecast.own
        span = max(bisect_right(AGES_S, now_s, key=lambda age_s: since_s + age_s), 1)
        if span > len(curve) or span == len(AGES_S):
            return PageWorth()
        weight = RETENTION_WEIGHT if AGES_S[span - 1] < forecast.retention_s else 1
        return PageWorth(curve[span - 1], weight * curve[span - 1], since_s + AGES_S[span])
