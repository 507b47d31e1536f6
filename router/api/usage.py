"""What a request's choices add up to. A prompt counts once, as its first choice found it."""

from collections.abc import Iterator
from typing import Any

from router.api.output import OutputProcessor
from router.routing.misses import missed_tokens
from wire import relay_pb2 as pb
from wire.metrics import MISS_REASONS, TIERS, WORKER_STAGES
from wire.reports import PotentialHitTokens


class TokenUsage:
    def __init__(self, choices_each: int) -> None:
        self.choices: list[OutputProcessor] = []  # as they are opened; the first is choice 0
        self._choices_each = choices_each

    @property
    def prompt_tokens(self) -> int:
        return sum(c.stream.prompt_tokens for c in self.choices if self._is_first(c))

    @property
    def output_tokens(self) -> int:
        return sum(choice.output_tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        """They are among `output_tokens`."""
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def recoveries(self) -> int:
        return sum(choice.stream.recoveries for choice in self.choices)

    @property
    def cached_tokens(self) -> dict[str, int]:
        return {tier: sum(_hits(report)[tier] for _, report in self._firsts()) for tier in TIERS}

    @property
    def missed_tokens(self) -> dict[str, int]:
        missed = dict.fromkeys(MISS_REASONS, 0)
        for choice, report in self._firsts():
            route, prompt_tokens = choice.stream.first_route, choice.stream.prompt_tokens
            assert route is not None
            if choice.prompt.submit.scores_prompt:
                missed["prompt_logprobs"] += prompt_tokens
                continue
            potential_hits = PotentialHitTokens(
                *(getattr(report.prospects, f) for f in PotentialHitTokens._fields)
            )
            cached_tokens = sum(_hits(report).values())
            previous_tokens = change.previous_tokens if (change := choice.prompt.change) else 0
            for why, tokens in missed_tokens(
                route, prompt_tokens, cached_tokens, potential_hits, previous_tokens
            ).items():
                missed[why] += tokens
        return missed

    @property
    def workers(self) -> dict[str, str | None]:
        """Of choice 0."""
        stream = self.choices[0].stream
        return {
            "prefill_worker": stream.first_route.prefill if stream.first_route else None,
            "decode_worker": stream.decode_worker or None,
        }

    def summary(self) -> dict[str, Any]:
        """A reply's `kvrelay` object."""
        timings_s = timings_of(self.choices[0])
        change = self.choices[0].prompt.change
        served = {
            **self.workers,
            "cached_tokens": self.cached_tokens,
            "missed_tokens": self.missed_tokens,
            "changed_at": change and {"token": change.token, "field": change.field},
            "transferred_tokens": sum(report.transferred_tokens for _, report in self._firsts()),
            "recoveries": self.recoveries,
            "timings_ms": {name: round(1000 * s, 3) for name, s in timings_s.items()},
        }
        if self._choices_each > 1:
            served["repeated_tokens"] = sum(
                choice.stream.prompt_tokens - sum(_hits(choice.stream.report).values())
                for choice in self.choices
                if choice.stream.report is not None and not self._is_first(choice)
            )
        return served

    def _is_first(self, choice: OutputProcessor) -> bool:
        return choice.index % self._choices_each == 0

    def _firsts(self) -> Iterator[tuple[OutputProcessor, pb.PromptReport]]:
        for choice in self.choices:
            if choice.stream.report is not None and self._is_first(choice):
                yield choice, choice.stream.report


def timings_of(choice: OutputProcessor) -> dict[str, float]:
    return {stage: getattr(choice.stream.report, f"{stage}_s") for stage in WORKER_STAGES}


def _hits(report: pb.PromptReport) -> dict[str, int]:
    return {tier: getattr(report, f"{tier}_cached_tokens") for tier in TIERS}
