"""`kvrelay serve`: the order in which a cluster on one host starts and stops.

Whatever can be refused is checked before Ray starts, cheapest first. Imports take seconds, so
they follow the progress lines.
"""

import contextlib
import json
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from deploy.run_folder import RunFolder
from wire.errors import StartupError
from wire.settings import Settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_started_s = time.monotonic()
_stop_signals_seen: list[int] = []


def serve_cluster(settings: Settings) -> None:
    # The hub's library would otherwise report on its caller.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Until Ray starts there is nothing to clean up, and an exception would wait for a download.
    _on_stop_signal(lambda *_: os._exit(0))
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        try:
            _start(settings, stack)
            while not _stop_signals_seen:  # a library may have swallowed the exception
                time.sleep(3600)
        finally:
            _on_stop_signal(signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short


def _start(settings: Settings, stack: contextlib.ExitStack) -> None:
    listener = stack.enter_context(_listen(settings.host, settings.port))
    url = _url(listener)
    _progress(f"Reading {settings.model}")
    from deploy.devices import count_gpus, with_dtype
    from deploy.local_ray import local_ray
    from deploy.pools import uses_mooncake
    from deploy.router_thread import running_router
    from engine.checkpoint import Checkpoint, find_model
    from engine.model import CPU
    from engine.models.config import read_config
    from kvstore import mooncake_transport
    from router.tokenizer import Tokenizer

    gpus = count_gpus(settings)
    if uses_mooncake(settings):
        mooncake_transport.import_engine()
        if gpus:
            mooncake_transport.check_reaches_gpus()
        _progress("Warning: Mooncake listens on every interface, and takes no authentication")
    folder = find_model(settings.model, with_weights=False)
    config = read_config(folder)
    if (settings.max_model_len or 0) > config.max_positions:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the model's {config.max_positions}"
        )
    settings = with_dtype(settings, config, gpus)
    tokenizer = Tokenizer(folder)
    # Its place in the stack is taken now, so that the router stops before the workers do.
    ray_stack = stack.enter_context(contextlib.ExitStack())
    add_worker = stack.enter_context(running_router(settings, tokenizer, listener))

    if settings.load_format != "dummy":
        _progress("Fetching the weights")
        folder = find_model(settings.model, with_weights=True)
        Checkpoint(folder, CPU).digest()  # once here, so that the workers do not each hash them

    _progress("Starting Ray")
    _on_stop_signal(_interrupt)
    run = ray_stack.enter_context(contextlib.closing(RunFolder()))
    ray_stack.callback(run.record_processes)
    ray_stack.enter_context(local_ray(run.path, settings.prefill + settings.decode, gpus))
    _on_stop_signal(_interrupt)  # Ray has replaced a handler
    run.record_processes()
    from deploy.controller import Controller

    controller = Controller()
    ray_stack.callback(controller.stop)
    _progress(f"Loading the model on {'GPU' if gpus else 'CPU'}")
    for member in controller.start(settings, folder, config, gpus):
        add_worker(member.id, member.role, member.address)
        _progress(f"{member.id} is up, with room for {member.pool_tokens:,} tokens of KV")
    run.record_processes()
    _announce(url, settings.served_name, chats=tokenizer.has_chat_template)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a host name that IDNA cannot encode
        raise StartupError(
            f"cannot listen on {host}:{port}: {error}; change --host or --port"
        ) from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _progress(text: str) -> None:
    print(f"[{time.monotonic() - _started_s:5.1f} s] {text}", file=sys.stderr, flush=True)


def _announce(url: str, model: str, *, chats: bool) -> None:
    ask: dict[str, object]
    route, ask = "completions", {"prompt": "Once upon a time"}
    if chats:
        route, ask = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    body = json.dumps({"model": model, **ask, "max_tokens": 64})
    _progress("Ready")
    print(
        f"\nkvrelay is serving at {url}. Try:\n\n"
        f"curl {url}/v1/{route} -H 'Content-Type: application/json' -d {shlex.quote(body)}\n",
        flush=True,
    )


def _on_stop_signal(handler: Callable[..., object] | signal.Handlers) -> None:
    for number in _STOP_SIGNALS:
        # Under nohup, a hang-up stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _interrupt(number: int, _: object) -> NoReturn:
    _stop_signals_seen.append(number)
    raise KeyboardInterrupt
