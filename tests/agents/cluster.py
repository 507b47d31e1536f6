"""`kvrelay serve` with a prefill and a decode worker, whose model follows a test's script."""

import contextlib
import json
import re
import sys
import tempfile
import threading
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from router.text.chat import Chat
from tests.agents.model import WRITERS, save_model
from tests.cluster.process import Serve
from tests.observing import read_series, wait_until

MODEL = "coder"
API_KEY = "made-up-key"
FLAGS = ["--clamp-max-tokens", "--log-format=json", "--disaggregation=always", "--threads=1"]
FLAGS += ["--store=none", "--prefill-cache-tokens=200000", "--decode-cache-tokens=200000"]
FLAGS += ["--worker-timeout=120"]  # so that a paused worker is slow, and not lost


class Turn(NamedTuple):
    request_id: str
    chat: Chat
    prompt: str

    @property
    def last_result(self):
        return [message.content for message in self.chat.messages if message.role == "tool"][-1]


class ScriptedCluster:
    def __init__(self, stack, template):
        self.template, self._log_start = template, 0
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._tokenizer = save_model(folder / "model", template)
        self._listener = stack.enter_context(Listener(str(folder / "script")))
        answering = threading.Thread(target=self._answer_router)
        answering.start()
        stack.callback(answering.join)
        stack.callback(self._stop_answering)
        self._serve = stack.enter_context(
            Serve(
                *("--model", folder / "model", "--served-model-name", MODEL, "--api-key", API_KEY),
                *FLAGS,
                command=[sys.executable, "-m", "tests.agents.scripted_serve", folder / "script"],
                cwd=Path(__file__).parents[2],
            )
        )
        announced = (re.search(r"serving at (http\S+)\. ", s) for s in self._serve.process.stdout)
        announcement = next(filter(None, announced), None)
        assert announcement, self._serve.log
        self.url = announcement[1]

    def follow(self, script):
        """`script` is a generator that is sent each `Turn`, and yields its answer or `Call`."""
        next(script)
        self._script, self._failure, self.turns = script, None, []
        self._log_start = len(self._serve.log)

    def check_script(self):
        """Raises what the script raised, if anything."""
        if self._failure:
            raise self._failure

    def pause_prefill(self, pause_s):
        """Returns at once."""
        workers = httpx.get(f"{self.url}/admin/workers", trust_env=False).json()["workers"]
        [[pid]] = [worker["pids"] for worker in workers if worker["role"] == "prefill"]
        process = psutil.Process(pid)
        process.suspend()
        threading.Timer(pause_s, process.resume).start()

    def metric(self, name, **labels):
        with httpx.Client(base_url=self.url, trust_env=False) as http:
            return sum(read_series(http, name, **labels))

    def ended_requests(self):
        """The router's log record of each, since `follow`."""
        lines = self._serve.log[self._log_start :].split("\n")[:-1]
        records = [json.loads(line) for line in lines if line.startswith("{")]
        return [record for record in records if "duration_ms" in record]

    def record_of(self, turn):
        def records():
            return [r for r in self.ended_requests() if r["request_id"] == turn.request_id]

        wait_until(records)
        return records()[0]

    def _answer_router(self):
        while True:
            with self._listener.accept() as router:
                if (asked := router.recv()) is None:
                    return
                request_id, chat, token_ids = asked
                turn = Turn(request_id, chat, self._tokenizer.decode(token_ids))
                self.last_reply = WRITERS[self.template](self._reply_to(turn), turn.prompt)
                with contextlib.suppress(ConnectionError):
                    router.send(self._tokenizer.encode(self.last_reply, add_special_tokens=False))

    def _reply_to(self, turn):
        # opencode asks for a title, beside its first turn.
        if not turn.chat.tools and "title" in turn.chat.messages[0].content[:200]:
            return "A title"
        self.turns.append(turn)
        try:
            return self._script.send(turn)
        except Exception as error:
            self._failure = self._failure or error
            return "The script has ended."

    def _stop_answering(self):
        with Client(self._listener.address) as own:
            own.send(None)
