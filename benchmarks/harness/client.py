"""A benchmark's client of a running cluster: completions of exact lengths, whole or streamed."""

import asyncio
import json
import math
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.servers import Server


def random_prompt(seed: int | str, tokens: int) -> list[int]:
    # Ids, so that all servers see the same tokens; random, so that no prefix is cached by chance.
    return random.Random(seed).choices(range(1000, 30_000), k=tokens)


def complete(client: httpx.Client, prompt: list[int], output_tokens: int) -> dict[str, Any]:
    body = {"prompt": prompt, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
    reply: dict[str, Any] = client.post("/v1/completions", json=body).raise_for_status().json()
    usage = reply["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), output_tokens):
        raise RuntimeError(f"{client.base_url} did other work than it was asked for: {usage}")
    return reply


def flush(client: httpx.Client, *tiers: str) -> None:
    """Waits for pending writes, and then drops these tiers."""
    client.post("/admin/flush", json={"tiers": tiers}).raise_for_status()


def burst_s(client: httpx.Client, prompts: Sequence[list[int]], output_tokens: int) -> float:
    """To complete them all at once. Their writes count, so none falls into another's turn."""
    with ThreadPoolExecutor(len(prompts)) as threads:
        started_s = time.perf_counter()
        list(threads.map(lambda prompt: complete(client, prompt, output_tokens), prompts))
        flush(client)
        return time.perf_counter() - started_s


# Longer than a request waits for a restart.
PATIENCE_S = 240


@dataclass
class Exchange:
    """A request, and as much of its reply as has come."""

    prompt: list[int]
    max_tokens: int
    options: dict[str, Any] = field(default_factory=dict)  # by default it is greedy and streamed
    headers: dict[str, str] = field(default_factory=dict)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    arrivals_s: list[float] = field(default_factory=list)  # of each token
    sent_s: float = 0.0
    kept_alive_s: float = -math.inf  # when the last keep-alive came
    ended_s: float | None = None  # None if the client left first
    response: httpx.Response | None = None
    summary: dict[str, Any] = field(default_factory=dict)  # the reply's `kvrelay`
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def open_client(server: Server) -> httpx.AsyncClient:
    # A kept connection may be closed by the server just as it is used again.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    url = server.client.base_url
    return httpx.AsyncClient(base_url=url, timeout=PATIENCE_S, limits=limits, trust_env=False)


async def ask(client: httpx.AsyncClient, exchange: Exchange) -> Exchange:
    """Fills it in as the reply comes, and never retries. Cancel it to disconnect."""
    body: dict[str, Any] = {"prompt": exchange.prompt, "max_tokens": exchange.max_tokens}
    body |= {"temperature": 0, "stream": True, "ignore_eos": True, "return_token_ids": True}
    body |= exchange.options
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    exchange.sent_s = time.monotonic()
    try:
        async with client.stream(
            "POST", "/v1/completions", json=body, headers=exchange.headers
        ) as response:
            exchange.response = response
            if not response.is_success:
                exchange.error = f"{response.status_code} {(await response.aread()).decode()}"
            else:
                async for line in response.aiter_lines():
                    if line.startswith(":"):
                        exchange.kept_alive_s = time.monotonic()
                    elif (data := line.removeprefix("data: ")) not in ("", "[DONE]"):
                        _take(exchange, json.loads(data))
    except httpx.TransportError as error:
        exchange.error = repr(error)
    exchange.ended_s = time.monotonic()
    return exchange


def _take(exchange: Exchange, event: dict[str, Any]) -> None:
    if "error" in event:
        exchange.error = json.dumps(event)
    exchange.summary = event.get("kvrelay", {})
    exchange.usage = event.get("usage") or exchange.usage
    for choice in event.get("choices", ()):
        exchange.token_ids += choice["token_ids"]
        exchange.arrivals_s += [time.monotonic()] * len(choice["token_ids"])
        if choice["logprobs"]:
            exchange.logprobs += choice["logprobs"]["token_logprobs"]


async def read_workers(client: httpx.AsyncClient) -> dict[str, dict[str, Any]]:
    listed = (await client.get("/admin/workers")).raise_for_status().json()["workers"]
    return {worker["id"]: worker for worker in listed}


async def all_ready(client: httpx.AsyncClient) -> dict[str, dict[str, Any]]:
    """Returns the workers once each is ready, or raises TimeoutError."""
    async with asyncio.timeout(PATIENCE_S):
        while True:
            workers = await read_workers(client)
            if all(worker["state"] == "ready" for worker in workers.values()):
                return workers
            await asyncio.sleep(0.5)


async def read_series(client: httpx.AsyncClient, name: str, **labels: str) -> dict[str, float]:
    """A metric's sum for each worker. The router's own are under the empty name."""
    sums: dict[str, float] = {}
    for family in text_string_to_metric_families((await client.get("/metrics")).text):
        for sample in family.samples:
            if sample.name == name and labels.items() <= sample.labels.items():
                worker_id = sample.labels.get("worker", "")
                sums[worker_id] = sums.get(worker_id, 0) + sample.value
    if not sums:
        raise LookupError(f"/metrics has no {name} with {labels}")
    return sums
