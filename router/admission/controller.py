"""Decides whether a request is placed, refused or set aside. Like a scheduler, it does no I/O.

A request is refused at arrival or never. One whose client is expected to leave before it is served
is *set aside*: it has no workers, so it takes nobody's turn. It is placed once it would be in time
after all, or once its client has stayed longer than expected.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, Literal

from router.admission.calibration import AnswerLengths, WaitCorrection
from router.admission.client import ClientTerms
from router.admission.deadlines import Deadline
from router.admission.patience import Patience, outlasted_s
from router.admission.quotas import Quotas
from router.admission.refusal import Refusal
from router.admission.waits import Demand, Wait, WaitPredictor, Waits
from router.dispatch.request import RequestT, RoutedRequest
from router.routing.policy import Route
from router.tenants.tenant import Tenant
from wire.load import LoadReport
from wire.settings import Role, Settings

REVIEW_INTERVAL_S = 0.1
# A long queue is reviewed less often, so that reviews take a fixed share of the time.
REVIEW_INTERVAL_PER_REQUEST_S = 0.001
# While conversations are running, a new one may wait only this share of what their turns may.
NEW_CONVERSATION_SHARE = 0.6
# A client counts as having given up only if idle workers would have been this much quicker.
_DELAYED_SHARE = 0.9

Verdict = Refusal | Literal["place", "set_aside"]


@dataclass(eq=False, slots=True)
class _Ticket:
    arrived_s: float
    demand: Demand | None = None  # of its latest attempt, or of the one that it was not given
    attempt_id: str | None = None  # while that demand is added
    is_charged: bool = False
    is_aside: bool = False
    predicted: Waits | None = None  # at its arrival, uncorrected, unless it has been set aside
    first_token_s: float | None = None


@dataclass(eq=False, slots=True)
class _Episode:
    """What is learned of a tenant while it has requests open. So a pause forgives everything."""

    tickets: dict[RoutedRequest, _Ticket] = field(default_factory=dict)  # those with a `client`
    first_bytes: Patience = field(default_factory=Patience)
    whole_stream: Patience = field(default_factory=Patience)
    correction: WaitCorrection = field(default_factory=WaitCorrection)
    aside: int = 0
    last_turn_s: float = -math.inf  # of a running conversation
    retries_until_s: float = -math.inf  # refused requests have been told to return until then


class AdmissionController(Generic[RequestT]):
    def __init__(self, settings: Settings) -> None:
        self.waits = WaitPredictor()
        self._ttft_target_s = settings.ttft_target
        self._quotas = Quotas(settings.max_queued_requests)
        self._tickets: dict[RequestT, _Ticket] = {}
        self._unanswered: dict[RequestT, _Ticket] = {}  # the oldest first
        self._by_attempt: dict[str, Demand] = {}
        self._episodes: dict[str, _Episode] = {}
        self._answer_lengths: defaultdict[str, AnswerLengths] = defaultdict(AnswerLengths)
        self._reviewed_s = -math.inf
        self._has_timeouts = False

    def remove_worker(self, worker_id: str) -> None:
        """Its id may come back, with none of these prompts."""
        for demand in self._by_attempt.values():
            if demand.computer == worker_id:
                demand.computer = ""
        self.waits.remove_worker(worker_id)

    # ---- Arrivals

    def check_quotas(self, tenant: Tenant, now_s: float) -> Refusal | None:
        """It needs no prompt, so a flood is refused before it is tokenised."""
        if refusal := self._quotas.check_limits(tenant, now_s):
            return refusal
        if not self._quotas.is_full(tenant):
            return None
        return self._quotas.refuse_full(tenant, self._queued_for(now_s), now_s)

    def judge(self, request: RequestT, route: Route, now_s: float) -> Verdict:
        """Of a request that has just been `opened`, were it to take `route`."""
        ticket, client = self._tickets[request], request.client
        ticket.demand = self._demand(request, route)
        if client is None:
            return "place"
        episode = self._episodes[request.tenant.name]
        if is_turn := route.prefix_history.turns > 0:
            episode.last_turn_s = now_s
        deadlines = list(self._deadlines(client, episode, now_s))
        if not deadlines or not (predicted := self.waits.predict(ticket.demand, now_s)):
            return "place"
        waits, is_late, refusals = episode.correction.apply(predicted), False, []
        for deadline in deadlines:
            wait = _wait_for(deadline, waits, client)
            allowed_s = deadline.allowed_wait_s(wait)
            if not is_turn and now_s - episode.last_turn_s < deadline.limit_s:
                allowed_s *= NEW_CONVERSATION_SHARE
            if wait.queue_s > allowed_s:
                is_late = True
                if deadline.refuses:
                    refusals.append((wait.queue_s - allowed_s, wait, deadline))
        if refusals:
            return _refuse(episode, *max(refusals), now_s)
        if is_late and client.prompts == 1:
            self._set_aside(request, ticket)
            return "set_aside"
        ticket.predicted = predicted
        return "place"

    # ---- A request's life

    def opened(self, request: RequestT, now_s: float) -> None:
        ticket = self._tickets[request] = self._unanswered[request] = _Ticket(now_s)
        self._quotas.opened(request, request.tenant, now_s)
        if request.client:
            if request.tenant.name not in self._episodes:
                self._episodes[request.tenant.name] = _Episode()
            self._episodes[request.tenant.name].tickets[request] = ticket
            self._has_timeouts |= request.client.timeout_s is not None

    def placed(self, request: RequestT, attempt_id: str, route: Route, now_s: float) -> None:
        ticket = self._tickets[request]
        if not ticket.is_charged:
            ticket.is_charged = True
            self._quotas.charge(request.tenant, route.work_tokens, now_s)
        ticket.attempt_id = attempt_id
        ticket.demand = self._by_attempt[attempt_id] = self._demand(request, route)
        self.waits.add(ticket.demand)

    def unplaced(self, request: RequestT) -> None:
        ticket = self._tickets[request]
        if ticket.attempt_id is not None:
            self.waits.remove(self._by_attempt.pop(ticket.attempt_id))
            ticket.attempt_id = None

    def report(self, worker_id: str, report: LoadReport, now_s: float) -> None:
        self.waits.report(worker_id, report, now_s)
        for attempt_id, work in report.started.items():
            if demand := self._by_attempt.get(attempt_id):
                self.waits.remove(demand)
                # A decode worker takes over a prompt whose hand-off has failed.
                demand.computer, demand.work, demand.is_started = worker_id, work, True
                self.waits.add(demand)

    def answered(self, request: RequestT, now_s: float) -> None:
        """An attempt has given its first token."""
        ticket = self._tickets[request]
        assert ticket.demand is not None
        self.waits.remove(ticket.demand)
        ticket.demand.is_answered = True
        self.waits.add(ticket.demand)
        if self._unanswered.pop(request, None) is None:
            return
        ticket.first_token_s, age_s = now_s, now_s - ticket.arrived_s
        self._quotas.answered(request, request.tenant)
        if request.client:
            episode = self._episodes[request.tenant.name]
            if request.client.streamed:
                episode.first_bytes.stayed(age_s, now_s)
            if ticket.predicted and not request.recoveries:
                episode.correction.first_token_took(age_s, ticket.predicted)

    def closed(self, request: RequestT, now_s: float, *, client_left: bool) -> None:
        """Call `unplaced` first."""
        ticket, tenant = self._tickets.pop(request), request.tenant
        self._unanswered.pop(request, None)
        self._quotas.closed(request, tenant)
        self._quotas.charge(tenant, request.output_tokens, now_s)
        if request.output_tokens and not client_left:
            self._answer_lengths[tenant.name].add(request.output_tokens, request.max_tokens)
        if client := request.client:
            episode = self._episodes[tenant.name]
            del episode.tickets[request]
            episode.aside -= ticket.is_aside
            if not episode.tickets:
                del self._episodes[tenant.name]
            elif client_left:
                self._learn_from_leave(client, ticket, episode, now_s)
            else:
                _learn_from_stay(request, client, ticket, episode, now_s)

    # ---- Reviews

    @property
    def next_review_s(self) -> float | None:
        if not (self._has_timeouts and self._episodes):
            return None
        per_request_s = REVIEW_INTERVAL_PER_REQUEST_S * len(self._tickets)
        return self._reviewed_s + max(REVIEW_INTERVAL_S, per_request_s)

    def review(self, now_s: float) -> Iterator[tuple[RequestT, bool]]:
        """Yields each request to set aside with True, and each to place with False.

        The caller must do so before it takes the next.
        """
        self._reviewed_s, self._has_timeouts = now_s, False
        for episode in self._episodes.values():
            self._has_timeouts |= _review_patience(episode, now_s)
        self._has_timeouts |= any(r.client and r.client.timeout_s for r in self._unanswered)
        aside = [request for request, ticket in self._unanswered.items() if ticket.is_aside]
        for request in self._too_late(now_s) if self._has_timeouts else ():
            self._set_aside(request, self._tickets[request])
            yield request, True
        for request in aside:
            if (ticket := self._tickets.get(request)) and self._is_in_time(request, now_s, 1):
                ticket.is_aside = False
                self._episodes[request.tenant.name].aside -= 1
                yield request, False

    def check(self) -> None:
        aside = Counter(r.tenant.name for r, ticket in self._tickets.items() if ticket.is_aside)
        assert aside == Counter({name: each.aside for name, each in self._episodes.items()})
        assert not aside or self.next_review_s is not None
        assert self._by_attempt.keys() == {r.attempt.id for r in self._tickets if r.attempt}
        assert self._by_attempt or not list(self.waits.unfinished_workers())

    def _too_late(self, now_s: float) -> list[RequestT]:
        """Takes the queue off the backlogs, and puts back in order what is still in time."""
        queued = [
            (request, ticket.demand)
            for request, ticket in self._unanswered.items()
            if ticket.attempt_id and ticket.demand and not ticket.demand.is_started
        ]
        behind = Counter(demand.computer for _, demand in queued)
        for _, demand in queued:
            self.waits.remove(demand)
        late = []
        for request, demand in queued:
            behind[demand.computer] -= 1
            # The last in line takes nobody's turn.
            if behind[demand.computer] and not self._is_in_time(request, now_s, 0.5):
                late.append((request, demand))
            else:
                self.waits.add(demand)
        for _, demand in late:
            self.waits.add(demand)
        return [request for request, _ in late]

    def _is_in_time(self, request: RequestT, now_s: float, reserve_share: float) -> bool:
        """Whether it is worth a place in line. Its demand must not be added."""
        ticket, client = self._tickets[request], request.client
        if client is None or client.prompts > 1 or ticket.demand is None:
            return True
        episode, age_s = self._episodes[request.tenant.name], now_s - ticket.arrived_s
        timeouts = [
            deadline
            for deadline in self._deadlines(client, episode, now_s)
            if deadline.is_timeout and age_s <= outlasted_s(deadline.limit_s)
        ]
        if not timeouts or not (predicted := self.waits.predict(ticket.demand, now_s)):
            return True
        waits = episode.correction.apply(predicted)
        for deadline in timeouts:
            wait = _wait_for(deadline, waits, client)
            is_as_admitted = age_s + wait.queue_s <= deadline.allowed_wait_s(wait)
            has_reserve = deadline.spare_s(wait, age_s) >= reserve_share * deadline.reserve_s(wait)
            if not (is_as_admitted or has_reserve):
                if ticket.predicted:
                    first_s = age_s + waits.first.queue_s + waits.first.alone_s
                    episode.correction.first_token_took(first_s, ticket.predicted)
                return False
        return True

    def _set_aside(self, request: RequestT, ticket: _Ticket) -> None:
        ticket.is_aside, ticket.predicted, self._has_timeouts = True, None, True
        self._episodes[request.tenant.name].aside += 1

    def _deadlines(
        self, client: ClientTerms, episode: _Episode, now_s: float
    ) -> Iterator[Deadline]:
        if self._ttft_target_s is not None:
            yield Deadline(self._ttft_target_s, False, refuses=True, is_timeout=False)
        if client.timeout_s is not None:
            yield Deadline(client.timeout_s, not client.streamed, refuses=True)
        if not self._has_timeouts:
            return
        # One late request at a time is set aside all the same, to see whether clients still leave.
        refuses = (
            self._ttft_target_s is None
            and client.timeout_s is None
            and episode.aside > 0
            and episode.first_bytes.is_certain(now_s)
        )
        if (learned_s := episode.first_bytes.timeout_s(client.id)) is not None:
            yield Deadline(learned_s, not client.streamed, refuses)
        if client.streamed and (whole_s := episode.whole_stream.timeout_s(client.id)) is not None:
            yield Deadline(whole_s, True, refuses and learned_s is not None)

    def _learn_from_leave(
        self, client: ClientTerms, ticket: _Ticket, episode: _Episode, now_s: float
    ) -> None:
        age_s = now_s - ticket.arrived_s
        waits = self.waits.predict(ticket.demand, now_s) if ticket.demand else None
        if waits is None or (client.timeout_s or math.inf) <= outlasted_s(age_s):
            return
        is_reading = client.streamed and ticket.first_token_s is not None
        if is_reading or not client.streamed:
            was_delayed = waits.last.alone_s < _DELAYED_SHARE * age_s
        else:
            was_delayed = waits.first.alone_s < _DELAYED_SHARE * age_s
        if not was_delayed:
            return
        self._has_timeouts = True
        if not is_reading:
            episode.first_bytes.left(age_s, client.id, now_s)
        # Only a client that leaves in mid-stream shows that a timeout covers the whole answer.
        if is_reading or (client.streamed and episode.whole_stream.has_evidence):
            episode.whole_stream.left(age_s, client.id, now_s)

    def _demand(self, request: RequestT, route: Route) -> Demand:
        tenant, done_tokens = request.tenant, request.output_tokens
        expected = self._answer_lengths[tenant.name].expected_tokens(request.max_tokens)
        tokens = (request.prompt_tokens + done_tokens, max(expected - done_tokens, 1))
        return self.waits.demand(tenant.share, request.priority, route, *tokens)

    def _queued_for(self, now_s: float) -> Role:
        demand = next(reversed(self._unanswered.values())).demand
        waits = self.waits.predict(demand, now_s) if demand else None
        return waits.first.role if waits else "decode"


def _wait_for(deadline: Deadline, waits: Waits, client: ClientTerms) -> Wait:
    if not deadline.is_for_last_token:
        return waits.first
    other_prompts_s = (client.prompts - 1) * waits.first.alone_s
    return waits.last._replace(alone_s=waits.last.alone_s + other_prompts_s)


def _refuse(
    episode: _Episode, excess_s: float, wait: Wait, deadline: Deadline, now_s: float
) -> Refusal:
    """Each is told to return after the one before, but by the time that today's queue is done."""
    own_s = min(wait.alone_s, wait.queue_s - excess_s)
    after_s = min(max(excess_s, episode.retries_until_s - now_s) + own_s, wait.queue_s)
    episode.retries_until_s = now_s + after_s
    token = "last" if deadline.is_for_last_token else "first"
    message = (
        f"The server is overloaded: the {token} token would take about "
        f"{wait.alone_s + wait.queue_s:.1f} s, too long for a limit of {deadline.limit_s:.1f} s."
    )
    return Refusal("wait", math.ceil(after_s), message, wait.role)


def _learn_from_stay(
    request: RoutedRequest, client: ClientTerms, ticket: _Ticket, episode: _Episode, now_s: float
) -> None:
    age_s = now_s - ticket.arrived_s
    (episode.whole_stream if client.streamed else episode.first_bytes).stayed(age_s, now_s)
    if ticket.predicted and ticket.demand and ticket.first_token_s and not request.recoveries:
        length_ratio = request.output_tokens / ticket.demand.output_tokens
        episode.correction.answer_took(now_s - ticket.first_token_s, ticket.predicted, length_ratio)


def _review_patience(episode: _Episode, now_s: float) -> bool:
    """Returns whether there is anything left to learn from."""
    if not (episode.first_bytes.has_evidence or episode.whole_stream.has_evidence):
        return episode.aside > 0
    silent_s, streams_s = [], []
    for request, ticket in episode.tickets.items():
        is_streamed = request.client is not None and request.client.streamed
        if is_streamed:
            streams_s.append(now_s - ticket.arrived_s)
        if not is_streamed or ticket.first_token_s is None:
            silent_s.append(now_s - ticket.arrived_s)
    episode.first_bytes.review(silent_s, now_s)
    episode.whole_stream.review(streams_s, now_s)
    return True
