"""Plays the simulator's traffic into `kvrelay serve`, as bench/sim/clients.py does into its own."""

import asyncio
import math
import resource
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import yaml

from bench.sim.results.result import SimExchange
from bench.sim.traffic import SimTraffic, SimTurn
from benchmarks.harness.client import Exchange, ask, open_client, random_prompt
from benchmarks.harness.servers import DEFAULT_MODEL, Server, running_kvrelay
from benchmarks.overload.rig import TENANTS, WARM_UP, Rig
from deploy.config.loader import flag_of
from router.tenants.tenant import Tenant


class LiveRig(Rig):
    def play(self, traffic: SimTraffic, **settings: Any) -> list[SimExchange]:
        # A thousand open requests pass the usual limit on files.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        warm_up = self.turn(self.hardware.page_size, 2, tenant=WARM_UP)
        entries = [{"name": t.name, "keys": [_key_of(t)], "weight": t.weight} for t in TENANTS]
        store = settings.pop("store", "file")
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "tenants.yaml")).write_text(yaml.safe_dump(entries))
            settings |= {"model": DEFAULT_MODEL, "tenants": file}
            flags = (f"{flag_of(name)}={value}" for name, value in settings.items())
            with running_kvrelay(*flags, store=store) as server:
                asyncio.run(play(server, SimTraffic([[warm_up]], 1), self.hardware.page_size))
                return asyncio.run(play(server, traffic, self.hardware.page_size))


async def play(server: Server, traffic: SimTraffic, page_size: int) -> list[SimExchange]:
    async with open_client(server) as client, asyncio.TaskGroup() as group:
        client.timeout = httpx.Timeout(None)
        clients = _Clients(client, page_size)
        tasks = [group.create_task(clients.converse(*c)) for c in enumerate(traffic.conversations)]
        await asyncio.wait(tasks, timeout=None if math.isinf(traffic.until_s) else traffic.until_s)
        for task in tasks:
            task.cancel()
    return clients.ended


class _Clients:
    _tails = count()

    def __init__(self, client: httpx.AsyncClient, page_size: int) -> None:
        self.ended: list[SimExchange] = []
        self._client = client
        self._page_size = page_size
        self._started_s = time.monotonic()

    async def converse(self, conversation: int, turns: Iterable[SimTurn]) -> None:
        for turn in turns:
            await asyncio.sleep(turn.delay_s)
            prompts = [list(self._tokens(turn, number)) for number in range(turn.prompts)]
            for retry in count():
                exchange = SimExchange(conversation, turn, self._now_s(), retry)
                await self._try(exchange, prompts)
                exchange.ended_s = self._now_s()
                self.ended.append(exchange)
                if not exchange.is_retried:
                    break
                await asyncio.sleep(exchange.retry_after_s)

    async def _try(self, exchange: SimExchange, prompts: list[list[int]]) -> None:
        turn, terms = exchange.turn, exchange.turn.client
        sent = Exchange(prompts[0], turn.output_tokens, {"stream": terms.waits_for != "unstreamed"})
        if len(prompts) > 1:
            sent.options["prompt"] = prompts
        sent.headers["authorization"] = f"Bearer {_key_of(turn.tenant)}"
        sent.headers["user-agent"] = f"overload/{terms.name}"
        if terms.states_timeout and terms.timeout_s is not None:
            sent.headers["x-stainless-read-timeout"] = f"{terms.timeout_s:g}"
        async with asyncio.TaskGroup() as group:
            asking = group.create_task(ask(self._client, sent))
            await asyncio.wait([asking], timeout=terms.timeout_s)
            while terms.waits_for == "any_bytes" and terms.timeout_s and not asking.done():
                if (left_s := sent.kept_alive_s + terms.timeout_s - time.monotonic()) <= 0:
                    break
                await asyncio.wait([asking], timeout=left_s)
            if terms.waits_for in ("last_token", "unstreamed") or not sent.arrivals_s:
                asking.cancel()
        if sent.arrivals_s:
            exchange.ttft_s = sent.arrivals_s[0] - sent.sent_s
        if sent.ended_s is None:
            exchange.outcome = "abandoned"
        elif sent.response and sent.response.status_code == 429:
            exchange.outcome = "overloaded"
            exchange.retry_after_s = int(sent.response.headers["retry-after"])
        elif sent.error or len(sent.token_ids) != turn.prompts * turn.output_tokens:
            raise RuntimeError(f"A request failed: {sent.error}")
        else:
            exchange.outcome = "completed"
            exchange.cached_tokens = sent.usage["prompt_tokens_details"]["cached_tokens"]

    def _tokens(self, turn: SimTurn, prompt: int) -> Iterator[int]:
        """Equal keys give equal pages."""
        pages, tail_tokens = divmod(turn.prompt_tokens, self._page_size)
        for key in turn.keys[:pages]:
            yield from random_prompt(f"{prompt}/{key.hex()}", self._page_size)
        yield from random_prompt(next(self._tails), tail_tokens)

    def _now_s(self) -> float:
        return time.monotonic() - self._started_s


def _key_of(tenant: Tenant) -> str:
    return f"key-of-{tenant.name}"
