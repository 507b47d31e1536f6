"""Owns the Ray actors: a placement group for each worker, and an actor in it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deploy.actor import WorkerActor
from deploy.workers import WorkerSpec
from wire.errors import StartupError
from wire.settings import Role


class Member(NamedTuple):
    id: str
    role: Role
    address: str


class Controller:
    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}

    def free_bytes(self) -> int:
        """Free memory as Ray measured it, which respects a container's limit."""
        return int(ray.cluster_resources()["memory"])

    def start(self, specs: dict[str, WorkerSpec]) -> Iterator[Member]:
        """Starts the workers together, and yields each as it comes up."""
        starting = {}
        for worker_id, spec in specs.items():
            group = placement_group([{"CPU": 1}], strategy="STRICT_PACK", name=worker_id)
            actor: Any = (
                ray.remote(WorkerActor)
                .options(
                    name=worker_id,
                    num_cpus=1,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group),
                )
                .remote()
            )
            self._actors[worker_id] = actor
            starting[actor.start.remote(worker_id, spec)] = worker_id
        while starting:
            [started], _ = ray.wait(list(starting))
            worker_id = starting.pop(started)
            try:
                address = ray.get(started)
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                if isinstance(cause, StartupError):
                    raise cause from None
                raise StartupError(f"{worker_id} did not start: {cause!r}") from None
            yield Member(worker_id, specs[worker_id].role, address)

    def stop(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])
