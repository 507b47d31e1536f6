"""The real router, and workers that are processes, without Ray. The test plays the controller."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
from pathlib import Path

from deploy.serve.router_thread import running_router
from deploy.worker.build import WorkerSpec
from engine.model_loader.config_file import read_config
from router.text.tokenizer import Tokenizer
from tests.cluster import hooked
from tests.cluster.api import Api
from tests.cluster.members import attach_members
from tests.cluster.rig import DEFAULTS, POOL_TOKENS
from tests.observing import PATIENCE_S, wait_until
from wire.errors import StartupError
from wire.members import ClusterMember
from wire.settings import Settings

# Short enough to wait out. Only for tests that freeze a worker, since a starved one looks the same.
FREEZING = {"worker_timeout": 3}
# Longer than any test, so that what it awaits cannot have come from a timeout.
NEVER_S = 3600

# The fork server only imports, so it has no thread of gRPC's, OpenMP's or Mooncake's to lose.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", hooked.__name__])


class WorkerProcess:
    def __init__(self, name, spec, **hooks):
        settings = spec.settings
        pool_tokens = getattr(settings, f"{spec.role}_cache_tokens") or POOL_TOKENS
        sizes = [size // settings.page_size for size in (pool_tokens, settings.host_cache_tokens)]
        self.hooks = _CONTEXT.RawValue(hooked.Hooks)
        self.set_hooks(**hooks)
        self._pipe, theirs = _CONTEXT.Pipe()
        with theirs:
            arguments = (name, spec, sizes, self.hooks, theirs)
            self.process = _CONTEXT.Process(target=hooked.serve, args=arguments, daemon=True)
            self.process.start()

    def set_hooks(self, **hooks):
        for hook, value in hooks.items():
            setattr(self.hooks, hook, value)

    def receive(self):
        assert self._pipe.poll(PATIENCE_S)
        return self._pipe.recv()

    def pool_digest(self):
        self._pipe.send(None)
        return self.receive()

    def freeze(self):
        """Returns once every thread has stopped."""
        os.kill(self.process.pid, signal.SIGSTOP)
        tasks = Path(f"/proc/{self.process.pid}/task")
        wait_until(lambda: all(") T " in (task / "stat").read_text() for task in tasks.iterdir()))

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        """Frozen or not."""
        if self.process.is_alive():
            self.process.kill()
        self.process.join()


class ForkedRig(Api):
    def __init__(self, stack, folder, **options):
        self._options = DEFAULTS | {"worker_timeout": NEVER_S} | options
        self.settings = Settings("tiny", **self._options)
        self.folder, self.workers, self.members, self._stack = folder, {}, {}, stack
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        router = running_router(self.settings, Tokenizer(folder), listener)
        self._router = stack.enter_context(router)
        counts = {"prefill": self.settings.prefill, "decode": self.settings.decode}
        self.start(*(f"{role}-{index}" for role in counts for index in range(counts[role])))
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}", folder)

    def start(self, *names, hooks=None, **options):
        """Starts or replaces workers, and returns once the router has them."""
        settings = Settings("tiny", **self._options | options)
        roles = {name: name.partition("-")[0] for name in names}
        config = read_config(self.folder)
        for name, role in roles.items():
            if name in self.workers:
                self.workers[name].kill()
            spec = WorkerSpec(role, self.folder, "127.0.0.1", settings, known_config=config)
            self.workers[name] = WorkerProcess(name, spec, **hooks or {})
            self._stack.callback(self.workers[name].kill)
        for name, role in roles.items():
            self.members[name] = ClusterMember(name, role, self.workers[name].receive())
        # Another member may be dead by now, and the test knows.
        with contextlib.suppress(StartupError):
            attach_members(self._router, self.members.values())

    def is_up(self, name):
        return self.metric("worker_up", worker=name) == 1

    def held_pages(self, name):
        return self.metric("kv_pages", worker=name, tier="device", state="held")

    def send(self, prompt, max_tokens, **options):
        """A client that reads nothing. It disconnects when the socket is closed."""
        body = json.dumps(
            {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **options}
        )
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        client = socket.create_connection((self.http.base_url.host, self.http.base_url.port))
        client.sendall((head + body).encode())
        return self._stack.enter_context(client)
