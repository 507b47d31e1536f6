"""A run's figures. Only completed requests have a time or tokens in any of them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from bench.load.driver import Log
from bench.load.reply import Reply
from bench.report.comparison import INTERVALS
from wire.metrics import TIERS

PERCENTS = (50, 90, 99)

Times = Sequence[float] | npt.NDArray[np.float64]


class Targets(NamedTuple):
    """The most that a request may take, to count towards goodput."""

    ttft_s: float | None = None
    itl_s: float | None = None

    def are_met(self, reply: Reply) -> bool:
        times_s = (reply.ttft_s, reply.itl_s or 0)
        return all(most is None or took <= most for took, most in zip(times_s, self, strict=True))


class BenchInterval(NamedTuple):
    """One of the equal parts of a run. A request's tokens and TTFT count at its first token."""

    end_s: float
    prompt_tokens: int
    cached_tokens: dict[str, int]  # by tier, or as "any tier" where the server does not say
    open_requests: float  # a mean
    completed: int
    failed: int
    ttft_p50_s: float | None
    ttft_p90_s: float | None


@dataclass(frozen=True)
class BenchResult:
    """None stands for what was not measured, or not reported by the server."""

    requests: int
    completed: int
    failed: int
    unfinished: int  # when the run was interrupted
    interrupted: bool
    errors: dict[str, int]  # by kind
    error_examples: dict[str, str]
    prompt_tokens: int
    output_tokens: int
    duration_s: float
    requests_per_s: float
    turns_per_min: float  # the same, but only up to the time limit, after which the load falls
    tokens_per_s: float  # prompt and output
    output_tokens_per_s: float
    goodput_per_s: float | None
    goodput_share: float | None  # of the requests that ended, failed ones too
    hit_rate: float | None
    hit_rate_by_tier: dict[str, float] | None
    ttft_mean_s: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    ttft_p99_s: float | None
    itl_mean_s: float | None
    itl_p50_s: float | None
    itl_p90_s: float | None
    itl_p99_s: float | None
    gap_mean_s: float | None
    gap_p50_s: float | None
    gap_p90_s: float | None
    gap_p99_s: float | None
    latency_mean_s: float | None
    latency_p50_s: float | None
    latency_p90_s: float | None
    latency_p99_s: float | None
    without_usage: int
    short_answers: int
    schedule_lag_p99_s: float | None
    client_cpu_share: float
    timeline: list[BenchInterval]


def summarise(log: Log, targets: Targets) -> BenchResult:
    done = [reply for reply in log.replies if reply.completed]
    failures = [reply.failure for reply in log.replies if reply.failure]
    duration_s = log.ended_s - log.began_s
    prompt_tokens = sum(reply.prompt_tokens for reply in done)
    output_tokens = sum(reply.output_tokens for reply in done)
    sending_s = log.sending_s or duration_s
    in_time = sum((reply.ended_s or 0) - log.began_s <= sending_s for reply in done)
    good = sum(map(targets.are_met, done))
    ended = len(done) + len(failures)
    is_judged = targets != Targets() and ended > 0
    has_hits = any(reply.cached_tokens is not None for reply in done)
    has_tiers = any(reply.cached_by_tier for reply in done)
    shares = {
        tier: tokens / max(prompt_tokens, 1)
        for tier, tokens in _cached_tokens(done, by_tier=has_tiers).items()
    }
    gaps_s = np.concatenate([[], *(np.diff(reply.chunks_s) for reply in done)])
    return BenchResult(
        requests=len(log.replies),
        completed=len(done),
        failed=len(failures),
        unfinished=len(log.replies) - ended,
        interrupted=log.interrupted,
        errors=dict(Counter(failure.kind for failure in failures).most_common()),
        error_examples=dict(reversed(failures)),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        duration_s=duration_s,
        requests_per_s=len(done) / duration_s,
        turns_per_min=60 * in_time / sending_s,
        tokens_per_s=(prompt_tokens + output_tokens) / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        goodput_per_s=good / duration_s if is_judged else None,
        goodput_share=good / ended if is_judged else None,
        hit_rate=sum(shares.values()) if has_hits else None,
        hit_rate_by_tier=shares if has_tiers else None,
        **_spread("ttft", [reply.ttft_s for reply in done]),
        **_spread("itl", [itl_s for reply in done if (itl_s := reply.itl_s) is not None]),
        **_spread("gap", gaps_s),
        **_spread("latency", [reply.last_s - reply.sent_s for reply in done]),
        without_usage=sum(not reply.has_usage for reply in done),
        short_answers=sum(r.has_usage and r.output_tokens < r.asked_tokens for r in done),
        schedule_lag_p99_s=_percentile(log.lags_s, 99),
        client_cpu_share=log.cpu_share,
        timeline=_timeline(log, by_tier=has_tiers),
    )


def _cached_tokens(done: Sequence[Reply], *, by_tier: bool) -> dict[str, int]:
    if not by_tier:
        return {"any tier": sum(reply.cached_tokens or 0 for reply in done)}
    hits = [reply.cached_by_tier for reply in done if reply.cached_by_tier]
    return {tier: sum(tokens[tier] for tokens in hits) for tier in TIERS}


def _spread(name: str, times_s: Times) -> dict[str, float | None]:
    return {
        f"{name}_mean_s": float(np.mean(times_s)) if len(times_s) else None,
        **{f"{name}_p{percent}_s": _percentile(times_s, percent) for percent in PERCENTS},
    }


def _percentile(times_s: Times, percent: int) -> float | None:
    """Interpolated, as aiperf's and vLLM's are."""
    return float(np.percentile(times_s, percent)) if len(times_s) else None


def _timeline(log: Log, *, by_tier: bool) -> list[BenchInterval]:
    edges_s = np.linspace(log.began_s, log.ended_s, INTERVALS + 1)
    sent_s = np.array([reply.sent_s for reply in log.replies])
    ended_s = np.array([reply.ended_s or log.ended_s for reply in log.replies])

    def split(timed: Iterable[tuple[float, Reply]]) -> list[list[Reply]]:
        parts: list[list[Reply]] = [[] for _ in range(INTERVALS)]
        for time_s, reply in timed:
            share = (time_s - log.began_s) / (log.ended_s - log.began_s)
            parts[min(int(share * INTERVALS), INTERVALS - 1)].append(reply)
        return parts

    firsts = split((reply.first_s, reply) for reply in log.replies if reply.completed)
    ends = split((reply.ended_s, reply) for reply in log.replies if reply.ended_s)
    timeline = []
    for span_s, begun, ended in zip(itertools.pairwise(edges_s), firsts, ends, strict=True):
        open_s = (ended_s.clip(*span_s) - sent_s.clip(*span_s)).sum()
        ttfts_s = [reply.ttft_s for reply in begun]
        completed = sum(reply.completed for reply in ended)
        timeline.append(
            BenchInterval(
                float(span_s[1] - log.began_s),
                sum(reply.prompt_tokens for reply in begun),
                _cached_tokens(begun, by_tier=by_tier),
                float(open_s / (span_s[1] - span_s[0])),
                completed,
                len(ended) - completed,
                _percentile(ttfts_s, 50),
                _percentile(ttfts_s, 90),
            )
        )
    return timeline
