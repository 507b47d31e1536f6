"""kvrelay with `--speculation ngram` beside `off`, and beside llama.cpp's n-gram speculation.

python -m benchmarks.speculation rewrite novel eight-streams --llama-server PATH --gguf PATH
"""

import argparse
import asyncio
import shlex
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks.harness.client import flush
from benchmarks.harness.peers import THREADS, add_llama_cpp_arguments, running_llama_cpp
from benchmarks.harness.servers import Server, running_kvrelay
from benchmarks.speculation.texts import EDITS, STORIES
from benchmarks.speculation.turns import (
    Turn,
    median_ratio,
    speculated_tokens,
    stream_chats,
    take_turns,
)
from benchmarks.speculation.twins import running_twins
from wire.settings import Speculation

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The fastest of those that benchmarks/README.md lists.
LLAMA_CPP_FLAGS = (
    "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 35 -fa off"
)
_MAX_REWRITE_TOKENS = 800
_WARM_UP_TOKENS = 16


class Workload(NamedTuple):
    title: str
    turn: Callable[[Server, int], Turn]  # takes the run's number
    runs: int
    goal: float  # our decode speed over the other's
    with_prompt: bool = False  # whether the whole request gets a row too


def _rewrite(server: Server, run: int, **fields: Any) -> Turn:
    edit = EDITS[run % len(EDITS)]
    turn = stream_chats(server, [edit.messages], _MAX_REWRITE_TOKENS, {"ignore_eos": None} | fields)
    if not edit.is_made_in(turn.texts[0]):
        raise RuntimeError(
            f"{server.client.base_url} did not return the edited file:\n{turn.texts[0]}"
        )
    return turn


def _kvrelay_rewrite(server: Server, run: int) -> Turn:
    flush(server.client, "device", "host")
    turn = _rewrite(server, run)
    flush(server.client)  # so that no write falls into the other's turn
    return turn


def _stories(streams: int, tokens: int, server: Server, run: int) -> Turn:
    """They are sampled, so that each run has new text, and a greedy answer's loops are rare."""
    chats = [STORIES[(run + stream) % len(STORIES)] for stream in range(streams)]
    turn = stream_chats(server, chats, tokens, {"temperature": 0.7, "seed": run})
    flush(server.client)
    return turn


WORKLOADS = {
    "rewrite": Workload("Rewriting a file", _kvrelay_rewrite, 3, 2.5, with_prompt=True),
    "novel": Workload("Novel text", partial(_stories, 1, 48), 30, 0.98),
    "eight-streams": Workload("Eight streams of it", partial(_stories, 8, 32), 14, 0.98),
}


def compare(
    workload: Workload, ours: Server, other_name: str, other: Callable[[int], Turn]
) -> Iterator[list[str]]:
    """Rows of the table. The counts of tokens are ours, over all runs."""
    before = asyncio.run(speculated_tokens(ours))
    pairs = take_turns(partial(workload.turn, ours), other, workload.runs)
    after = asyncio.run(speculated_tokens(ours))
    tokens = sum(turn.output_tokens for turn, _ in pairs)
    counts = [tokens, *(now - then for now, then in zip(after, before, strict=True))]
    same = sum(our_turn.texts == their_turn.texts for our_turn, their_turn in pairs)
    if other_name == "off" and same < len(pairs):
        raise RuntimeError(f"speculation changed {len(pairs) - same} of {len(pairs)} runs' texts")
    speeds = [(a.decode_tokens_per_s, b.decode_tokens_per_s) for a, b in pairs]
    verdict = median_ratio([a / b for a, b in speeds]).verdict(workload.goal)
    yield [
        f"{workload.title}, decode",
        other_name,
        *_speed_cells(speeds),
        f"{workload.goal}, {verdict}",
        f"{same} of {len(pairs)}",
        *(f"{count:,}" for count in counts),
    ]
    if workload.with_prompt:
        speeds = [(a.whole_tokens_per_s, b.whole_tokens_per_s) for a, b in pairs]
        yield ["The same, whole request", other_name, *_speed_cells(speeds), *[""] * 5]


def _speed_cells(speeds: list[tuple[float, float]]) -> list[str]:
    ratio = median_ratio([ours / theirs for ours, theirs in speeds])
    return [
        *(
            f"{statistics.median(runs):.1f} ({min(runs):.1f} to {max(runs):.1f})"
            for runs in zip(*speeds, strict=True)
        ),
        f"{ratio.median:.3f} ({ratio.low:.3f} to {ratio.high:.3f})",
    ]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    add_llama_cpp_arguments(parser, required=False)
    parser.add_argument("--llama-flags", default=LLAMA_CPP_FLAGS, help="how it speculates")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", type=int, help="default: each workload's own")
    parser.add_argument("--control", action="store_true", help="run off against off, for the noise")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")
    return args


def _print_rows(rows: Iterator[list[str]]) -> None:
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    args = _arguments()
    chosen = {
        name: WORKLOADS[name]._replace(runs=args.runs or WORKLOADS[name].runs)
        for name in args.workloads
    }
    speculation: Speculation = "off" if args.control else "ngram"
    columns = ["Workload", "Against", speculation, "Other", "Ratio", "Goal", "Same text"]
    columns += ["Tokens", "Accepted", "Rejected"]
    print(f"Output tokens/s on {THREADS} threads: median (range). A ratio is the median of each")
    print("run's, with its 95% interval, or with the range for under six runs.\n")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    with running_twins(args.model, [speculation, "off"]) as (ours, off):
        for workload in chosen.values():
            for server in (ours, off):  # which also caches the stories' prompts
                streams = 1 if workload.with_prompt else len(STORIES)
                _stories(streams, _WARM_UP_TOKENS, server, workload.runs)
            _print_rows(compare(workload, ours, "off", partial(workload.turn, off)))
    if args.llama_server and "rewrite" in chosen:
        serve = ("--model", args.model, "--device=cpu", "--prefill=0", "--no-warm-next-turn")
        flags = ["-np", "1", "-c", "2048", *shlex.split(args.llama_flags)]
        with (
            running_kvrelay(*serve, f"--speculation={speculation}", store="none") as ours,
            running_llama_cpp(args.llama_server, args.gguf, flags) as llama_cpp,
        ):
            for server in (ours, llama_cpp):
                stream_chats(server, STORIES[:1], _WARM_UP_TOKENS, {})
            theirs = partial(_rewrite, llama_cpp, cache_prompt=False)
            _print_rows(compare(chosen["rewrite"]._replace(goal=1), ours, "llama.cpp", theirs))


if __name__ == "__main__":
    main()
