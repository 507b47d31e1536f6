"""Plays traffic into the routers: sends each turn, tries again after a 429, and gives up."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from bench.sim.clock import Clock
from bench.sim.messages import SimOutput
from bench.sim.results.metrics import FirstToken, SimMetrics
from bench.sim.results.result import SimExchange, SimOutcome
from bench.sim.router import SimRouter, SimStream
from bench.sim.traffic import SimTraffic, SimTurn
from router.admission.client import KEEPALIVE_INTERVAL_S, KEEPALIVE_RETRY_S, ClientTerms
from router.dispatch.request import Failure
from router.routing.misses import missed_tokens
from router.tenants.tenant import DEFAULT_TENANT
from wire.keys import KEY_BYTES
from wire.settings import Settings


class _SimPrompt(SimStream):
    heard: Callable[["_SimPrompt", SimOutput], None]
    ideal_tokens: int
    first: FirstToken
    missed: dict[str, int]  # tokens, by reason

    def deliver(self, output: SimOutput) -> None:
        self.heard(self, output)

    def give_up(self, failure: Failure) -> None:
        raise RuntimeError(f"a request failed with no fault: {failure}")


@dataclass(slots=True)
class _SimCall:
    """Stands for one HTTP request."""

    exchange: SimExchange
    router: SimRouter
    later_turns: Iterator[SimTurn]
    unfinished: dict[str, _SimPrompt] = field(default_factory=dict)
    leaves_s: float = math.inf


class SimClients:
    """A conversation goes on after a turn has failed, so every cluster gets the same requests."""

    def __init__(
        self,
        clock: Clock,
        routers: Sequence[SimRouter],
        metrics: SimMetrics,
        settings: Settings,
        traffic: SimTraffic,
    ) -> None:
        self._clock = clock
        self._routers = routers
        self._metrics = metrics
        self._settings = settings
        self._conversations = enumerate(map(iter, traffic.conversations))
        self._until_s = traffic.until_s
        self._ids = map(str, count(1))

    def start_next(self) -> None:
        for conversation, turns in self._conversations:
            if (turn := next(turns, None)) is not None:
                if turn.delay_s <= self._until_s:
                    self._clock.at(turn.delay_s, self._send, conversation, turn, turns)
                    self._clock.at(turn.delay_s, self.start_next)
                else:
                    self._metrics.withheld()
                return

    def _send(
        self, conversation: int, turn: SimTurn, later_turns: Iterator[SimTurn], retry: int = 0
    ) -> None:
        client, now_s = turn.client, self._clock.now_s
        if now_s > self._until_s:
            self._metrics.withheld()
            return
        place = conversation if client.router is None else client.router
        router = self._routers[place % len(self._routers)]
        call = _SimCall(SimExchange(conversation, turn, now_s, retry), router, later_turns)
        if not router.fits(turn):
            self._end(call, "refused")
            return
        first = self._new_prompt(call, 0)
        first.client = ClientTerms(
            client.name,
            client.timeout_s if client.states_timeout else None,
            client.waits_for != "unstreamed",
            turn.prompts,
        )
        if refusal := router.admit(first):
            call.exchange.retry_after_s = refusal.retry_after_s
            self._end(call, "overloaded")
            return
        for prompt in (first, *(self._new_prompt(call, n) for n in range(1, turn.prompts))):
            call.unfinished[prompt.id] = prompt
            prompt.ideal_tokens = self._metrics.admitted(prompt.turn)
            if prompt is not first:
                router.dispatcher.open(prompt, now_s)
        if client.timeout_s is not None:
            call.leaves_s = now_s + client.timeout_s
            self._clock.at(call.leaves_s, self._lose_patience, call)
            if first.client.streamed:
                self._clock.after(KEEPALIVE_INTERVAL_S, self._keep_alive, call, first)
        if math.isfinite(self._settings.request_timeout):
            self._clock.after(self._settings.request_timeout, self._time_out, call)

    def _new_prompt(self, call: _SimCall, number: int) -> _SimPrompt:
        turn, page_size = _salted(call.exchange.turn, number), self._settings.page_size
        prompt = _SimPrompt(next(self._ids), turn, page_size, call.exchange.conversation)
        prompt.heard = partial(self._hear, call)
        return prompt

    def _hear(self, call: _SimCall, prompt: _SimPrompt, output: SimOutput) -> None:
        exchange, route, now_s = call.exchange, prompt.first_route, self._clock.now_s
        if output.report is not None and route is not None:
            hits, potential_hits, _ = output.report
            prompt.missed = missed_tokens(route, prompt.prompt_tokens, sum(hits), potential_hits)
            prompt.first = FirstToken(now_s, now_s - exchange.sent_s, prompt.prompt_tokens, hits)
            exchange.cached_tokens += sum(hits)
            if exchange.ttft_s is None:
                exchange.ttft_s = prompt.first.ttft_s
        if output.finished:
            self._metrics.answered(prompt.turn, prompt.first, prompt.ideal_tokens, prompt.missed)
            del call.unfinished[prompt.id]
            if not call.unfinished:
                self._end(call, "completed")

    def _keep_alive(self, call: _SimCall, first: _SimPrompt) -> None:
        if not call.unfinished or call.exchange.ttft_s is not None:
            return
        client, now_s = call.exchange.turn.client, self._clock.now_s
        is_sent = call.router.dispatcher.admission.grant_keepalive(first, now_s)
        if is_sent and client.waits_for == "any_bytes" and client.timeout_s is not None:
            call.leaves_s = now_s + client.timeout_s
        delay_s = KEEPALIVE_INTERVAL_S if is_sent else KEEPALIVE_RETRY_S
        self._clock.after(delay_s, self._keep_alive, call, first)

    def _lose_patience(self, call: _SimCall) -> None:
        exchange = call.exchange
        needs_end = exchange.turn.client.waits_for in ("last_token", "unstreamed")
        if self._clock.now_s < call.leaves_s:
            self._clock.at(call.leaves_s, self._lose_patience, call)
        elif call.unfinished and (needs_end or exchange.ttft_s is None):
            while call.unfinished:
                call.router.abandon(call.unfinished.popitem()[1])
            self._end(call, "abandoned")

    def _time_out(self, call: _SimCall) -> None:
        if call.unfinished:
            while call.unfinished:
                call.router.dispatcher.release(call.unfinished.popitem()[1], self._clock.now_s)
            self._end(call, "timed_out")

    def _end(self, call: _SimCall, outcome: SimOutcome) -> None:
        exchange, turns = call.exchange, call.later_turns
        exchange.outcome, exchange.ended_s = outcome, self._clock.now_s
        self._metrics.ended(exchange)
        send = partial(self._send, exchange.conversation)
        if exchange.is_retried:
            self._clock.after(
                exchange.retry_after_s, send, exchange.turn, turns, exchange.retry + 1
            )
        elif (turn := next(turns, None)) is not None:
            self._clock.after(turn.delay_s, send, turn, turns)


def _salted(turn: SimTurn, prompt: int) -> SimTurn:
    """No tenant has another's pages, and no prompt of a request another's."""
    if turn.tenant.name == DEFAULT_TENANT.name and not prompt:
        return turn
    text = f"{prompt}/{turn.tenant.name}".encode()
    salt = int.from_bytes(hashlib.blake2s(text, digest_size=KEY_BYTES).digest())
    keys = [(int.from_bytes(key) ^ salt).to_bytes(KEY_BYTES) for key in turn.keys]
    return turn._replace(keys=keys)
