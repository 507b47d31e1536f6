"""Owns the Ray actors: a placement group for each worker, and an actor in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deploy.actor import WorkerActor
from deploy.devices import gpu_sharers
from deploy.sizing import gpu_pools, host_pools
from deploy.workers import WorkerSpec
from engine.models.config import ModelConfig
from wire.errors import StartupError
from wire.settings import Role, Settings

_WORKER_HOST = "127.0.0.1"
_GPU_PARTS = 10_000  # the finest share that Ray keeps count of
_PLACEMENT_TIMEOUT_S = 120


class Member(NamedTuple):
    id: str
    role: Role
    address: str
    pool_tokens: int


class Controller:
    def __init__(self) -> None:
        self.actors: dict[str, Any] = {}

    def start(
        self, settings: Settings, folder: Path, config: ModelConfig, gpus: int
    ) -> list[Member]:
        """Takes all the workers through each stage together."""
        counts: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        roles = {f"{role}-{n}": role for role, count in counts.items() for n in range(count)}
        layout = config.page_layout(settings.page_size, settings.dtype)
        if not gpus:
            # Before any load, which could exhaust the host. Ray's figure heeds a container's limit.
            free_bytes = int(ray.cluster_resources()["memory"])
            weight_bytes = config.weight_bytes(layout.dtype)
            pages = host_pools(settings, layout, roles, weight_bytes, free_bytes)
        loads = {}
        for (name, role), sharers in zip(roles.items(), gpu_sharers(len(roles), gpus), strict=True):
            spec = WorkerSpec(role, folder, _WORKER_HOST, settings, sharers)
            loads[name] = self.place(name, sharers).load.remote(name, spec)
        _gather(loads)
        if gpus:
            measured = _gather({name: self.actors[name].gpu_memory.remote() for name in roles})
            pages = gpu_pools(settings, layout, roles, measured)
        addresses = _gather({name: self.actors[name].serve.remote(pages[name]) for name in roles})
        return [
            Member(name, role, addresses[name], pages[name] * layout.page_size)
            for name, role in roles.items()
        ]

    def place(self, worker_id: str, sharers: int) -> Any:
        """Creates an actor with its share of a GPU, or with none if `sharers` is 0."""
        gpus = _GPU_PARTS // sharers / _GPU_PARTS if sharers else 0
        group = placement_group([{"CPU": 1, "GPU": gpus}], "STRICT_PACK", name=worker_id)
        # Ray fills one GPU before it starts on the next, so shares pack only if placed in order.
        if not group.wait(_PLACEMENT_TIMEOUT_S):
            raise StartupError(f"Ray found no room for {worker_id}")
        strategy = PlacementGroupSchedulingStrategy(group)
        options = {"name": worker_id, "num_cpus": 1, "num_gpus": gpus}
        actor_class: Any = ray.remote(WorkerActor)
        self.actors[worker_id] = actor_class.options(
            **options, scheduling_strategy=strategy
        ).remote()
        return self.actors[worker_id]

    def stop(self) -> None:
        while self.actors:
            ray.kill(self.actors.popitem()[1])


def _gather(calls: Mapping[str, Any]) -> dict[str, Any]:
    results = {}
    for worker_id, call in calls.items():
        try:
            results[worker_id] = ray.get(call)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, StartupError):
                raise cause from None
            raise StartupError(f"{worker_id} did not start: {cause!r}") from None
    return results
