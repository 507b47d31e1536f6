"""What the sampler is asked, and what it answers."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # unsigned, 64 bits
    top_logprobs: int | None = None  # None: no logprobs at all; 0: only the sampled token's


@dataclass(frozen=True, slots=True)
class SampledToken:
    """Logprobs are the model's own, before temperature and truncation."""

    id: int
    logprob: float = 0.0
    top_ids: tuple[int, ...] = ()  # most likely first
    top_logprobs: tuple[float, ...] = ()
    rank: int = 0  # only for a prompt's tokens: how many are at least as likely
