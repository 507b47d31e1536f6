"""One run of a worker: its process, and the checks of each round of its loop."""

from collections.abc import Callable, Mapping
from functools import partial

from bench.sim.run import new_worker
from bench.sim.world import SimStep, World
from engine.scheduler.request import Request, ScheduledTokens
from tests.faults.sim.client import Client
from tests.faults.sim.dice import Dice
from tests.faults.sim.executor import FaultyExecutor
from tests.faults.sim.memory import Memory
from tests.faults.sim.process import Process
from tests.faults.sim.scenario import PAGE_SIZE, Scenario
from wire.metrics import TIERS
from wire.settings import Role

# Far more than any seed needs.
_MOST_ROUNDS = 20_000


class Machine:
    def __init__(
        self,
        name: str,
        role: Role,
        scenario: Scenario,
        world: World,
        dice: Dice,
        clients: Mapping[str, Client],
        leave: Callable[[Client], None],
        end: Callable[["Machine", str], None],  # its process, for that cause
    ) -> None:
        self.process = Process(name, world.clock)
        self.was_poisoned = False  # by an attempt that the router had open
        self._memory = Memory(PAGE_SIZE, scenario.window_tokens)
        self._dice = dice
        self._clients = clients
        self._leave = leave
        self._end = end
        self._rounds = self._retractions = 0
        new_executor = partial(FaultyExecutor, self._memory, dice)
        world = world._replace(clock=self.process, new_executor=new_executor, watcher=self)
        self.worker = new_worker(name, role, scenario.sizes[role], scenario.settings, world)
        self._memory.pool = self.worker.scheduler.cache.tree.full_attn.allocator

    def aborting(self, request: Request) -> None:
        self._dice.note(f"aborted in {self._queue_of(request)}", request.id)

    def round_ended(self, step: SimStep | None) -> None:
        scheduler = self.worker.scheduler
        self._rounds += 1
        assert self._rounds < _MOST_ROUNDS, f"{self.worker.id} never comes to rest"
        scheduler.cache.check()
        queued = {name for queue in scheduler.queues.values() for name in queue}
        assert queued == self.worker.req_states.keys(), (
            f"{self.worker.id} has lost track of a request"
        )
        for req_state in self.worker.req_states.values():
            client = self._client_of(req_state.request)
            if self._queue_of(req_state.request) in client.leaves_in:
                client.leaves_in = []
                self._leave(client)
        self._dice.reached["retraction"] += scheduler.retractions - self._retractions
        self._retractions = scheduler.retractions
        if step is not None:
            self.process.at(step.start_s, self._begin, step.plan)
            self.process.at(step.end_s, self._finish, step.plan)

    def drained(self) -> None:
        self._end(self, "drained")

    def _begin(self, plan: list[ScheduledTokens]) -> None:
        for scheduled in plan:
            request, client = scheduled.request, self._client_of(scheduled.request)
            self._memory.begin(scheduled, client.turn.keys)
            if scheduled.samples and not request.output_tokens and request.cached_tokens:
                hits = zip(TIERS, request.cached_tokens, strict=True)
                self._dice.reached.update(f"{tier} hit" for tier, tokens in hits if tokens)
            if client.is_killed_by(scheduled):
                client.kills += 1
                # An attempt that its abort has yet to reach is one that no router can suspect.
                self.was_poisoned = client.attempt is not None and client.attempt.id == request.id
                self._dice.trace("request", request.id, "is poison")
                self._end(self, "poisoned")
                return

    def _finish(self, plan: list[ScheduledTokens]) -> None:
        for scheduled in plan:
            self._memory.end(scheduled, self._client_of(scheduled.request).turn.keys)

    def _client_of(self, request: Request) -> Client:
        return self._clients[request.id.rpartition("-")[0]]

    def _queue_of(self, request: Request) -> str:
        return f"{self.worker.ROLE} {request.queue}"
