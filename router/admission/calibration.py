"""What a router learns of a tenant's answers and waits, to correct its predictions."""

from collections import deque
from typing import NamedTuple

from router.admission.waits import Wait, Waits
from router.routing.cost import USUAL_OUTPUT_TOKENS

_REMEMBERED_ANSWERS = 32
_DECAY = 0.9
_MOST_RATIO = 4.0
# An answer that was cut off is taken to have needed this many times as long.
_CUT_OFF_RATIO = 1.1


class AnswerLength(NamedTuple):
    tokens: float
    is_guess: bool  # no recent answer says how long it will be


class AnswerLengths:
    def __init__(self) -> None:
        self._answers: deque[tuple[int, bool]] = deque(maxlen=_REMEMBERED_ANSWERS)

    def add(self, output_tokens: int, max_tokens: int) -> None:
        self._answers.append((output_tokens, output_tokens >= max_tokens))

    def expected(self, max_tokens: int) -> AnswerLength:
        """An answer that was cut off much shorter shows only that it would have been longer."""
        known = [
            max_tokens if is_cut else min(tokens, max_tokens)
            for tokens, is_cut in self._answers
            if not is_cut or 2 * tokens >= max_tokens
        ]
        if not known:
            return AnswerLength(min(max_tokens, USUAL_OUTPUT_TOKENS), is_guess=True)
        mean = sum(known) / len(known)
        known += [n for n, is_cut in self._answers if is_cut and mean < n < max_tokens / 2]
        return AnswerLength(sum(known) / len(known), is_guess=False)


class _Ratio:
    def __init__(self, least: float) -> None:
        self._least = least
        self._true_s = self._predicted_s = 0.0

    def add(self, true_s: float, predicted_s: float) -> None:
        # The first sample is met half-way.
        self._true_s = _DECAY * (self._true_s or predicted_s) + max(true_s, 0)
        self._predicted_s = _DECAY * (self._predicted_s or predicted_s) + predicted_s

    @property
    def value(self) -> float:
        if not self._predicted_s:
            return 1.0
        return min(max(self._true_s / self._predicted_s, self._least), _MOST_RATIO)


class WaitCorrection:
    """For what no prediction knows: later arrivals that go first, leavers, and store hits."""

    def __init__(self) -> None:
        self._queue = _Ratio(least=0.5)
        # Running requests share their steps, so admitting too many would make all of them late.
        self._answer = _Ratio(least=1)

    def first_token_took(self, elapsed_s: float, predicted: Waits) -> None:
        # A short wait is mostly noise.
        if predicted.first.queue_s > predicted.first.alone_s:
            self._queue.add(elapsed_s - predicted.first.alone_s, predicted.first.queue_s)

    def answer_took(self, elapsed_s: float, predicted: Waits, length_ratio: float) -> None:
        """`elapsed_s` is from the first token, and `length_ratio` is over the expected length."""
        alone_s, slowed_s = _answer_times_s(predicted)
        if slowed_s > alone_s:
            self._answer.add(elapsed_s - alone_s * length_ratio, slowed_s * length_ratio)

    def answer_cut_off(self, elapsed_s: float, predicted: Waits) -> None:
        """Without these, only the answers that were in time would correct anything."""
        alone_s, slowed_s = _answer_times_s(predicted)
        if elapsed_s * _CUT_OFF_RATIO > alone_s + slowed_s * self._answer.value:
            self.answer_took(elapsed_s * _CUT_OFF_RATIO, predicted, 1)

    def apply(self, predicted: Waits) -> Waits:
        first, last = predicted
        queue_s = first.queue_s * self._queue.value
        slowed_s = _answer_times_s(predicted)[1] * self._answer.value
        return Waits(
            Wait(first.alone_s, queue_s, first.role),
            Wait(last.alone_s, queue_s + slowed_s, last.role),
        )


def _answer_times_s(waits: Waits) -> tuple[float, float]:
    return waits.last.alone_s - waits.first.alone_s, waits.last.queue_s - waits.first.queue_s
