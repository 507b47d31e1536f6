"""What a scenario runs on: a cluster that takes traffic, and requests of sizes that suit it."""

import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

from bench.sim.hardware import DEFAULT_PROFILE, Profile
from bench.sim.results.result import SimExchange
from bench.sim.run import simulate
from bench.sim.traffic import SimTraffic, SimTurn
from router.tenants.tenant import DEFAULT_TENANT, Tenant
from wire.settings import Settings

QUIET, FLOODING = Tenant("quiet"), Tenant("flooding")
HEAVY, LIGHT = Tenant("heavy", weight=3), Tenant("light")
WARM_UP = Tenant("warm-up")  # so that the router learns nothing of a scenario's tenants from it
TENANTS = (DEFAULT_TENANT, QUIET, FLOODING, HEAVY, LIGHT, WARM_UP)
_KEY = struct.Struct("<QQ")  # a text's number, and the page's
_texts = count()


class Shape(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    saturating_clients: int  # that keep the cluster at its highest rate


class Hardware(NamedTuple):
    profile: Profile
    page_size: int
    shapes: dict[str, Shape]


HARDWARE = {
    # Roughly SmolLM2-135M on a core for each worker. These times are assumed, not measured.
    "cpu": Hardware(
        replace(
            DEFAULT_PROFILE,
            step_s=0.01,
            token_s=2.4e-3,
            attention_pair_s=5e-7,
            context_token_s=2e-6,
            pool_tokens=65_536,
            host_tokens=65_536,
            chunk_tokens=512,
        ),
        16,
        {"prefill-heavy": Shape(256, 8, 16), "decode-heavy": Shape(16, 48, 288)},
    ),
    # Pages of 16 tokens would only make the simulation slower.
    "gpu": Hardware(
        DEFAULT_PROFILE,
        64,
        {"prefill-heavy": Shape(8192, 16, 16), "decode-heavy": Shape(256, 512, 288)},
    ),
}


@dataclass(frozen=True)
class Rig(ABC):
    hardware: Hardware
    scale: float = 1.0  # of the runs' lengths and the crowds' sizes

    @abstractmethod
    def play(self, traffic: SimTraffic, **settings: Any) -> list[SimExchange]:
        """On a new cluster. Returns the tries that ended by the traffic's `until_s`, in order."""

    @property
    def chunk_tokens(self) -> int:
        return self.hardware.profile.chunk_tokens

    def scaled(self, requests: int) -> int:
        return max(1, round(requests * self.scale))

    def turn(self, prompt_tokens: int, output_tokens: int, **fields: Any) -> SimTurn:
        """With a text that no other has."""
        text, pages = next(_texts), (prompt_tokens + output_tokens) // self.hardware.page_size
        keys = [_KEY.pack(text, page) for page in range(pages)]
        return SimTurn(0.0, prompt_tokens, output_tokens, keys)._replace(**fields)


class SimulatedRig(Rig):
    def play(self, traffic: SimTraffic, routers: int = 1, **settings: Any) -> list[SimExchange]:
        settings = {"store": "none", "page_size": self.hardware.page_size, **settings}
        ended: list[SimExchange] = []
        cluster = Settings("simulated", **settings)
        simulate(cluster, self.hardware.profile, traffic, ended.append, routers)
        return [exchange for exchange in ended if exchange.ended_s <= traffic.until_s]
