"""What the nodes of the Ray cluster have."""

import importlib.metadata
from collections.abc import Sequence
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deploy.placement import Node
from wire.errors import StartupError

_ANSWER_TIMEOUT_S = 120


def list_nodes() -> list[Node]:
    free = available_resources_per_node()
    nodes = [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            int(resources.get("CPU", 0)),
            int(resources.get("GPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"] and (resources := free.get(node["NodeID"])) is not None
    ]
    return sorted(nodes, key=lambda node: node.address)


def check_installed(nodes: Sequence[Node]) -> None:
    """An actor that cannot be imported would fail with pages of Ray's tracebacks."""

    def version() -> str:  # nested, so that Ray sends its code and not its name
        importlib.import_module("deploy.actor")
        return importlib.metadata.version("kvrelay")

    task: Any = ray.remote(version)
    answers = {
        node: task.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
        ).remote()
        for node in nodes
    }
    ours = version()
    remedy = f"start every node's Ray from an environment with kvrelay {ours}"
    for node, answer in answers.items():
        try:
            theirs = ray.get(answer, timeout=_ANSWER_TIMEOUT_S)
        except RayTaskError as error:
            raise StartupError(f"{node.address} lacks kvrelay ({error.cause}); {remedy}") from None
        except RayError as error:
            raise StartupError(f"Ray cannot run anything on {node.address}: {error}") from None
        if theirs != ours:
            raise StartupError(f"{node.address} has kvrelay {theirs}; {remedy}")
