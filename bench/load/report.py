"""What the table and the page show of measured runs."""

from collections.abc import Callable, Iterator, Sequence

from bench.load.result import PERCENTS, BenchResult
from bench.report.comparison import Comparison, Rows, Run, seconds
from bench.report.page import HITS, TTFT, Chart, Layout
from wire.metrics import TIERS

LATE_S = 0.05
BUSY_CPU_SHARE = 0.9

_TIMES = {"ttft": "TTFT", "itl": "Inter-token", "gap": "Chunk gap", "latency": "Whole request"}
_CHARTS = (
    Chart("Requests in flight", lambda part: {"open": part.open_requests}),
    TTFT,
    Chart("Requests that ended", lambda part: {"completed": part.completed, "failed": part.failed}),
)
_CAPTION = "A completed request's hits and TTFT count when its first token came."


def compare(
    traffic: str, url: str, runs: list[Run[BenchResult]], traffic_warnings: Sequence[str] = ()
) -> tuple[Comparison[BenchResult], Layout]:
    results = [run.result for run in runs]
    warnings = [
        f"run {number}: {warning}" if len(runs) > 1 else warning
        for number, result in enumerate(results, start=1)
        for warning in _warnings(result)
    ]
    warnings += traffic_warnings
    facts = {"simulated": False, "traffic": traffic, "url": url, "warnings": warnings}
    has_hits = any(result.hit_rate is not None for result in results)
    charts = (HITS, *_CHARTS) if has_hits else _CHARTS
    return (
        Comparison(f"Measured: {traffic}, at {url}", runs, _figures(results), facts),
        Layout(charts, _CAPTION, "seconds", {}, warnings),
    )


def _warnings(result: BenchResult) -> Iterator[str]:
    if result.interrupted:
        yield (
            f"interrupted with {result.unfinished:,} requests open; the figures leave them out, "
            "and they may have been the slow ones"
        )
    for kind, requests in result.errors.items():
        yield (
            f"{requests:,} of {result.requests:,} requests failed as {kind}, and are in no time "
            f"or rate. The first: {result.error_examples[kind]}"
        )
    if (lag_s := result.schedule_lag_p99_s or 0) > LATE_S:
        yield (
            f"this client could not keep its schedule: requests left {seconds(lag_s)} late at p99, "
            "so the server got less load than was asked for"
        )
    if result.client_cpu_share > BUSY_CPU_SHARE:
        yield (
            f"this client took {result.client_cpu_share:.0%} of a core, "
            "so the figures may show its limit and not the server's"
        )
    if result.without_usage:
        yield (
            f"{result.without_usage:,} answers came with no usage, so a chunk counts as one token "
            "and a prompt as its planned length"
        )
    if result.short_answers:
        yield (
            f"{result.short_answers:,} answers had fewer tokens than were asked for; "
            "the server may not know ignore_eos"
        )


def _figures(results: list[BenchResult]) -> list[Rows[BenchResult]]:
    def errors(kind: str) -> Callable[[BenchResult], str]:
        return lambda r: f"{r.errors.get(kind, 0):,}"

    def hits(tier: str) -> Callable[[BenchResult], str]:
        return lambda r: _share(r.hit_rate_by_tier[tier] if r.hit_rate_by_tier else None)

    def time(key: str) -> Callable[[BenchResult], str]:
        return lambda r: _time(getattr(r, key))

    tiers = TIERS if any(result.hit_rate_by_tier for result in results) else ()
    return [
        {
            "Requests": lambda r: f"{r.requests:,}",
            "  completed": lambda r: f"{r.completed:,}",
            "  failed": lambda r: f"{r.failed:,}",
            **{f"    {kind}": errors(kind) for result in results for kind in result.errors},
            **({"  unfinished": lambda r: f"{r.unfinished:,}"} if results[-1].unfinished else {}),
            "Prompt tokens": lambda r: f"{r.prompt_tokens:,}",
            "Output tokens": lambda r: f"{r.output_tokens:,}",
            "Time": lambda r: seconds(r.duration_s),
        },
        {"Hit rate": lambda r: _share(r.hit_rate), **{f"  {tier}": hits(tier) for tier in tiers}},
        *(
            {f"{title} p{percent}": time(f"{name}_p{percent}_s") for percent in PERCENTS}
            for name, title in _TIMES.items()
        ),
        {
            "Requests/s": lambda r: f"{r.requests_per_s:,.2f}",
            "Turns a minute": lambda r: f"{r.turns_per_min:,.1f}",
            "Tokens/s": lambda r: f"{r.tokens_per_s:,.0f}",
            "Output tokens/s": lambda r: f"{r.output_tokens_per_s:,.1f}",
            "Goodput, requests/s": lambda r: (
                "no target" if r.goodput_per_s is None else f"{r.goodput_per_s:,.2f}"
            ),
            "  share of requests": lambda r: _share(r.goodput_share),
        },
    ]


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _time(time_s: float | None) -> str:
    return "-" if time_s is None else f"{time_s * 1000:.1f} ms" if time_s < 1 else seconds(time_s)
