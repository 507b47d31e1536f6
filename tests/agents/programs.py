"""The agents, set up as in docs/agents.md, each with an empty home and a folder to work in."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.agents.cluster import API_KEY, MODEL
from tests.agents.model import CONTEXT_TOKENS, Call

BIN = Path(sys.prefix, "agents/bin")
OUTPUT_TOKENS = 8192


class Agent:
    def __init__(self, folder, url):
        self.url = url
        self.context_tokens = CONTEXT_TOKENS  # as the agent is told
        self.timeout_ms = None  # of silence, in place of its default
        self.home, self.work = folder / "home", folder / "work"
        for each in (self.home, self.work, folder / "tmp"):
            each.mkdir()
        self._env = {"HOME": self.home, "TMPDIR": folder / "tmp", "PATH": f"{BIN}:/usr/bin:/bin"}

    def _run(self, *command, **env):
        """Returns the lines of its output, which are JSON."""
        assert (BIN / command[0]).exists(), f"{command[0]} is missing; run scripts/setup agents"
        out, err = self.home.with_name("stdout"), self.home.with_name("stderr")
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                command,
                env={name: str(value) for name, value in (self._env | env).items()},
                cwd=self.work,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            self.status = process.wait(400)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            print(err.read_text()[-3000:], out.read_text()[-3000:])  # shown if the test fails
        return [json.loads(line) for line in out.read_text().splitlines()]


class ClaudeCode(Agent):
    def run(self, task, resume=False):
        """Returns its answer. `resume` goes on with the last conversation."""
        [result] = self._run(
            *("claude", "--print", task, "--output-format", "json"),
            *("--permission-mode", "dontAsk", "--allowedTools", "Edit(./note.txt)"),
            *("--disallowedTools", "WebSearch", *(["--continue"] if resume else [])),
            ANTHROPIC_BASE_URL=self.url,
            ANTHROPIC_API_KEY=API_KEY,
            ANTHROPIC_MODEL=MODEL,
            ANTHROPIC_DEFAULT_HAIKU_MODEL=MODEL,
            ANTHROPIC_DEFAULT_SONNET_MODEL=MODEL,
            ANTHROPIC_DEFAULT_OPUS_MODEL=MODEL,
            CLAUDE_CODE_MAX_CONTEXT_TOKENS=self.context_tokens,
            CLAUDE_CODE_MAX_OUTPUT_TOKENS=OUTPUT_TOKENS,
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1,
            **({"API_TIMEOUT_MS": self.timeout_ms} if self.timeout_ms else {}),
        )
        self.cached_tokens = result["usage"]["cache_read_input_tokens"]
        return result.get("result")

    def write(self, name, text):
        return Call("Write", {"file_path": str(self.work / name), "content": text})

    def read(self, name):
        return Call("Read", {"file_path": str(self.work / name)})

    view = read


class Codex(Agent):
    def run(self, task, resume=False):
        config = f"""
            model = "{MODEL}"
            model_provider = "kvrelay"
            model_context_window = {self.context_tokens}
            model_auto_compact_token_limit = {self.context_tokens - 2 * OUTPUT_TOKENS}
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false

            [model_providers.kvrelay]
            name = "kvrelay"
            base_url = "{self.url}/v1"
            env_key = "KVRELAY_API_KEY"
            {f"stream_idle_timeout_ms = {self.timeout_ms}" if self.timeout_ms else ""}
        """
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex/config.toml").write_text(textwrap.dedent(config))
        events = self._run(
            *("codex", "exec", "--json", "--strict-config", "--skip-git-repo-check"),
            *("--sandbox", "workspace-write", *(["resume", "--last"] if resume else []), task),
            KVRELAY_API_KEY=API_KEY,
        )
        self.cached_tokens = events[-1].get("usage", {}).get("cached_input_tokens")
        self.error = events[-1].get("error", {}).get("message", "")
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return next((i["text"] for i in reversed(items) if i["type"] == "agent_message"), None)

    def write(self, name, text):
        return Call("exec_command", {"cmd": f"printf %s '{text}' > {name}"})

    def read(self, name):
        return Call("exec_command", {"cmd": f"cat {name}"})

    def view(self, name):
        return Call("view_image", {"path": str(self.work / name)})


class Opencode(Agent):
    def run(self, task, resume=False):
        limit = {"context": self.context_tokens, "output": OUTPUT_TOKENS}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.url}/v1", "apiKey": "{env:KVRELAY_API_KEY}"},
            "models": {MODEL: {"limit": limit}},
        }
        if self.timeout_ms:
            provider["options"] |= dict.fromkeys(["headerTimeout", "chunkTimeout"], self.timeout_ms)
        config = {"model": f"kvrelay/{MODEL}", "provider": {"kvrelay": provider}}
        config |= {"enabled_providers": ["kvrelay"], "autoupdate": False, "share": "disabled"}
        # `run` refuses what it would ask about. "deny" would take the tools out of the prompt.
        config["permission"] = {"*": "ask", "read": "allow", "edit": {"*note.txt": "allow"}}
        (self.work / "opencode.json").write_text(json.dumps(config))
        events = self._run(
            *("opencode", "run", "--format", "json", *(["--continue"] if resume else []), task),
            KVRELAY_API_KEY=API_KEY,
            OPENCODE_DISABLE_MODELS_FETCH=1,
        )
        parts = [event["part"] for event in events if "part" in event]
        self.cached_tokens = sum(p["tokens"]["cache"]["read"] for p in parts if "tokens" in p)
        return next((part["text"] for part in reversed(parts) if part["type"] == "text"), None)

    def write(self, name, text):
        return Call("write", {"filePath": str(self.work / name), "content": text})

    def read(self, name):
        return Call("read", {"filePath": str(self.work / name)})

    view = read


AGENTS = {"claude": ClaudeCode, "codex": Codex, "opencode": Opencode}
