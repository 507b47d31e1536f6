"""Goodput under overload, and fairness between tenants, with default settings.

python -m benchmarks.overload goodput --on live --shape prefill-heavy --load 3 --timeout 8
"""

import argparse
from collections.abc import Iterable
from typing import get_args

from bench.sim.traffic import WaitsFor
from benchmarks.overload import fairness, goodput
from benchmarks.overload.live import LiveRig
from benchmarks.overload.rig import HARDWARE, SimulatedRig

SCENARIOS = {
    "goodput": goodput.goodput,
    "batch": goodput.batch,
    "conversations": goodput.conversations,
    "flood": fairness.flood,
    "long-prompt": fairness.long_prompt,
    "shares": fairness.shares,
    "cache": fairness.cache,
}


def _print_table(rows: Iterable[goodput.Row]) -> None:
    """Row by row, since one may take minutes."""
    for number, row in enumerate(rows):
        if not number:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(row.values())} |", flush=True)


def main() -> None:
    shapes, statements = list(HARDWARE["cpu"].shapes), ["stated", "unstated"]
    timeouts = [*map(str, goodput.TIMEOUTS_S), "mix"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="+", choices=SCENARIOS)
    add("--on", nargs="+", choices=[*HARDWARE, "live"], default=list(HARDWARE))
    add("--shape", nargs="+", choices=shapes, default=shapes)
    add("--load", nargs="+", type=float, default=[3, 10], help="times the capacity")
    add("--timeout", nargs="+", choices=timeouts, default=timeouts, help="seconds")
    add("--statement", nargs="+", choices=statements, default=statements, help="of the timeout")
    add("--waits-for", nargs="+", choices=get_args(WaitsFor), default=["first_token"])
    add("--scale", type=float, default=1, help="of the runs' lengths and the crowds' sizes")
    args = parser.parse_args()
    if "live" in args.on and "conversations" in args.scenarios:
        parser.error("conversations is only simulated: a live turn would not repeat the answer")
    grid = goodput.Grid(args.shape, args.load, args.timeout, args.statement, args.waits_for)
    for name in args.scenarios:
        for place in args.on:
            if place == "live":
                print(f"\n{name}, measured live\n")
                _print_table(SCENARIOS[name](LiveRig(HARDWARE["cpu"], args.scale), grid))
            else:
                print(f"\n{name}, simulated with the {place} profile\n")
                _print_table(SCENARIOS[name](SimulatedRig(HARDWARE[place], args.scale), grid))


if __name__ == "__main__":
    main()
