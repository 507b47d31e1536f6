"""Servers in this process that share one copy of the weights, and differ in `--speculation`.

Two equal `kvrelay serve` in one virtual machine have decoded 24% apart for as long as they lived.
A step is bound by reading the weights, so a comparison to 2% needs both to read the same memory.
"""

import asyncio
import contextlib
import gc
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace

import httpx
import uvicorn

from benchmarks.harness.servers import Server
from decode.worker import DecodeWorker
from deploy.process.loop_thread import on_loop
from deploy.worker.build import LoadedWorker, WorkerSpec
from engine.model_loader.download import find_model
from router.dispatch.cluster import Cluster
from router.http.app import App
from router.text.tokenizer import Tokenizer
from wire.members import ClusterMember
from wire.settings import Settings, Speculation

_HOST = "127.0.0.1"
_POOL_PAGES = 1024


@contextlib.contextmanager
def running_twins(model: str, speculations: Sequence[Speculation]) -> Iterator[list[Server]]:
    """Each is a router and a decode worker, with no host tier, store or warming."""
    secret, folder = secrets.token_hex(16), find_model(model, with_weights=True)
    shared = Settings(
        model, device="cpu", prefill=0, store="none", warm_next_turn=False, cluster_secret=secret
    )
    loaded, tokenizer = (
        LoadedWorker(WorkerSpec("decode", folder, _HOST, shared), None),
        Tokenizer(folder),
    )
    stack = contextlib.AsyncExitStack()
    try:
        each = (_serving(loaded, tokenizer, replace(shared, speculation=s)) for s in speculations)
        servers = [on_loop(stack.enter_async_context(serving)) for serving in each]
        gc.freeze()  # as a worker does, or a full collection would walk all of torch
        yield servers
    finally:
        on_loop(stack.aclose())


@contextlib.asynccontextmanager
async def _serving(
    loaded: LoadedWorker, tokenizer: Tokenizer, settings: Settings
) -> AsyncIterator[Server]:
    loaded.use_settings(settings)
    worker, cluster = loaded.build(_POOL_PAGES, 0), Cluster(settings)
    assert isinstance(worker, DecodeWorker)
    member = ClusterMember("decode-0", "decode", await worker.listen(_HOST))
    stepping = asyncio.create_task(worker.run())
    cluster.worker_registry.set_members([member])
    await cluster.worker_registry.attached()
    http = uvicorn.Server(uvicorn.Config(App(settings, tokenizer, cluster), log_config=None))
    listener = socket.create_server((_HOST, 0))
    serving = asyncio.create_task(http.serve([listener]))
    url = f"http://{_HOST}:{listener.getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
            yield Server(os.getpid(), client)
    finally:
        await cluster.close()
        http.should_exit = True
        stepping.cancel()
        await asyncio.gather(serving, stepping, return_exceptions=True)
