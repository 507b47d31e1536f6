"""The flags of `kvrelay bench`. Values stay text until deploy/cli/bench_plan.py reads them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from bench.load.workloads import SHAPES
from bench.sim.workloads import WORKLOADS
from deploy.cli.trace_flags import (
    ClosedLoop,
    TraceBlockSize,
    TraceEnd,
    TraceFile,
    TraceStart,
    option,
)

DEFAULT_URL = "http://127.0.0.1:8000"
WORKLOAD_NAMES = list(SHAPES | WORKLOADS)


def _size(name: str, text: str) -> Any:
    defaults = ", ".join(f"{key} {getattr(shape, name)}" for key, shape in SHAPES.items())
    values = {getattr(shape, name) for shape in SHAPES.values()}
    return option("NUMBER", f"{text} Default: {defaults if len(values) > 1 else values.pop()}.")


Text = str | None
Texts = list[str] | None


@dataclass(frozen=True)
class BenchFlags:
    url: Annotated[
        str, typer.Option(envvar="KVRELAY_URL", help="The server, with or without /v1.")
    ] = DEFAULT_URL
    model: Annotated[Text, option("NAME", "Default: the one that /v1/models lists.")] = None
    api_key: Annotated[
        Text, typer.Option(envvar="KVRELAY_API_KEY", help="The key for /v1; of several, the first.")
    ] = field(default=None, repr=False)
    workload: Annotated[
        Text, option("NAME", f"One of {', '.join(WORKLOAD_NAMES)}. Default: random.")
    ] = None
    trace: TraceFile = None
    trace_start: TraceStart = None
    trace_end: TraceEnd = None
    trace_block_size: TraceBlockSize = None
    closed_loop: ClosedLoop = False
    clients: Annotated[
        Texts, option("NUMBER", "Of --closed-loop: keep so many conversations going.")
    ] = None
    concurrency: Annotated[
        Texts, option("NUMBER", "Requests in flight. Default: 4, or the traffic's own times.")
    ] = None
    rate: Annotated[
        Texts, option("NUMBER", "Or begin so many conversations a second, however slow it is.")
    ] = None
    arrivals: Annotated[Text, option("[poisson|even]", "Of --rate. Default: poisson.")] = None
    load: Annotated[
        Texts, option("NUMBER", "Multiplies a trace's rate, or a simulator's workload's clients.")
    ] = None
    requests: Annotated[Text, option("NUMBER", "Send no more than this many.")] = None
    duration: Annotated[Text, option("SECONDS", "Send nothing after this long.")] = None
    conversations: Annotated[Text, _size("conversations", "All take turns in rotation.")] = None
    turns: Annotated[Text, _size("turns", "Requests in a conversation.")] = None
    input_tokens: Annotated[Text, _size("input_tokens", "New in each turn.")] = None
    output_tokens: Annotated[Text, _size("output_tokens", "Of each answer.")] = None
    prefixes: Annotated[Text, _size("prefixes", "Conversations open with one each.")] = None
    prefix_tokens: Annotated[Text, _size("prefix_tokens", "Of each prefix.")] = None
    think_time: Annotated[Text, option("SECONDS", "From an answer to the next turn.")] = None
    max_model_len: Annotated[
        Text, option("NUMBER", "Leave out a trace's requests of more tokens, in and out.")
    ] = None
    endpoint: Annotated[Text, option("[chat|completions]", "Default: chat.")] = None
    token_ids: Annotated[
        Text, option("FIRST-LAST", "Send completions of these ids, not text, for exact lengths.")
    ] = None
    extra: Annotated[Text, option("JSON", "Fields for each body; null takes one out.")] = None
    ttft_target: Annotated[Text, option("SECONDS", "For goodput: the longest TTFT.")] = None
    itl_target: Annotated[
        Text, option("SECONDS", "For goodput: the longest mean time between a request's tokens.")
    ] = None
    timeout: Annotated[str, option("SECONDS", "A request that takes longer fails.")] = "600"
    warmup: Annotated[str, option("NUMBER", "Requests to send first, and not count.")] = "0"
    seed: Annotated[
        Text, option("NUMBER", "Default: a new one, so that no earlier run's prompt is cached.")
    ] = None
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
    html: Annotated[Path | None, option("FILE", "Also write a report with plots.")] = None
