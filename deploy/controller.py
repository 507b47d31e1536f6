"""Takes all the ranks of a cluster through the stages of their start, together."""

import secrets
from typing import Any, NamedTuple

import ray

from deploy.devices import with_dtype
from deploy.node_memory import NodeMemory, Sizes
from deploy.nodes import check_installed, list_nodes
from deploy.placement import Node, Seat, gpu_sharers, plan_seats
from deploy.rank_actors import RankActors
from deploy.workers import WorkerSpec
from engine.models.config import ModelConfig
from wire.settings import Role, Settings


class Member(NamedTuple):
    id: str
    role: Role
    address: str
    node: Node
    sizes: Sizes


class Controller:
    def __init__(self, settings: Settings, config: ModelConfig, own_store_bytes: int) -> None:
        """`own_store_bytes` is the memory that a store may take on this process's node."""
        has_gpus = bool(ray.cluster_resources().get("GPU"))
        self.on_gpus = settings.device == "cuda" or (settings.device == "auto" and has_gpus)
        self._settings = with_dtype(settings, config, self.on_gpus)
        self._config = config
        self._store_bytes = {ray.get_runtime_context().get_node_id(): own_store_bytes}
        self._seats = plan_seats(settings, list_nodes(), on_gpus=self.on_gpus)
        self._one_per_node = list({seat.node: seat for seat in self._seats}.values())
        self._ranks = RankActors(self._seats, name_nodes=bool(settings.ray_address))

    def start(self) -> list[Member]:
        ranks = self._ranks
        if self._settings.ray_address:
            check_installed([seat.node for seat in self._one_per_node])
        ranks.start()
        sizes: dict[str, Sizes] = {}
        if not self.on_gpus:
            for memory in self._node_memories():  # before any load, which could exhaust a node
                sizes |= memory.on_cpus()
        self._load()
        if self.on_gpus:
            measured = ranks.call(lambda _, actor: actor.gpu_memory.remote())
            for memory in self._node_memories():
                sizes |= memory.on_gpus({seat.name: gpu for seat, gpu in measured.items()})
        addresses = ranks.call(lambda seat, actor: actor.serve.remote(*sizes[seat.worker_id]))
        return [
            Member(seat.worker_id, seat.role, addresses[seat], seat.node, sizes[seat.worker_id])
            for seat in sorted(self._seats, key=lambda seat: seat.role != "prefill")
            if seat.rank == 0
        ]

    def stop(self) -> None:
        self._ranks.stop()

    def _load(self) -> None:
        ranks, settings = self._ranks, self._settings
        ranks.call(lambda seat, actor: actor.prepare.remote(seat.name, settings, self.on_gpus))
        found = ranks.call(lambda _, actor: actor.fetch_model.remote(settings), self._one_per_node)
        folders = {seat.node: folder for seat, folder in found.items()}
        meetings = {seat.worker_id: secrets.token_hex(16) for seat in self._seats}

        def load(seat: Seat, actor: Any) -> Any:
            spec = WorkerSpec(
                seat.role,
                folders[seat.node],
                seat.node.address,
                settings,
                gpu_sharers=len(gpu_sharers(seat, self._seats)),
                rank=seat.rank,
                meeting=meetings[seat.worker_id],
            )
            return actor.load.remote(spec)

        ranks.call(load)

    def _node_memories(self) -> list[NodeMemory]:
        free = self._ranks.call(lambda _, actor: actor.free_bytes.remote(), self._one_per_node)
        return [
            NodeMemory(
                self._settings,
                self._config,
                [seat for seat in self._seats if seat.node == asked.node],
                free_bytes,
                self._store_bytes.get(asked.node.id, 0),
            )
            for asked, free_bytes in free.items()
        ]
