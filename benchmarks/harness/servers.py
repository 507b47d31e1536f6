"""Starts a server on loopback for the length of a benchmark."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KVRELAY = str(Path(sys.executable).with_name("kvrelay"))
_START_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 90


class Server(NamedTuple):
    pid: int
    client: httpx.Client

    def descendants(self) -> dict[int, psutil.Process]:
        """The only processes that a benchmark may signal. psutil notices a reused id."""
        return {child.pid: child for child in psutil.Process(self.pid).children(recursive=True)}


@contextlib.contextmanager
def running(
    command: Sequence[str],
    ready_path: str,
    log_path: Path | None = None,
    environ: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """Runs `command` with --host and --port added, and yields once `ready_path` answers 200."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        log_path.open("w+") if log_path else tempfile.TemporaryFile("w+") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
        subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=log,
            stderr=log,
            env={**os.environ, **(environ or {})},
        ) as process,
    ):
        try:
            deadline_s = time.monotonic() + _START_TIMEOUT_S
            while not _answers(client, ready_path):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield Server(process.pid, client)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)
            process.kill()  # llama.cpp may never end after a stream that was cut


@contextlib.contextmanager
def running_kvrelay(
    *flags: str, store: str = "file", command: str = KVRELAY, log_path: Path | None = None
) -> Iterator[Server]:
    """With a store of its own, so that no run finds an earlier one's pages.

    It speculates only if `flags` say so: answers to random prompts loop, which would flatter it.
    """
    environ = {"KVRELAY_SPECULATION": "off"}  # an older release would refuse the flag
    with tempfile.TemporaryDirectory() as folder:
        place = ["--store-path", folder] if store == "file" else []
        serve = [command, "serve", *flags, "--store", store, *place]
        with running(serve, "/ready", log_path, environ) as server:
            yield server


def _answers(client: httpx.Client, path: str) -> bool:
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False
