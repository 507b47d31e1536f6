"""A request's client, which checks its tokens and may leave, read slowly or carry poison."""

from collections.abc import Callable

from bench.sim.messages import SimOutput
from bench.sim.router import SimRouter, SimStream
from bench.sim.traffic import SimTurn
from decode.scheduler import DecodeScheduler
from engine.scheduler.request import ScheduledTokens
from prefill.scheduler import PrefillScheduler
from router.dispatch.request import Failure
from tests.faults.sim.dice import Dice
from tests.faults.sim.process import Process
from tests.faults.sim.scenario import PAGE_SIZE

# Each as "ROLE QUEUE".
QUEUES = [
    *(f"prefill {queue}" for queue in PrefillScheduler.QUEUES),
    *(f"decode {queue}" for queue in DecodeScheduler.QUEUES),
]


class Client(SimStream):
    def __init__(
        self,
        number: int,
        turn: SimTurn,
        router: SimRouter,
        process: Process,
        dice: Dice,
        check_failure: Callable[["Client", Failure], None],
    ) -> None:
        super().__init__(str(number), turn, PAGE_SIZE, number)
        self.ending: str | None = None
        self.leaves_in: list[str] = []  # of QUEUES
        self.buffer_tokens: int | None = None  # None: it reads at once
        # A worker dies of computing the token at this place, or this many tokens for it.
        self.fatal_token: int | None = None
        self.fatal_output_tokens: int | None = None
        self.kills = 0
        self.had_mishap = False  # its trial or retrial lost a worker that no open attempt killed
        self.was_set_aside = False
        self._router = router
        self._process = process
        self._dice = dice
        self._check_failure = check_failure
        self._next_token = self._taken_token = turn.prompt_tokens

    def is_killed_by(self, span: ScheduledTokens) -> bool:
        """Whether the worker is."""
        if self.fatal_token is not None:
            return span.end_token > self.fatal_token
        return span.request.output_tokens == self.fatal_output_tokens

    @property
    def is_set_aside(self) -> bool:
        dispatcher = self._router.dispatcher
        return self.id in dispatcher.requests and dispatcher.admission._is_aside(self)

    def send(self) -> None:
        if refusal := self._router.admit(self):
            assert not self.attempts, f"request {self.id} was refused after it had been placed"
            assert refusal.retry_after_s >= 1, f"request {self.id} is told to return at once"
            self._end(f"refused for {refusal.reason}")

    def leave(self) -> None:
        if self.ending is None:
            if self.is_set_aside:
                self._dice.note("aborted while set aside")
            elif self.attempt is None:
                self._dice.note("aborted while paused" if self.is_full else "aborted unplaced")
            self._end("aborted")
            self._router.abandon(self)

    def deliver(self, output: SimOutput) -> None:
        tokens, end_token = output.tokens, self.prompt_tokens + self.max_tokens
        assert self.ending is None, f"request {self.id} has tokens after it was {self.ending}"
        assert not self.is_full, f"request {self.id} has tokens while it is paused"
        assert tokens.start == self._next_token, f"request {self.id} has a gap or a repeat"
        assert output.finished == (tokens.stop == end_token), f"request {self.id} ends wrongly"
        self._next_token = tokens.stop
        if output.finished:
            self._end("completed")
        elif tokens.stop - self._taken_token == self.buffer_tokens:
            self.is_full = True
            self._dice.note("paused", self.id)
            self._process.after(self._dice.delay_s(1), self._take)

    def give_up(self, failure: Failure) -> None:
        self._check_failure(self, failure)
        self._end(f"failed with {failure}")

    def _take(self) -> None:
        self.is_full, self._taken_token = False, self._next_token
        self._router.dispatcher.resume(self, self._process.now_s)

    def _end(self, ending: str) -> None:
        assert self.ending is None, f"request {self.id} was {self.ending}, and then {ending}"
        self.ending = ending
        self._dice.note(ending, self.id)
