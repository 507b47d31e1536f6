"""Forecasts what each request's pages will be worth, from how earlier requests were followed.

A prompt has two parts, which return for different reasons. Its own part returns with the
conversation's next turn, some time after the answer ends. The part that it shares with other
conversations, such as a system prompt or a document, returns when another one begins.
"""

import math
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from router.routing.displacement import UsualReuse
from router.routing.hints import CacheHints
from router.routing.history import ConversationTracker, PrefixHistory
from router.routing.return_times import (
    UNKNOWN,
    Absence,
    ReturnTimes,
    delayed_worth_curve,
    return_chance,
    worth_curve,
)
from wire.forecast import ReuseForecast
from wire.keys import PageKey

MAX_NAMED_CONVERSATIONS = 1 << 15

_FINISH_LEVELS = {"stop": 0, "tool_calls": 1, "length": 2, None: 3}  # None: it was cut short
# In place of a last gap: the turn is its conversation's first, or only its client says it is not.
_FIRST, _ONLY_NAMED = UNKNOWN - 1, UNKNOWN - 2
_ANSWER_WEIGHT = 1 / 64  # of each answer's time, in their running mean


class _TurnLevels(NamedTuple):
    tenant: int
    turns: int
    new_pages: int
    added_pages: int  # the same, but only of a later turn, where they say something else
    last_gap: int
    finish: int = UNKNOWN
    answer_tokens: int = UNKNOWN


@dataclass(eq=False, slots=True)
class SeenTurn:
    levels: _TurnLevels
    history: PrefixHistory
    pages: int
    retention_s: float
    workers: Sequence[int]  # the serial numbers of those that it was first placed on
    shared: Absence | None  # of its shared part, since its conversation began
    sharers: int  # the conversations before its own that began with that part
    first_token_s: float | None = None
    own: Absence | None = None  # once its answer has ended
    has_returned: bool = False


class ReuseForecaster:
    def __init__(self) -> None:
        self._conversations = ConversationTracker[SeenTurn]()
        self._named: OrderedDict[bytes, SeenTurn] = OrderedDict()  # the oldest first
        self._own = ReturnTimes(len(_TurnLevels._fields))
        self._shared = ReturnTimes(3)
        self._answer_s = 0.0

    # ---- Asking

    def trace_back(self, keys: Sequence[PageKey], now_s: float) -> PrefixHistory:
        return self._conversations.trace_back(keys, now_s)[0]

    def last_workers(self, hints: CacheHints) -> Sequence[int]:
        """Of the conversation that a client names."""
        turn = self._named.get(hints.conversation)
        return turn.workers if turn else ()

    def usual_reuse(self) -> UsualReuse:
        return self._own.usual

    def usual_turn_s(self) -> float:
        """From one first token of a conversation to its next request."""
        return self._answer_s + 1 / self._own.usual.worth

    def forecast(self, turn: SeenTurn) -> ReuseForecast:
        rates = self._own.rates(bytes(turn.levels))
        own = worth_curve(rates) if turn.own else delayed_worth_curve(rates, self._answer_s)
        if turn.shared is None:
            return ReuseForecast(own.tolist(), retention_s=turn.retention_s)
        shared = worth_curve(self._shared.rates(turn.shared.levels)).clip(min=own)
        shared_pages = turn.history.shared_pages
        return ReuseForecast(own.tolist(), shared.tolist(), shared_pages, turn.retention_s)

    def return_chance(self, turn: SeenTurn, within_s: float) -> float:
        """That its next turn comes within so long of its answer's end."""
        return return_chance(self._own.rates(bytes(turn.levels)), within_s)

    # ---- Learning

    def begin(
        self,
        keys: Sequence[PageKey],
        tenant_name: str,
        hints: CacheHints,
        workers: Sequence[int],
        arrived_s: float,
    ) -> SeenTurn:
        """Call it once for each request, when it is first placed."""
        history, before = self._conversations.trace_back(keys, arrived_s)
        tenant_level = zlib.crc32(tenant_name.encode()) % UNKNOWN
        turns_level, gap_level, shared, sharers = _level(history.turns), _FIRST, None, 0
        if before:
            _mark_returned(before, history.known_pages, arrived_s)
        if before and history.turns:
            shared, sharers = before.shared, before.sharers
            gap_level = _level(arrived_s - before.own.start_s if before.own else 0, doublings=2)
        elif before:
            if before.shared and 2 * history.known_pages > before.history.shared_pages:
                before.shared.end(arrived_s)
            is_same_part = history.known_pages < 2 * before.history.shared_pages
            sharers = 1 + (before.sharers if is_same_part else before.history.turns)
            idle_level = _level(history.idle_s, doublings=2)
            shared = Absence(bytes((tenant_level, _level(sharers), idle_level)), arrived_s)
            self._shared.add(shared)
        if not history.turns and (named := self._named.get(hints.conversation)):
            turns_level, gap_level = named.levels.turns, _ONLY_NAMED
        new_level = _level(len(keys) - history.known_pages)
        added_level = new_level if history.turns else _FIRST
        levels = _TurnLevels(tenant_level, turns_level, new_level, added_level, gap_level)
        retention_s = hints.retention_s or 0.0
        turn = SeenTurn(levels, history, len(keys), retention_s, workers, shared, sharers)
        self._conversations.note(keys, history, turn, arrived_s)
        if hints.conversation:
            self._named[hints.conversation] = turn
            self._named.move_to_end(hints.conversation)
            if len(self._named) > MAX_NAMED_CONVERSATIONS:
                self._named.popitem(last=False)
        return turn

    def end(
        self, turn: SeenTurn, output_tokens: int, finish_reason: str | None, now_s: float
    ) -> None:
        if turn.first_token_s is not None:
            self._answer_s += _ANSWER_WEIGHT * (now_s - turn.first_token_s - self._answer_s)
        finish_level = _FINISH_LEVELS.get(finish_reason, 0)
        turn.levels = turn.levels._replace(finish=finish_level, answer_tokens=_level(output_tokens))
        turn.own = Absence(bytes(turn.levels), now_s)
        if turn.pages > turn.history.shared_pages and not turn.has_returned:
            self._own.add(turn.own)

    def expect(self, turn: SeenTurn, keys: Sequence[PageKey], now_s: float) -> None:
        """Its next turn will begin with `keys`, which a chat template has made of its history."""
        turn.pages = len(keys)
        self._conversations.note(keys, turn.history, turn, now_s)


def _mark_returned(turn: SeenTurn, known_pages: int, now_s: float) -> None:
    """Its own part has returned if most of it has."""
    if 2 * known_pages > turn.history.shared_pages + turn.pages:
        turn.has_returned = True
        if turn.own:
            turn.own.end(now_s)


def _level(amount: float, doublings: int = 1) -> int:
    return min(int(math.log2(1 + max(amount, 0)) / doublings), _ONLY_NAMED - 1)
