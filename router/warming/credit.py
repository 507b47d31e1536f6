"""Switches warming off where it does not pay, and probes until it pays again."""

from typing import NamedTuple

# Each warming takes one credit until its outcome is known, so these also bound the unproven ones.
_FIRST_CREDITS = 48.0
_MOST_CREDITS = 256.0
# A warming that is wholly used earns 9, and a wasted one loses 3. So it pays from a quarter used.
_USED_CREDITS, _WASTED_CREDITS = 9.0, -3.0
_NEEDLESS_CREDITS = -1 / 8  # it cost the router a rendering, and the worker had every page
_PROBE_EVERY = 32  # of the answers, while there is no credit


class AnswerKind(NamedTuple):
    """So that a tenant's one-off questions do not switch warming off for its agents."""

    tenant: str
    calls_tool: bool
    is_first_turn: bool


class WarmingCredit:
    def __init__(self) -> None:
        self._credits = _FIRST_CREDITS

    def take(self) -> bool:
        """Whether to warm. One that is overtaken by its next turn never gets its credit back."""
        is_granted = self._credits >= 1
        self._add(-1 if is_granted else 1 / _PROBE_EVERY)
        return is_granted

    def settle(self, used_share: float) -> None:
        self._add(1 + used_share * _USED_CREDITS + (1 - used_share) * _WASTED_CREDITS)

    def settle_needless(self) -> None:
        self._add(1 + _NEEDLESS_CREDITS)

    def _add(self, credits: float) -> None:
        self._credits = min(max(self._credits + credits, 0), _MOST_CREDITS)


class AnswerCredits:
    """Of one kind of answer."""

    def __init__(self) -> None:
        self.awaiting = WarmingCredit()  # the router's own work, which any next turn repays
        self.computing = WarmingCredit()
        self.loading = WarmingCredit()
