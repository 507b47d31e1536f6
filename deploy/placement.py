"""Decides on which node and GPU each rank runs. Ray only reserves what is decided here."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from wire.errors import StartupError
from wire.settings import Role, Settings


class Node(NamedTuple):
    id: str
    address: str
    free_cpus: int
    free_gpus: int


class Seat(NamedTuple):
    """The place of one rank."""

    worker_id: str
    role: Role
    rank: int
    node: Node
    gpu: int | None  # counts the node's free GPUs; Ray says which device that is

    @property
    def name(self) -> str:
        return f"{self.worker_id} rank {self.rank}" if self.rank else self.worker_id


def count_ranks(settings: Settings) -> int:
    return settings.prefill * settings.prefill_tp + settings.decode * settings.decode_tp


def plan_seats(settings: Settings, nodes: Sequence[Node], *, on_gpus: bool) -> list[Seat]:
    """Spreads workers over nodes and GPUs. A worker keeps to one node, with a GPU for each rank."""
    counts: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
    roles = {f"{role}-{n}": role for role, count in counts.items() for n in range(count)}
    ranks_on: Counter[Node] = Counter()
    sharers: Counter[tuple[Node, int]] = Counter()

    def idlest_gpus(node: Node, count: int) -> list[int]:
        gpus = range(node.free_gpus if on_gpus else 0)
        return sorted(gpus, key=lambda gpu: sharers[node, gpu])[:count]

    def crowding(node: Node, ranks: int) -> tuple[int, int, int]:
        on_its_gpus = sum(sharers[node, gpu] for gpu in idlest_gpus(node, ranks))
        return on_its_gpus, ranks_on[node], -node.free_cpus

    seats = []
    # The largest workers go first, while the nodes have most room.
    for worker_id, role in sorted(roles.items(), key=lambda item: -settings.ranks(item[1])):
        ranks = settings.ranks(role)
        able = [node for node in nodes if not on_gpus or node.free_gpus >= ranks]
        if on_gpus and not able:
            raise _too_few_gpus(role, ranks, nodes)
        roomy = [node for node in able if node.free_cpus - ranks_on[node] >= ranks]
        if not roomy:
            raise _too_few_cpus(settings, able)
        node = min(roomy, key=lambda node: crowding(node, ranks))
        gpus = idlest_gpus(node, ranks)
        ranks_on[node] += ranks
        sharers.update((node, gpu) for gpu in gpus)
        seats += [Seat(worker_id, role, r, node, gpus[r] if gpus else None) for r in range(ranks)]
    _check_transport(settings, list(ranks_on))
    return seats


def gpu_sharers(seat: Seat, seats: Sequence[Seat]) -> list[Seat]:
    """The ranks on a rank's GPU, itself included; none on a CPU."""
    if seat.gpu is None:
        return []
    return [other for other in seats if (other.node, other.gpu) == (seat.node, seat.gpu)]


def _too_few_gpus(role: Role, ranks: int, nodes: Sequence[Node]) -> StartupError:
    most = max((node.free_gpus for node in nodes), default=0)
    if not most:
        return StartupError("the Ray cluster has no free GPU; add one, or use --device cpu")
    return StartupError(
        f"--{role}-tp {ranks} needs a GPU for each rank, all on one node, and no node has more "
        f"than {most} free"
    )


def _too_few_cpus(settings: Settings, nodes: Sequence[Node]) -> StartupError:
    free = ", ".join(f"{node.free_cpus} on {node.address}" for node in nodes)
    return StartupError(
        f"the Ray cluster has too few free CPUs ({free}) for {count_ranks(settings)} ranks, which "
        "take one each, a worker's all on one node; lower --prefill, --decode or their TP sizes"
    )


def _check_transport(settings: Settings, used: Sequence[Node]) -> None:
    if settings.prefill and settings.transport_kind == "shm" and len(used) > 1:
        raise StartupError(
            f"--transport shm works within one node, and the workers would be on {len(used)}; "
            "use --transport mooncake"
        )
