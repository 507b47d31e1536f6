"""The workloads on which kvrelay meets its peers. Each takes a server, and a seed for prompts."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import numpy as np

from bench.load.client import Target, connected
from bench.load.reply import Reply
from benchmarks.harness.client import complete, random_prompt
from benchmarks.harness.limits import Work, prefill_flops, step_bytes
from benchmarks.harness.servers import KVRELAY
from engine.models.config import ModelConfig

PROMPT_TOKENS = 1024
ONE_STREAM_TOKENS = 128
STREAMS, STREAM_TOKENS = 8, 96
CONVERSATIONS, TURNS, IN_FLIGHT, QUESTION_TOKENS, ANSWER_TOKENS = 16, 4, 4, 256, 16
CHAT_CACHE_TOKENS = 5120
ARRIVALS, ARRIVAL_TOKENS, ARRIVAL_OUTPUT_TOKENS, ARRIVAL_PAUSE_S = 3, 2048, 4, 0.5


class Flags(NamedTuple):
    kvrelay: tuple[str, ...]
    llama_cpp: tuple[str, ...]


class Workload(NamedTuple):
    title: str
    goal: float  # llama.cpp's time over ours
    flags: Flags
    time_s: Callable[[httpx.Client, int], float]
    figure: Callable[[float], float]  # from that time
    work: Callable[[ModelConfig], Work]
    share_goal: float | None = None  # of the machine's limit


def _timed_s(client: httpx.Client, prompts: list[list[int]], tokens: int, cached: int) -> float:
    with ThreadPoolExecutor(len(prompts)) as threads:
        started_s = time.perf_counter()
        replies = list(threads.map(lambda prompt: complete(client, prompt, tokens), prompts))
        elapsed_s = time.perf_counter() - started_s
    details = (reply["usage"]["prompt_tokens_details"] for reply in replies)
    hits = {each["cached_tokens"] if each else 0 for each in details}  # vLLM may leave out a 0
    if hits != {cached}:
        raise RuntimeError(f"{client.base_url} found {hits} tokens cached, and not {cached}")
    return elapsed_s


def _prefill_s(client: httpx.Client, seed: int) -> float:
    return _timed_s(client, [random_prompt(seed, PROMPT_TOKENS)], 1, cached=0)


def _one_stream_s(client: httpx.Client, seed: int) -> float:
    return _timed_s(client, [random_prompt(seed, 8)], ONE_STREAM_TOKENS, cached=0)


async def _streamed_s(client: httpx.Client, seed: int) -> float:
    async with connected(Target(f"{client.base_url}/v1")) as streaming:
        reply = Reply(0, asked_tokens=ONE_STREAM_TOKENS, prompt_tokens=8)
        await streaming.ask({"prompt": random_prompt(seed, 8)}, reply)
    if not reply.completed or reply.output_tokens != ONE_STREAM_TOKENS:
        raise RuntimeError(f"{client.base_url} gave {reply.output_tokens} tokens: {reply.failure}")
    return reply.last_s - reply.sent_s


def _eight_streams_s(client: httpx.Client, seed: int) -> float:
    contexts = [random_prompt(-1 - stream, PROMPT_TOKENS) for stream in range(STREAMS)]
    with ThreadPoolExecutor(STREAMS) as threads:
        list(threads.map(lambda context: complete(client, context, 1), contexts))
    # A new last token leaves each server exactly one to compute, and a new answer to cache.
    prompts = [context + random_prompt(seed, 1) for context in contexts]
    return _timed_s(client, prompts, STREAM_TOKENS, cached=PROMPT_TOKENS)


def _chat_s(client: httpx.Client, seed: int) -> float:
    """Each server gets its own answers back, as in a real chat, so that they can hit."""
    flags = {
        "url": client.base_url,
        "workload": "multi-turn",
        "endpoint": "completions",
        "conversations": CONVERSATIONS,
        "turns": TURNS,
        "input-tokens": QUESTION_TOKENS,
        "output-tokens": ANSWER_TOKENS,
        "concurrency": IN_FLIGHT,
        "seed": seed,
    }
    command = [KVRELAY, "bench", "--json", *(f"--{name}={value}" for name, value in flags.items())]
    result = json.loads(subprocess.check_output(command))
    if result["output_tokens"] != CONVERSATIONS * TURNS * ANSWER_TOKENS:
        raise RuntimeError(f"{client.base_url} gave {result['output_tokens']} tokens")
    print(f"{client.base_url} hit {result['hit_rate']:.1%} of the chat's tokens", file=sys.stderr)
    return float(result["duration_s"])


def _chat_work(config: ModelConfig) -> Work:
    starts = [turn * (QUESTION_TOKENS + ANSWER_TOKENS) for turn in range(TURNS)]
    flops = sum(prefill_flops(config, start, start + QUESTION_TOKENS) for start in starts)
    steps = (ANSWER_TOKENS - 1) * CONVERSATIONS / IN_FLIGHT
    read_bytes = sum(step_bytes(config, IN_FLIGHT, start + QUESTION_TOKENS) for start in starts)
    return Work(CONVERSATIONS * flops, steps * read_bytes)


async def _gaps_s(client: httpx.Client, seed: int) -> list[float]:
    """Of one stream, from the first long prompt's arrival to the end of the last one's pause."""
    async with connected(Target(f"{client.base_url}/v1")) as streaming:
        stream = Reply(0, asked_tokens=ARRIVAL_TOKENS, prompt_tokens=3)
        prompt = {"prompt": f"Story {seed}. Once upon a time"}
        asking = asyncio.create_task(streaming.ask(prompt, stream))
        while not (stream.chunks_s or asking.done()):
            await asyncio.sleep(0.05)
        first = len(stream.chunks_s) - 1
        for arrival in range(ARRIVALS):
            long_prompt = random_prompt(seed + arrival, ARRIVAL_TOKENS)
            await asyncio.to_thread(complete, client, long_prompt, ARRIVAL_OUTPUT_TOKENS)
            await asyncio.sleep(ARRIVAL_PAUSE_S)
        if not asking.cancel():
            raise RuntimeError(f"{client.base_url} ended the stream early: {stream.failure}")
        return list(np.diff(stream.chunks_s[first:]))


def _gap_p99_s(client: httpx.Client, seed: int) -> float:
    gaps_s = asyncio.run(_gaps_s(client, seed))
    print(f"{client.base_url}: {len(gaps_s)} gaps, of up to {max(gaps_s):.3f} s", file=sys.stderr)
    return float(np.percentile(gaps_s, 99))


_ONE_WORKER = Flags(("--prefill=0",), ("-np", f"{STREAMS}", "-c", f"{2 * STREAMS * PROMPT_TOKENS}"))
_TWO_ROLES = tuple(f"--{role}-cache-tokens={CHAT_CACHE_TOKENS}" for role in ("prefill", "decode"))
_ONE_STREAM = Workload(
    "Decode of one stream, tokens/s",
    1.6,
    _ONE_WORKER,
    _one_stream_s,
    lambda time_s: ONE_STREAM_TOKENS / time_s,
    lambda config: Work(0, ONE_STREAM_TOKENS * step_bytes(config, 1, ONE_STREAM_TOKENS / 2)),
    share_goal=0.75,
)

WORKLOADS = {
    "prefill": Workload(
        "Prefill of 1,024 tokens, tokens/s",
        1.6,
        _ONE_WORKER,
        _prefill_s,
        lambda time_s: PROMPT_TOKENS / time_s,
        lambda config: Work(prefill_flops(config, 0, PROMPT_TOKENS)),
    ),
    "one-stream": _ONE_STREAM,
    "streamed": _ONE_STREAM._replace(
        title="The same with stream: true, tokens/s",
        time_s=lambda client, seed: asyncio.run(_streamed_s(client, seed)),
        share_goal=None,
    ),
    "eight-streams": Workload(
        "Decode of eight streams at 1k context, tokens/s",
        4,
        _ONE_WORKER,
        _eight_streams_s,
        lambda time_s: STREAMS * STREAM_TOKENS / time_s,
        lambda config: Work(
            0, STREAM_TOKENS * step_bytes(config, STREAMS, PROMPT_TOKENS + STREAM_TOKENS / 2)
        ),
        share_goal=0.55,
    ),
    "chat": Workload(
        "Chat, turns a minute",
        1.7,
        Flags(_TWO_ROLES, ("-np", f"{IN_FLIGHT}", "-c", f"{CHAT_CACHE_TOKENS}")),
        _chat_s,
        lambda time_s: 60 * CONVERSATIONS * TURNS / time_s,
        _chat_work,
    ),
    "gap": Workload(
        "p99 gap of a stream among 2k-token prompts, ms",
        5,
        # The peer splits its cache evenly among its slots, and a quarter would not hold a prompt.
        # Its default batch would take a whole prompt in one step, so it gets kvrelay's chunk.
        Flags(_TWO_ROLES, ("-np", "2", "-c", f"{CHAT_CACHE_TOKENS}", "-b", "512")),
        _gap_p99_s,
        lambda time_s: 1000 * time_s,
        lambda config: Work(0, step_bytes(config, 1, 0)),
    ),
}
