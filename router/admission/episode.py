"""A tenant's deadlines, and what is learned about them while it has requests open.

It is all forgotten when the last of them ends. So nothing of one overload is held against the next.
"""

import math
from collections.abc import Iterator

from router.admission.calibration import WaitCorrection
from router.admission.client import ClientTerms
from router.admission.deadlines import Deadline
from router.admission.patience import Patience, Stay, outlasted_s
from router.admission.refusal import Refusal
from router.admission.ticket import Ticket
from router.admission.waits import Wait, Waits
from wire.settings import Role, Settings

# While conversations are running, a new one may wait only this share of what their turns may.
NEW_CONVERSATION_SHARE = 0.6
_TURN_MEMORY_S = 60.0
# A client counts as having given up only if idle workers would have been this much quicker.
_DELAYED_SHARE = 0.9
# Sooner than this, clients leave because they change their minds, and all ages look alike.
_LEAST_TIMEOUT_S = 0.5
# The wait in a queue of so many requests is limited by their number.
SHORT_QUEUE_REQUESTS = 16


class TenantEpisode:
    def __init__(self, settings: Settings) -> None:
        self.tickets: dict[Ticket, ClientTerms] = {}
        self.aside: dict[Ticket, Role] = {}  # with the role that it lacks
        self.correction = WaitCorrection()
        self._ttft_target_s = settings.ttft_target
        self._request_timeout_s = settings.request_timeout
        self._first_bytes = Patience()
        self._whole_stream = Patience()
        self._last_turn_s = -math.inf  # of a running conversation
        self._retries_until_s = -math.inf  # refused requests have been told to return until then

    @property
    def is_learning(self) -> bool:
        return self._first_bytes.has_evidence or self._whole_stream.has_evidence

    def deadlines(self, client: ClientTerms, now_s: float) -> Iterator[Deadline]:
        if self._ttft_target_s is not None:
            yield Deadline(self._ttft_target_s, False, refuses=True, is_timeout=False)
        if client.timeout_s is not None:
            yield Deadline(client.timeout_s, not client.streamed, refuses=True)
        if math.isfinite(self._request_timeout_s):
            yield Deadline(self._request_timeout_s, True, refuses=False)
        # One late request at a time is set aside all the same, to see whether clients still leave.
        may_refuse = self._ttft_target_s is None and bool(self.aside)
        is_certain = False
        if first := self._first_bytes.timeout_of(client.id):
            is_certain = client.timeout_s is None and first.is_certain(now_s)
            yield Deadline(first.timeout_s, not client.streamed, may_refuse and is_certain)
        if client.streamed and (whole := self._whole_stream.timeout_of(client.id)):
            is_certain |= _is_stated(whole.timeout_s, client) and whole.is_certain(now_s)
            yield Deadline(whole.timeout_s, True, may_refuse and is_certain)

    def relies_on_leaving(self, client: ClientTerms, queued_requests: int) -> bool:
        """Whether it is overloaded, with no deadline but what is learned from those that leave."""
        if self._ttft_target_s is not None or client.timeout_s is not None:
            return False
        has_learned = self._first_bytes.timeout_of(client.id) is not None
        return has_learned or queued_requests > SHORT_QUEUE_REQUESTS

    def note_turn(self, now_s: float) -> None:
        self._last_turn_s = now_s

    def allowed_wait_s(self, deadline: Deadline, wait: Wait, is_turn: bool, now_s: float) -> float:
        yields = not is_turn and now_s - self._last_turn_s < _TURN_MEMORY_S
        return deadline.allowed_wait_s(wait) * (NEW_CONVERSATION_SHARE if yields else 1)

    def refuse(self, excess_s: float, wait: Wait, deadline: Deadline, now_s: float) -> Refusal:
        """Each is told to return after the one before, but by the time that the queue is done."""
        own_s = min(wait.alone_s, wait.queue_s - excess_s)
        after_s = min(max(excess_s, self._retries_until_s - now_s) + own_s, wait.queue_s)
        self._retries_until_s = now_s + after_s
        token = "last" if deadline.is_for_last_token else "first"
        message = (
            f"The server is overloaded: the {token} token would take about "
            f"{wait.alone_s + wait.queue_s:.1f} s, which is not safely within the limit of "
            f"{deadline.limit_s:.1f} s."
        )
        return Refusal("wait", math.ceil(after_s), message, wait.role)

    # ---- Learning

    def answered(self, ticket: Ticket, now_s: float) -> None:
        client, age_s = self.tickets[ticket], now_s - ticket.arrived_s
        if client.streamed:
            self._first_bytes.stayed(_silent_stay(ticket, client, now_s))
        if ticket.predicted:
            self.correction.first_token_took(age_s, ticket.predicted)

    def stayed(self, ticket: Ticket, output_tokens: int, now_s: float) -> None:
        client = self.tickets[ticket]
        patience = self._whole_stream if client.streamed else self._first_bytes
        patience.stayed(Stay(now_s - ticket.arrived_s, client.id, now_s))
        if ticket.predicted and ticket.demand and ticket.first_token_s is not None:
            elapsed_s = now_s - ticket.first_token_s
            length_ratio = output_tokens / ticket.demand.output_tokens
            self.correction.answer_took(elapsed_s, ticket.predicted, length_ratio)

    def left(self, ticket: Ticket, waits: Waits, now_s: float) -> None:
        client = self.tickets[ticket]
        leave = Stay(now_s - ticket.arrived_s, client.id, now_s)
        is_reading = client.streamed and ticket.first_token_s is not None
        awaited = waits.first if client.streamed and not is_reading else waits.last
        if awaited.alone_s >= _DELAYED_SHARE * leave.age_s or leave.age_s < _LEAST_TIMEOUT_S:
            return
        if ticket.predicted and ticket.first_token_s is not None:
            self.correction.answer_cut_off(now_s - ticket.first_token_s, ticket.predicted)
        if not (is_reading or _is_stated(leave.age_s, client)):
            self._first_bytes.left(leave)
        # Only a client that leaves in mid-stream shows that a timeout covers the whole answer.
        if is_reading or (client.streamed and self._whole_stream.has_evidence):
            self._whole_stream.left(leave)

    def review(self, now_s: float) -> None:
        silent, streams = [], []
        for ticket, client in self.tickets.items():
            if client.streamed:
                streams.append(Stay(now_s - ticket.arrived_s, client.id, now_s))
            if not client.streamed or ticket.first_token_s is None:
                silent.append(_silent_stay(ticket, client, now_s))
        self._first_bytes.review(silent, now_s)
        self._whole_stream.review(streams, now_s)


def _silent_stay(ticket: Ticket, client: ClientTerms, now_s: float) -> Stay:
    """An unstated timeout may be a read timeout, which each keep-alive starts again."""
    kept_alive_s = ticket.kept_alive_s if client.timeout_s is None else None
    return Stay(now_s - (kept_alive_s or ticket.arrived_s), client.id, now_s)


def _is_stated(age_s: float, client: ClientTerms) -> bool:
    return client.timeout_s is not None and client.timeout_s <= outlasted_s(age_s)
