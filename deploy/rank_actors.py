"""The ranks as Ray knows them: a placement group for each worker, and an actor for each rank."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deploy.actor import WorkerActor
from deploy.placement import Seat, gpu_sharers
from wire.errors import StartupError

_PLACEMENT_TIMEOUT_S = 60


class RankActors:
    def __init__(self, seats: Sequence[Seat], *, name_nodes: bool) -> None:
        """With `name_nodes`, an error says on which node it happened."""
        self.seats = seats
        self._name_nodes = name_nodes
        self._groups: list[PlacementGroup] = []
        self._actors: dict[Seat, Any] = {}

    def start(self) -> None:
        # Ray would pack fractions of a GPU, even two ranks of one worker, onto the same device.
        # So the first rank on a GPU reserves all of it, and the others are told which it got.
        holders = {s: sharers[0] for s in self.seats if (sharers := gpu_sharers(s, self.seats))}
        holding = set(holders.values())
        for worker_id in dict.fromkeys(seat.worker_id for seat in self.seats):
            self._place([seat for seat in self.seats if seat.worker_id == worker_id], holding)
        devices = self.call(lambda _, actor: actor.visible_gpu.remote(), holding)
        self.call(lambda seat, actor: actor.use_gpu.remote(devices[holders[seat]]), holders)

    def call(
        self, begin: Callable[[Seat, Any], Any], seats: Iterable[Seat] | None = None
    ) -> dict[Seat, Any]:
        """Calls every rank, or those of `seats`, at once.

        The first failure is raised as it comes, since other ranks may be waiting for that one.
        """
        called = self.seats if seats is None else seats
        pending = {begin(seat, self._actors[seat]): seat for seat in called}
        results = {}
        while pending:
            [ended], _ = ray.wait(list(pending))
            seat = pending.pop(ended)
            try:
                results[seat] = ray.get(ended)
            except RayError as error:
                raise self._failure(seat, error) from None
        return results

    def stop(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        for group in self._groups:
            with contextlib.suppress(RayError):  # Ray also removes it when this process ends
                remove_placement_group(group)

    def _place(self, seats: Sequence[Seat], holding: set[Seat]) -> None:
        worker_id, node = seats[0].worker_id, seats[0].node
        group = placement_group(
            [{"CPU": 1, "GPU": int(seat in holding)} for seat in seats],
            "STRICT_PACK",
            name=worker_id,
            bundle_label_selector=[{"ray.io/node-id": node.id}] * len(seats),
        )
        self._groups.append(group)
        if not group.wait(_PLACEMENT_TIMEOUT_S):
            raise StartupError(
                f"Ray found no room for {worker_id} on {node.address}: the node is lost, or "
                "another job took its CPUs or GPUs just now"
            )
        actor_class: Any = ray.remote(WorkerActor)
        for seat in seats:
            self._actors[seat] = actor_class.options(
                name=seat.name,
                num_cpus=1,
                num_gpus=int(seat in holding),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, seat.rank),
            ).remote()

    def _failure(self, seat: Seat, error: RayError) -> StartupError:
        place = f"on {seat.node.address}, " if self._name_nodes else ""
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, StartupError):
            return StartupError(f"{place}{cause}")
        return StartupError(f"{place}{seat.name} did not start: {type(cause).__name__}: {cause}")
