"""`kvrelay serve` as a user runs it: a process of its own, with Ray."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.cluster.api import Api

KVRELAY = str(Path(sys.executable).with_name("kvrelay"))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def run_kvrelay(*args, env=None, input=None):
    return subprocess.run(
        [KVRELAY, *map(str, args)],
        env=os.environ | (env or {}),
        input=input,
        capture_output=True,
        text=True,
        timeout=200,
    )


class Serve:
    def __init__(self, *flags, command=(KVRELAY,), env=None, cwd=None):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", "--port", "0", "--device", "cpu", *map(str, flags)],
            env=os.environ | (env or {}),
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )
        self.family = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
        for process in filter(is_alive, self.family):
            process.kill()
        self.process.stdout.close()
        self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def ready(self, folder):
        """Reads the announcement, and returns the API at its URL."""
        output = ""
        for line in self.process.stdout:
            output += line
            if line.startswith("curl "):
                self.curl = line
                self._note_family()
                return Api(re.search(r"serving at (http\S+)\. ", output)[1], folder)
        raise AssertionError(f"it did not start:\n{self.log}")

    def stop(self, number=signal.SIGINT):
        """SIGINT goes to the whole group, as from a terminal. Returns the exit status."""
        self._note_family()
        (os.killpg if number == signal.SIGINT else os.kill)(self.process.pid, number)
        return self.process.wait(90)

    def survivors(self):
        return [process for process in self.family if is_alive(process)]

    def _note_family(self):
        self.family.update(psutil.Process(self.process.pid).children(recursive=True))
