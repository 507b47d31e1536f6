"""The named workloads. benchmarks/README.md says which numbers are published or assumed."""

from functools import partial

from bench.sim.conversations import SimShape, Spread, converse
from bench.sim.hardware import DEFAULT_PROFILE, LONG_CONTEXT_PROFILE
from bench.sim.source import Source

_AGENTIC = SimShape(
    clients=7480,
    client_requests=8,
    prefixes=1,
    prefix_tokens=Spread(11_500),
    opening_tokens=Spread(780, 0.5),
    output_tokens=Spread(247, 1.27),
    gap_s=Spread(5.2, 1.18),
    turns=Spread(30, 0.5),
    added_tokens=Spread(550, 1.59),
)
_CHAT = SimShape(
    clients=600,
    client_requests=12,
    prefixes=8,
    prefix_tokens=Spread(600, 0.5),
    opening_tokens=Spread(200, 1.2),
    output_tokens=Spread(300, 0.7),
    gap_s=Spread(20, 0.7),
    turns=Spread(3, 0.9),
    added_tokens=Spread(80, 1.0),
    zipf_exponent=1.0,
)
_DOCUMENTS = SimShape(
    clients=48,
    client_requests=80,
    prefixes=400,
    prefix_tokens=Spread(12_000, 0.6),
    opening_tokens=Spread(60, 0.5),
    output_tokens=Spread(150, 0.6),
    gap_s=Spread(8, 0.7),
    zipf_exponent=0.9,
)
# Each client asks once, so arrivals do not slow down when the cluster does.
_OPEN_LOOP = SimShape(
    clients=1440,
    client_requests=1,
    prefixes=4,
    prefix_tokens=Spread(600, 0.3),
    opening_tokens=Spread(2000, 0.5),
    output_tokens=Spread(100, 0.6),
    gap_s=Spread(0),
    arrivals_s=120,
)
_SHARED_PREFIX = SimShape(
    clients=220,
    client_requests=1,
    prefixes=10,
    prefix_tokens=Spread(2048),
    opening_tokens=Spread(128),
    output_tokens=Spread(16),
    gap_s=Spread(0),
)


def _workload(name: str, shape: SimShape, **cluster: int) -> Source:
    return Source(f"the {name} workload", partial(converse, shape), DEFAULT_PROFILE, cluster)


WORKLOADS = {
    "agentic": _workload(
        "agentic",
        _AGENTIC,
        prefill=9,
        decode=16,
        decode_cache_tokens=7_700_000,
        host_cache_tokens=0,
    )._replace(
        profile=LONG_CONTEXT_PROFILE, hardware="DeepSeek-V4-Flash on 4 GB300s a worker", ranks=4
    ),
    "chat": _workload("chat", _CHAT, prefill=2, decode=2, page_size=64, host_cache_tokens=0),
    "documents": _workload("documents", _DOCUMENTS, prefill=2, decode=2),
    "open-loop": _workload("open-loop", _OPEN_LOOP, page_size=64, host_cache_tokens=0),
    "shared-prefix": _workload("shared-prefix", _SHARED_PREFIX, page_size=16),
}
