"""Decides whether a request is placed, refused or set aside. Like a scheduler, it does no I/O.

A request is refused at arrival or never. One whose client is expected to leave before it is served
is *set aside*: it has no workers, so it takes nobody's turn. It is placed once it would be in time
after all, or once its client has stayed longer than expected.

One that would thrash the cache is kept off the workers too, in recomputes.py.

Keep-alives stop a read timeout from expiring, so they are withheld wherever the cluster relies on
a client's leaving.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Generic, Literal

from router.admission.calibration import AnswerLength, AnswerLengths
from router.admission.deadlines import Deadline
from router.admission.episode import TenantEpisode
from router.admission.patience import outlasted_s
from router.admission.quotas import Quotas
from router.admission.recomputes import RecomputeQueue, must_wait, time_share
from router.admission.refusal import Refusal
from router.admission.ticket import Ticket
from router.admission.waits import Demand, WaitPredictor
from router.dispatch.request import RequestT
from router.routing.policy import Route
from router.tenants.tenant import Tenant
from wire.load import LoadReport
from wire.settings import Role, Settings

REVIEW_INTERVAL_S = 0.1
# A long queue is reviewed less often, so that reviews take a fixed share of the time.
REVIEW_INTERVAL_PER_REQUEST_S = 0.001

# A request keeps its place with less reserve than it takes to get one, or noise would move it.
_QUEUED_RESERVE_SHARE = 0.5
# Of the time that its timeout leaves to spare, the most for which a recomputation is held back.
_HELD_SPARE_SHARE = 0.25

Verdict = Refusal | Literal["place", "set_aside"]


class AdmissionController(Generic[RequestT]):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._waits = WaitPredictor()
        self._quotas = Quotas(settings.max_queued_requests)
        self.recomputes = RecomputeQueue[RequestT]()
        self._tickets: dict[RequestT, Ticket] = {}
        self._unanswered: dict[RequestT, Ticket] = {}  # the oldest first
        self._by_attempt: dict[str, Demand] = {}
        self._episodes: dict[str, TenantEpisode] = {}
        self._answer_lengths: defaultdict[str, AnswerLengths] = defaultdict(AnswerLengths)
        self._reviewed_s = -math.inf
        self._has_timeouts = False

    @property
    def unanswered(self) -> Collection[RequestT]:
        return self._unanswered

    # ---- Workers

    def add_worker(self, worker_id: str) -> None:
        self._waits.add_worker(worker_id)
        for episode in self._episodes.values():
            for ticket in episode.aside:
                ticket.demand = None  # so that it is routed again

    def remove_worker(self, worker_id: str) -> None:
        """Its id may come back, with none of these prompts."""
        for demand in self._by_attempt.values():
            if demand.computer == worker_id:
                demand.computer = ""
        self._waits.remove_worker(worker_id)

    def report(self, worker_id: str, report: LoadReport, now_s: float) -> None:
        self._waits.report(worker_id, report, now_s)
        for attempt_id, work in report.started.items():
            if demand := self._by_attempt.get(attempt_id):
                self._waits.remove(demand)
                # A decode worker takes over a prompt whose hand-off has failed.
                demand.computer, demand.work, demand.is_started = worker_id, work, True
                self._waits.add(demand)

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
        if client is None:
            return "place"
        episode = self._episodes[request.tenant.name]
        if is_turn := route.prefix_history.turns > 0:
            episode.note_turn(now_s)
        if not (deadlines := list(episode.deadlines(client, now_s))):
            return "place"
        ticket.demand = self._demand(request, route)
        if not (predicted := self._waits.predict(ticket.demand, now_s)):
            return "place"
        waits, missed = episode.correction.apply(predicted), []
        for deadline in deadlines:
            wait = deadline.wait_of(waits, client.prompts)
            excess_s = wait.queue_s - episode.allowed_wait_s(deadline, wait, is_turn, now_s)
            if excess_s > 0:
                missed.append((excess_s, wait, deadline))
        # A guess at the answer's length refuses nothing, since the first answers will settle it.
        is_guess = bool(missed) and self._answer_length(request).is_guess
        refusing = [
            (excess_s, wait, deadline)
            for excess_s, wait, deadline in missed
            if deadline.refuses and not (is_guess and deadline.rests_on_length(waits))
        ]
        if refusing:
            return episode.refuse(*max(refusing), now_s)
        if missed and client.prompts == 1:
            self._set_aside(request, max(missed)[1].role)
            return "set_aside"
        # Far from every deadline, a queue may be about to be cut short by one that is yet unknown.
        if any(each.is_near(waits) for each in deadlines):
            ticket.predicted = predicted
        return "place"

    def holds_back(self, request: RequestT, route: Route, now_s: float) -> bool:
        """Of one that was judged fit to place. If so, it is in `recomputes` until it is placed."""
        settings, client = self._settings, request.client
        policies = settings.eviction_policy, settings.route_policy, settings.schedule_policy
        if policies != ("reuse", "affinity", "fcfs") or client is None or client.prompts > 1:
            return False
        is_busy, has_line = self._is_busy(request, route), self.recomputes.has_line(request)
        if not must_wait(route, request.prompt_tokens, is_busy=is_busy, has_line=has_line):
            return False
        episode = self._episodes[request.tenant.name]
        deadlines = list(episode.deadlines(client, now_s))
        if not all(deadline.is_timeout for deadline in deadlines):
            return False  # the operator wants no wait that was not predicted
        ticket = self._tickets[request]
        ticket.demand, ticket.predicted = self._demand(request, route), None
        predicted = self._waits.predict(ticket.demand, now_s)
        waits = episode.correction.apply(predicted) if predicted else None
        spare_s = min((deadline.spare_s(waits) for deadline in deadlines), default=math.inf)
        self.recomputes.add(request, now_s + _HELD_SPARE_SHARE * spare_s, now_s)
        return True

    def may_recompute(
        self, first: RequestT, route: Route, workers: int, turn_s: float, now_s: float
    ) -> bool:
        """Of the first in its line, were it to take `route`.

        So many `workers` compute prompts, and a conversation that hits has a turn every `turn_s`.
        """
        if not (waits := self._waits.predict(self._demand(first, route), now_s)):
            return True
        alone_s, is_busy = waits.first.alone_s, self._is_busy(first, route)
        share = time_share(route, first.prompt_tokens, alone_s / turn_s, is_busy=is_busy)
        return self.recomputes.still_s(first, now_s) >= alone_s / (share * workers)

    # ---- A request's life

    def opened(self, request: RequestT, now_s: float) -> None:
        ticket = self._tickets[request] = self._unanswered[request] = Ticket(now_s)
        self._quotas.opened(request, request.tenant, now_s)
        if request.client:
            if request.tenant.name not in self._episodes:
                self._episodes[request.tenant.name] = TenantEpisode(self._settings)
            episode = self._episodes[request.tenant.name]
            episode.tickets[ticket] = request.client
            queued = self._quotas.queued_requests(request.tenant) - len(episode.aside)
            ticket.relies_on_leaving = episode.relies_on_leaving(request.client, queued)
            self._has_timeouts |= self._has_fixed_timeout(request)

    def placed(self, request: RequestT, attempt_id: str, route: Route, now_s: float) -> None:
        ticket = self._tickets[request]
        if request.attempts == 1:
            ticket.charged_tokens = route.work_tokens
            self._quotas.charge(request.tenant, route.work_tokens, now_s)
        ticket.attempt_id = attempt_id
        ticket.demand = self._by_attempt[attempt_id] = self._demand(request, route)
        self._waits.add(ticket.demand)

    def unplaced(self, request: RequestT) -> None:
        ticket = self._tickets[request]
        assert ticket.attempt_id is not None
        self._waits.remove(demand := self._by_attempt.pop(ticket.attempt_id))
        ticket.is_computed |= demand.is_started or demand.is_answered
        ticket.attempt_id = None

    def answered(self, request: RequestT, now_s: float) -> None:
        """An attempt has given its first token."""
        ticket = self._tickets[request]
        assert ticket.demand is not None
        self._waits.remove(ticket.demand)
        ticket.demand.is_answered = True
        self._waits.add(ticket.demand)
        if request.recoveries or request.attempts > 1:
            ticket.predicted = None  # its delay says nothing of the queue
        if self._unanswered.pop(request, None):
            ticket.first_token_s = now_s
            self._quotas.answered(request, request.tenant)
            if request.client:
                self._episodes[request.tenant.name].answered(ticket, now_s)

    def grant_keepalive(self, request: RequestT, now_s: float) -> bool:
        """Of a request's first choice. The caller must send one if it is granted."""
        if (ticket := self._unanswered.get(request)) is None:
            return True
        if self._is_aside(request) or (ticket.relies_on_leaving and ticket.is_queued):
            return False
        ticket.kept_alive_s = now_s
        return True

    def closed(self, request: RequestT, now_s: float, *, client_left: bool) -> None:
        """It must have no attempt."""
        ticket, tenant = self._tickets.pop(request), request.tenant
        self.recomputes.discard(request)
        self._unanswered.pop(request, None)
        self._quotas.closed(request, tenant)
        refund_tokens = 0 if ticket.is_computed else ticket.charged_tokens
        self._quotas.charge(tenant, request.output_tokens - refund_tokens, now_s)
        if request.output_tokens and not client_left:
            self._answer_lengths[tenant.name].add(request.output_tokens, request.max_tokens)
        if request.client is None:
            return
        episode = self._episodes[tenant.name]
        if not client_left:
            episode.stayed(ticket, request.output_tokens, now_s)
        elif ticket.demand and (waits := self._waits.predict(ticket.demand, now_s)):
            episode.left(ticket, waits, now_s)
            self._has_timeouts |= episode.is_learning
        del episode.tickets[ticket]
        episode.aside.pop(ticket, None)
        if not episode.tickets:
            del self._episodes[tenant.name]

    # ---- Reviews

    @property
    def next_review_s(self) -> float | None:
        if not (self.recomputes or (self._has_timeouts and self._episodes)):
            return None
        per_request_s = REVIEW_INTERVAL_PER_REQUEST_S * len(self._unanswered)
        return self._reviewed_s + max(REVIEW_INTERVAL_S, per_request_s)

    def review(self, now_s: float) -> Iterator[tuple[RequestT, bool]]:
        """Yields each request to set aside with True, and each to place with False.

        The caller must do so before it takes the next.
        """
        self._reviewed_s = now_s
        self._has_timeouts = any(map(self._has_fixed_timeout, self._unanswered))
        for episode in self._episodes.values():
            if episode.is_learning:
                episode.review(now_s)
            self._has_timeouts |= episode.is_learning or bool(episode.aside)
        aside = [request for request in self._unanswered if self._is_aside(request)]
        for request, role in self._too_late(now_s).items():
            self._set_aside(request, role)
            yield request, True
        youngest = {request.tenant.name: request for request in aside}
        for request in filter(self._unanswered.__contains__, aside):
            timeouts, name = self._timeouts(request, now_s), request.tenant.name
            if not self._late_for(request, timeouts, now_s) or (
                request is youngest[name] and self._is_worth_a_try(request, timeouts, now_s)
            ):
                del self._episodes[name].aside[self._tickets[request]]
                yield request, False

    def set_aside_requests(self) -> Counter[str]:
        """By the role that they lack. Recomputations that are held back count too."""
        roles = Counter[str](
            role for episode in self._episodes.values() for role in episode.aside.values()
        )
        for request in self.recomputes:
            demand = self._tickets[request].demand
            roles["decode" if demand and demand.computer == demand.decode else "prefill"] += 1
        return roles

    def check(self) -> None:
        aside = [request for request in self._tickets if self._is_aside(request)]
        assert all(request in self._unanswered and not request.attempt for request in aside)
        assert all(r in self._unanswered and not r.attempts for r in self.recomputes)
        assert not aside or self.next_review_s is not None
        assert self._by_attempt.keys() == {r.attempt.id for r in self._tickets if r.attempt}
        assert self._by_attempt or self._waits.is_empty

    def _too_late(self, now_s: float) -> dict[RequestT, Role]:
        """Takes the queue off the backlogs, and puts back in order what is still in time."""
        queued, due = [], {}
        for request, ticket in self._unanswered.items():
            if ticket.attempt_id and ticket.demand and not ticket.demand.is_started:
                queued.append((request, ticket.demand))
                if ticket.is_due(timeouts := self._timeouts(request, now_s), now_s):
                    due[request] = timeouts
        if not due:
            return {}
        behind = Counter(demand.computer for _, demand in queued)
        for _, demand in queued:
            self._waits.remove(demand)
        late = {}
        for request, demand in queued:
            behind[demand.computer] -= 1
            # The last in line takes nobody's turn.
            may_go = request in due and behind[demand.computer]
            if may_go and (role := self._late_for(request, due[request], now_s)):
                late[request] = role
            else:
                self._waits.add(demand)
        for request, demand in queued:
            if request in late:
                self._waits.add(demand)  # until it is unplaced
        return late

    def _timeouts(self, request: RequestT, now_s: float) -> list[Deadline]:
        """At which its client may yet leave. A request of several prompts is never set aside."""
        if request.client is None or request.client.prompts > 1:
            return []
        age_s = now_s - self._tickets[request].arrived_s
        deadlines = self._episodes[request.tenant.name].deadlines(request.client, now_s)
        return [
            each for each in deadlines if each.is_timeout and age_s <= outlasted_s(each.limit_s)
        ]

    def _late_for(self, request: RequestT, timeouts: list[Deadline], now_s: float) -> Role | None:
        """None if it is worth a place in line. Its demand must not be added."""
        ticket, correction = self._tickets[request], self._episodes[request.tenant.name].correction
        if not (timeouts and ticket.demand):
            return None
        ticket.demand.output_tokens = self._answer_length(request).tokens
        if not (predicted := self._waits.predict(ticket.demand, now_s)):
            return None
        waits, age_s = correction.apply(predicted), now_s - ticket.arrived_s
        reserve_share = _QUEUED_RESERVE_SHARE if ticket.attempt_id else 1
        margin_s, deadline = min((t.margin_s(waits, reserve_share) - age_s, t) for t in timeouts)
        ticket.reviewed(timeouts, margin_s, now_s)
        if margin_s >= 0:
            return None
        if ticket.predicted and age_s + waits.first.queue_s > ticket.predicted.first.queue_s:
            first_s = age_s + waits.first.queue_s + waits.first.alone_s
            correction.first_token_took(first_s, ticket.predicted)
        return deadline.wait_of(waits).role

    def _is_worth_a_try(self, request: RequestT, timeouts: list[Deadline], now_s: float) -> bool:
        """On idle workers it takes nobody's turn, so it needs no reserve."""
        ticket = self._tickets[request]
        waits = self._waits.predict(ticket.demand, now_s) if ticket.demand else None
        if waits is None or waits.last.queue_s:
            return False
        age_s, is_guess = now_s - ticket.arrived_s, self._answer_length(request).is_guess
        return all(
            age_s + (waits.first if is_guess else each.wait_of(waits)).alone_s < each.limit_s
            for each in timeouts
        )

    def _is_busy(self, request: RequestT, route: Route) -> bool:
        return self._waits.is_busy(route.prefill or route.decode, request.tenant.name)

    def _has_fixed_timeout(self, request: RequestT) -> bool:
        is_limited = math.isfinite(self._settings.request_timeout)
        return request.client is not None and (is_limited or request.client.timeout_s is not None)

    def _is_aside(self, request: RequestT) -> bool:
        episode = self._episodes.get(request.tenant.name)
        return episode is not None and self._tickets[request] in episode.aside

    def _set_aside(self, request: RequestT, role: Role) -> None:
        ticket = self._tickets[request]
        self._episodes[request.tenant.name].aside[ticket], ticket.predicted = role, None
        self._has_timeouts = True

    def _answer_length(self, request: RequestT) -> AnswerLength:
        if request.client and request.client.is_length_fixed:
            return AnswerLength(request.max_tokens, is_guess=False)
        return self._answer_lengths[request.tenant.name].expected(request.max_tokens)

    def _demand(self, request: RequestT, route: Route) -> Demand:
        done_tokens, expected_tokens = request.output_tokens, self._answer_length(request).tokens
        tokens = (request.prompt_tokens + done_tokens, max(expected_tokens - done_tokens, 1))
        demand = self._waits.demand(request.tenant.share, request.priority, route, *tokens)
        if request.client and not done_tokens:
            demand.choices = request.client.choices
        return demand

    def _queued_for(self, now_s: float) -> Role:
        demand = next(reversed(self._unanswered.values())).demand
        waits = self._waits.predict(demand, now_s) if demand else None
        return waits.first.role if waits else "decode"
