"""`kvrelay bench`."""

import asyncio
import dataclasses
import resource
import signal
import sys

import typer
import uvloop

from bench.load.client import BenchClient, connected
from bench.load.driver import MAX_REQUESTS, LoadDriver, Log, Pace
from bench.load.reply import Reply
from bench.load.report import compare
from bench.load.result import BenchResult, summarise
from bench.load.workloads import openings
from bench.report.comparison import Run
from deploy.cli.bench_flags import BenchFlags
from deploy.cli.bench_plan import DEFAULT_CONCURRENCY, BenchPlan, PlannedRun, make_plan
from deploy.cli.output import choose_output, showing_progress
from wire.errors import StartupError
from wire.logs import printable

INTERRUPTED_STATUS = 130


def run_bench(flags: BenchFlags) -> None:
    plan = make_plan(flags)
    output = choose_output(flags.as_json, flags.html, flags.trace)
    # Each open request has a socket, and the usual soft limit is 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    runs = uvloop.run(_measure(plan))
    comparison, layout = compare(plan.name, plan.target.url, runs, plan.warnings)
    output.show(comparison, layout)
    for warning in layout.warnings:
        print(f"kvrelay: warning: {warning}", file=sys.stderr)
    results = [run.result for run in runs]
    if results[-1].interrupted:
        raise typer.Exit(INTERRUPTED_STATUS)
    if failed := sum(result.failed for result in results):
        requests = sum(result.requests for result in results)
        raise StartupError(f"{failed:,} of {requests:,} requests failed")
    if not all(result.requests for result in results):
        raise StartupError("no request was due within --duration")


async def _measure(plan: BenchPlan) -> list[Run[BenchResult]]:
    async with connected(plan.target) as client:
        model = await client.find_model()
    interrupt = asyncio.Event()
    for ending in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(ending, interrupt.set)

    runs = []
    async with connected(dataclasses.replace(plan.target, model=model)) as client:
        if plan.warmup_requests:
            await _warm_up(client, plan, interrupt)
        for number, planned in enumerate(plan.runs, start=1):
            log = await _send(client, planned, f"Run {number} of {len(plan.runs)}", interrupt)
            settings = {"model": printable(model), **planned.settings}
            runs.append(Run(settings, summarise(log, plan.targets)))
            if log.interrupted:
                break
    return runs


async def _warm_up(client: BenchClient, plan: BenchPlan, interrupt: asyncio.Event) -> None:
    """With the first run's first turns in other words, so that it leaves no hit behind."""
    first = plan.runs[0]
    pace = Pace(first.pace.concurrency or DEFAULT_CONCURRENCY, requests=plan.warmup_requests)
    writer = first.writer._replace(seed=f"warm-up {first.writer.seed}")
    planned = PlannedRun({}, lambda: openings(first.traffic, plan.warmup_requests), pace, writer)
    log = await _send(client, planned, "Warming up", interrupt)
    if log.interrupted:
        raise typer.Exit(INTERRUPTED_STATUS)
    for reply in log.replies:
        if reply.failure:
            raise StartupError("a warm-up request failed as {}: {}".format(*reply.failure))


async def _send(
    client: BenchClient, planned: PlannedRun, title: str, interrupt: asyncio.Event
) -> Log:
    traffic, pace = planned.traffic(), planned.pace
    requests = min(traffic.requests or MAX_REQUESTS, pace.requests)
    ended, kinds = 0, set[str]()

    def on_reply(reply: Reply) -> None:
        nonlocal ended
        ended += 1
        on_progress(ended)
        # At once, so that nobody waits out a long run that is failing.
        if reply.failure and reply.failure.kind not in kinds:
            kinds.add(reply.failure.kind)
            print("{}: a request failed as {}: {}".format(title, *reply.failure), file=sys.stderr)

    with showing_progress(title, requests if traffic.requests else None) as on_progress:
        return await LoadDriver(client, planned.writer, pace, on_reply).run(traffic, interrupt)
