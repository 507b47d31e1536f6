"""What the table and the page show of simulated runs."""

import dataclasses
from collections.abc import Callable

from bench.report.comparison import Comparison, Rows, Run, seconds
from bench.report.page import HITS, TTFT, Chart, Layout
from bench.sim.results.result import SIMULATED_MISS_REASONS, SimResult
from bench.sim.source import Source
from wire.metrics import TIERS

_QUEUES = Chart("Queue depth, requests on all workers", lambda part: part.queued_requests)
_CAPTION = (
    "A request counts when its first token comes. It waits for room on decode in the bootstrap "
    "queue of its prefill worker and the reservation queue of its decode worker at once, and then "
    "for prefill in the waiting queue."
)


def compare(source: Source, runs: list[Run[SimResult]]) -> tuple[Comparison[SimResult], Layout]:
    profile = dataclasses.asdict(source.profile)
    facts = {
        "simulated": True,
        "traffic": source.name,
        "hardware": source.hardware,
        "profile": profile,
    }
    heading = f"Simulated, not measured: {source.name}. Hardware: {source.hardware}"
    return (
        Comparison(heading, runs, _figures(runs), facts),
        Layout((HITS, _QUEUES, TTFT), _CAPTION, "simulated seconds", {"Hardware profile": profile}),
    )


def _figures(runs: list[Run[SimResult]]) -> list[Rows[SimResult]]:
    def hits(tier: str) -> Callable[[SimResult], str]:
        return lambda r: f"{r.hit_rate_by_tier[tier]:.1%}"

    def misses(reason: str) -> Callable[[SimResult], str]:
        return lambda r: f"{r.missed_tokens[reason] / max(r.prompt_tokens, 1):.1%}"

    rates: Rows[SimResult] = {
        "Tokens/s": lambda r: f"{r.tokens_per_s:,.0f}",
        "Output tokens/s": lambda r: f"{r.output_tokens_per_s:,.0f}",
    }
    if len(runs) > 1 and (first := runs[0].result.tokens_per_s):
        rates["Tokens/s over the first run's"] = lambda r: f"{r.tokens_per_s / first:.2f}x"
    return [
        {
            "Requests": lambda r: f"{r.requests:,}",
            "  refused as too large": lambda r: f"{r.refused:,}",
            "Prompt tokens": lambda r: f"{r.prompt_tokens:,}",
            "Simulated time": lambda r: seconds(r.duration_s),
        },
        {
            "Hit rate": lambda r: f"{r.hit_rate:.1%}",
            **{f"  {tier}": hits(tier) for tier in TIERS},
            "Ideal hit rate": lambda r: f"{r.ideal_hit_rate:.1%}",
        },
        {
            f"Missed: {reason.replace('_', ' ')}": misses(reason)
            for reason in SIMULATED_MISS_REASONS
        },
        {
            "TTFT p50": lambda r: seconds(r.ttft_p50_s),
            "TTFT p90": lambda r: seconds(r.ttft_p90_s),
            "TTFT p99": lambda r: seconds(r.ttft_p99_s),
            **rates,
        },
        {
            "Peak queued for decode room": lambda r: _peak(r, "reservation"),
            "Peak queued for prefill": lambda r: _peak(r, "waiting"),
            "Busiest worker over the mean": lambda r: f"{r.compute_imbalance:.2f}x",
            "Retractions": lambda r: f"{r.retractions:,}",
        },
    ]


def _peak(result: SimResult, queue: str) -> str:
    return f"{max((part.queued_requests[queue] for part in result.timeline), default=0):,.0f}"
