"""Sends traffic at its pace: a fixed number of requests in flight, or on a schedule."""

import asyncio
import contextlib
import heapq
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bench.load.client import BenchClient
from bench.load.prompts import Dialogue, Writer
from bench.load.reply import Reply
from bench.load.workloads import BenchTraffic, BenchTurn

MAX_REQUESTS = 1_000_000  # of a run, which keeps the time of every chunk

Arrivals = Literal["poisson", "even"]


class Pace(NamedTuple):
    """With neither a concurrency nor a rate, the traffic keeps its own times."""

    concurrency: int | None = None
    rate: float | None = None  # conversations begun a second
    arrivals: Arrivals = "poisson"
    requests: int = MAX_REQUESTS  # nothing is sent after so many,
    duration_s: float = math.inf  # or after so long


@dataclass
class Log:
    """What happened in a run."""

    began_s: float
    ended_s: float = 0.0
    replies: list[Reply] = field(default_factory=list)
    lags_s: list[float] = field(default_factory=list)  # how late each scheduled request was
    cpu_share: float = 0.0  # of one core, that the thread which sends and reads took
    interrupted: bool = False
    sending_s: float | None = None  # the time limit, if the run lasted until then


@dataclass(order=True)
class _BenchConversation:
    dialogue: Dialogue = field(compare=False)
    turn: BenchTurn = field(compare=False)  # the next
    later_turns: Iterator[BenchTurn] = field(compare=False)
    due_s: float


class LoadDriver:
    """For one run."""

    def __init__(
        self, client: BenchClient, writer: Writer, pace: Pace, on_reply: Callable[[Reply], None]
    ) -> None:
        self._client = client
        self._writer = writer
        self._pace = pace
        self._on_reply = on_reply
        self._log = Log(time.perf_counter())
        self._open_requests = 0
        self._is_cut = False  # a request was due after the time limit
        self._tasks = asyncio.TaskGroup()
        self._spent = asyncio.Event()  # the last request allowed has ended

    async def run(self, traffic: BenchTraffic, interrupt: asyncio.Event) -> Log:
        """Once `interrupt` is set it drops the open requests, and returns what it has."""
        log, cpu_s = self._log, time.thread_time()
        sending = asyncio.create_task(self._send_all(traffic))
        tasks = [sending, *(asyncio.create_task(end.wait()) for end in (interrupt, self._spent))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        now_s, log.interrupted = time.perf_counter(), interrupt.is_set()
        log.cpu_share = (time.thread_time() - cpu_s) / (now_s - log.began_s)
        for task in tasks:
            task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await sending
        ends_s = (reply.ended_s or now_s for reply in log.replies)
        log.ended_s = max(ends_s, default=now_s)
        is_timed_out = self._is_cut and not log.interrupted and not self._is_full
        if is_timed_out or log.ended_s - log.began_s > self._pace.duration_s:
            log.sending_s = self._pace.duration_s
        return log

    async def _send_all(self, traffic: BenchTraffic) -> None:
        conversations = self._opened(traffic)
        async with self._tasks:
            if self._pace.concurrency:
                waiting: list[
                    _BenchConversation
                ] = []  # a heap, so none that is due waits for a sleeper
                for _ in range(self._pace.concurrency):
                    self._tasks.create_task(self._rotate(conversations, waiting))
            else:
                for conversation in conversations:
                    if not await self._reach(conversation.due_s):
                        break
                    self._tasks.create_task(self._converse(conversation))

    def _opened(self, traffic: BenchTraffic) -> Iterator[_BenchConversation]:
        pace, rng, start_s = self._pace, random.Random(self._writer.seed), 0.0
        for turns in traffic.conversations:
            turn = next(turns)
            delay_s = start_s if pace.rate or pace.concurrency else turn.delay_s
            yield _BenchConversation(
                Dialogue(self._writer), turn, turns, self._log.began_s + delay_s
            )
            if pace.rate:
                start_s += (rng.expovariate(1) if pace.arrivals == "poisson" else 1) / pace.rate

    async def _rotate(
        self, new: Iterator[_BenchConversation], waiting: list[_BenchConversation]
    ) -> None:
        """All conversations begin before any goes on, so the cache must hold them all."""
        while conversation := next(new, None) or (waiting and heapq.heappop(waiting)):
            if not await self._reach(conversation.due_s):
                return
            if following := await self._take_turn(conversation):
                heapq.heappush(waiting, following)

    async def _converse(self, conversation: _BenchConversation) -> None:
        while (following := await self._take_turn(conversation)) and await self._reach(
            following.due_s
        ):
            conversation = following

    async def _reach(self, due_s: float) -> bool:
        """Waits until then, or returns False if nothing may be sent by then."""
        now_s = time.perf_counter()
        if max(due_s, now_s) - self._log.began_s >= self._pace.duration_s:
            self._is_cut = True
            return False
        if self._is_full:
            return False
        # Even when late it lets others run, or catching up would hold back their tokens' times.
        await asyncio.sleep(max(0, due_s - now_s))
        return True

    @property
    def _is_full(self) -> bool:
        return len(self._log.replies) >= self._pace.requests

    async def _take_turn(self, conversation: _BenchConversation) -> _BenchConversation | None:
        """Returns it at its next turn, if it has one. A failure does not end it."""
        if self._is_full:
            return None
        dialogue, turn = conversation.dialogue, conversation.turn
        prompt = dialogue.ask(turn)
        reply = Reply(time.perf_counter(), turn.output_tokens, dialogue.tokens)
        self._log.replies.append(reply)
        if not self._pace.concurrency:
            self._log.lags_s.append(max(0, reply.sent_s - conversation.due_s))
        self._open_requests += 1
        answer = await self._client.ask(prompt, reply)
        self._open_requests -= 1
        self._on_reply(reply)
        if self._is_full and not self._open_requests:
            self._spent.set()
        if (following := next(conversation.later_turns, None)) is None:
            return None
        if following.continues:
            dialogue.hear(turn, answer)
        due_s = time.perf_counter() + following.delay_s
        return _BenchConversation(dialogue, following, conversation.later_turns, due_s)
