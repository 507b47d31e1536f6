"""A worker on a GPU, in Llama-3.1-8B's shape with random weights, beside the card's ceilings.

python -m benchmarks.gpu
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Collection
from functools import partial

from benchmarks.gpu.isolation import Part, Result, TimeLimits, measure
from benchmarks.gpu.schemes import SCHEMES
from benchmarks.gpu.tables import Tables
from benchmarks.gpu.workloads import CEILINGS, UNQUANTIZED, Setup

# In the order in which they run, so that a time limit takes the slow and the least important.
PARTS = ("hand-off", "default", "no-deterministic", "latent", "quantized", "transformers")
FAULT = "FAILED: "  # begins each of the last lines


def benchmark(
    setup: Setup,
    chosen: Collection[str],
    measure: Callable[[Part, Callable[[str, Result], None]], None],
) -> list[str]:
    """Prints the tables, and returns what failed."""
    tables, greedy = Tables(setup), setup.greedy()
    served = [each.name for each in (*greedy, *setup.drawn())]
    # Last, since the profiler slows the launches that follow it.
    profiles = [each.profile_name for each in greedy]
    uncached = [each.name for each in greedy if each.decodes or not each.cached_tokens]
    model = "benchmarks.gpu.model:measure_model"
    parts: dict[str, tuple[Part, Callable[[str, Result], None]]] = {
        "ceilings": (
            Part("benchmarks.gpu.peers:measure_ceilings", [CEILINGS], {}),
            tables.ceilings,
        ),
        "default": (
            Part(model, served + profiles, {"deterministic": True}),
            partial(tables.model, True),
        ),
        "hand-off": (
            Part("benchmarks.gpu.handoff:measure_handoff", [f"{setup.prompt_tokens:,} tokens"], {}),
            tables.handoff,
        ),
        "no-deterministic": (
            Part(model, served, {"deterministic": False}),
            partial(tables.model, False),
        ),
        "latent": (
            Part("benchmarks.gpu.latent:measure_latent", [w.name for w in setup.latent()], {}),
            tables.latent,
        ),
        "quantized": (
            Part("benchmarks.gpu.quantized:measure_quantized", [UNQUANTIZED, *SCHEMES], {}),
            tables.quantized,
        ),
        "transformers": (
            Part("benchmarks.gpu.peers:measure_transformers", uncached, {}),
            tables.transformers,
        ),
    }
    for name in ("ceilings", *(name for name in PARTS if name in chosen)):
        tables.begin(name)
        measure(*parts[name])
    return tables.faults


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="Default: all.")
    parser.add_argument("--limit-s", type=float, default=math.inf, help="Names what it cuts off.")
    arguments, setup = parser.parse_args(), Setup()
    limits = TimeLimits(time.monotonic() + arguments.limit_s)
    print(f"Llama-3.1-8B's shape in bfloat16. Decode is from {setup.context_tokens:,} of context.")
    faults = benchmark(
        setup, arguments.only, lambda part, report: measure(part, setup, limits, report)
    )
    print("", *(FAULT + fault for fault in faults), sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
