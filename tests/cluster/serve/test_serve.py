"""Whole clusters on Ray."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

from benchmarks.exactness import QUESTIONS, compare_second_turn
from tests.cluster.answers import SETTINGS, check_answers, check_hits
from tests.cluster.process import (
    KVRELAY,
    STRACE,
    Serve,
    contacted_hosts,
    run_kvrelay,
)
from tests.models import SMOLLM, assert_reference, random_prompt
from tests.observing import wait_until

pytestmark = pytest.mark.slow
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
FLAGS += ["--dtype=float32", "--threads=1"]


@pytest.fixture
def temp_root(tmp_path):
    """No socket's path could begin with it."""
    folder = tmp_path / ("a long näme, " * 12)
    folder.mkdir()
    return folder


def run_folders(temp_root):
    return set(temp_root.glob("kvrelay-*"))


def assert_no_more_shared_files(before):
    """It waits, since the programs of other tests keep files there for a moment."""
    now = set(Path("/dev/shm").iterdir())
    wait_until(lambda: not any(file.exists() for file in now - before))


def is_named(process, name):
    with contextlib.suppress(psutil.NoSuchProcess):  # some children live for an instant
        return process.name() == name


def has_child(process, name):
    return any(is_named(child, name) for child in process.children())


def test_smollm_equals_transformers(smollm):
    # Not even root can write below a file.
    store = ["--store=file", f"--store-path={smollm}/config.json/pages"]
    with Serve("--model", SMOLLM, *FLAGS, "--transport=shm", *store) as serve:
        api = serve.ready(smollm)
        assert "Warning: no page can be stored" in serve.log
        assert "Warning: Mooncake listens" not in serve.log
        assert "Tool calls: built-in" in serve.log
        check_hits(api)
        check_chat(api, AutoTokenizer.from_pretrained(smollm))
        check_workers_and_stop(api, serve, with_mooncake=False)


def test_answers_through_mooncake_equal_transformers(tiny_model, threads, tmp_path):
    folder, template = tiny_model("llama3"), tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }}?")
    flags = [*FLAGS, "--transport=mooncake", "--store=none", f"--chat-template={template}"]
    with Serve("--model", folder, *flags) as serve:
        api = serve.ready(folder)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "return_token_strs": True}
        assert api.http.post("/tokenize", json=chat).json()["token_strs"] == list("Hi?")
        assert "Warning: no page can be stored" not in serve.log
        assert "Warning: Mooncake listens" in serve.log
        check_answers(api, threads)
        check_workers_and_stop(api, serve, with_mooncake=True)


def check_workers_and_stop(api, serve, with_mooncake):
    for worker in api.http.get("/admin/workers").json()["workers"]:
        process = psutil.Process(*worker["pids"])
        assert process.cmdline()[0].startswith("ray::WorkerActor")
        paths = [mapped.path for mapped in process.memory_maps()]
        assert any("mooncake" in path for path in paths) == with_mooncake
        assert not any("/tokenizers/" in path for path in paths), "it has imported transformers"
    assert serve.stop(signal.SIGTERM) == 0
    assert not serve.survivors()


def check_chat(api, tokenizer):
    messages = [{"role": "user", "content": "Repeat this exactly: 鱻龘🦜 こんにちは 🎉"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    ask = {"model": SMOLLM, "messages": messages, "temperature": 0, "max_tokens": 30}
    reply = api.client.chat.completions.create(
        **ask, logprobs=True, extra_body={"return_token_ids": True}
    )
    [choice] = reply.choices
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert_reference(api.folder, prompt, choice.token_ids, logprobs)
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    chunks = api.client.chat.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content

    # A character that begins with prefill's token and ends with decode's, whole and then cut.
    parrots = tokenizer.encode("🦜🦜🦜🦜🦜🦜")
    parrot_tokens = len(parrots) // 6
    assert parrot_tokens > 1
    for stream in (False, True):
        assert api.complete(parrots, 2 * parrot_tokens, stream).text == "🦜🦜"
        assert api.complete(parrots, parrot_tokens + 1, stream).text == "🦜\ufffd"


def test_the_default_cluster_stays_on_loopback_and_ctrl_c_leaves_nothing(
    smollm, tmp_path, temp_root
):
    trace = tmp_path / "trace"
    shared_files = set(Path("/dev/shm").iterdir())
    env = {"HF_HUB_OFFLINE": "1", "TMPDIR": str(temp_root)}
    with Serve("--model", SMOLLM, command=[*STRACE, "-o", trace, KVRELAY], env=env) as serve:
        api = serve.ready(smollm)
        assert "Starting Ray" in serve.log
        curl = subprocess.run(serve.curl, shell=True, capture_output=True, check=True)
        assert json.loads(curl.stdout)["kvrelay"]["prefill_worker"] == "prefill-0"
        check_chat_and_status_commands(api)
        assert all(compare_second_turn(api.http, QUESTIONS[1], max_tokens=32))
        listening = [
            connection.laddr.ip
            for process in serve.family
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert len(listening) > 3
        assert all(map(is_loopback, listening))
        assert len(run_folders(temp_root)) == 1
        assert serve.stop() == 0
        assert "Traceback" not in serve.log
        assert not serve.survivors()
    assert not run_folders(temp_root)
    assert_no_more_shared_files(shared_files)
    contacted = contacted_hosts(trace)
    assert contacted
    assert all(map(is_loopback, contacted)), contacted


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def check_chat_and_status_commands(api):
    turns = "What is the capital of France?\nAnd of Spain?\n"
    chat = run_kvrelay("chat", "--url", api.url, "--temperature=0", "--max-tokens=12", input=turns)
    assert "Paris" in chat.stdout
    first, second = map(int, re.findall(r"(\d+) of \d+ prompt tokens cached \| TTFT", chat.stdout))
    assert second > first
    api.assert_drained()
    status = json.loads(run_kvrelay("status", "--json", env={"KVRELAY_URL": api.url}).stdout)
    assert status["hit_rate"] == (first + second) / api.metric("prompt_tokens_total")
    assert {worker["id"]: worker["pages"]["held"] for worker in status["workers"]} == {
        "prefill-0": 0,
        "decode-0": 0,
    }
    table = run_kvrelay("status", "--url", api.url).stdout
    assert "decode-0" in table
    assert f"Hit rate {status['hit_rate']:.1%}" in table


def test_a_kill_leaves_nothing_and_the_next_starts_ranks_find_the_stored_pages(
    tiny_model, tmp_path, temp_root
):
    folder = tiny_model("qwen3")
    config = tmp_path / "kvrelay.yaml"
    config.write_text(
        f"model: {folder}\nprefill: 5\ndtype: float32\nserved-model-name: it's mine\n"
        "prefetch-policy: wait-complete\nhost-cache-tokens: 330\nstore-size: 1.5 MiB\n"
    )
    env = {"TMPDIR": str(temp_root), "KVRELAY_PREFILL": "0"}
    shared_files = set(Path("/dev/shm").iterdir())
    flags = ["--config", config, "--store-path", tmp_path / "pages"]
    prompt = random_prompt(0, 40)
    with Serve(*flags, env=env) as killed:
        api = killed.ready(folder)
        assert f"The store is in {tmp_path}/pages" in killed.log
        assert "320 in its host tier" in killed.log
        assert api.checked(prompt, 5).cached_tokens == 0
        api.flush()
        [worker] = api.http.get("/admin/workers").json()["workers"]
        [pid] = worker["pids"]
        assert re.search(
            rf"@kvrelay-memory-\d+/\w+/[1-9]\d+/{pid}/", Path("/proc/net/unix").read_text()
        )
        [raylet] = [process for process in killed.family if is_named(process, "raylet")]
        assert raylet.environ()["RAY_memory_monitor_refresh_ms"] == "0"
        assert run_folders(temp_root)
        os.kill(pid, signal.SIGSTOP)  # so that it cannot notice and leave by itself
        killed.stop(signal.SIGKILL)
        wait_until(lambda: not killed.survivors())
        assert not run_folders(temp_root)

        with Serve(*flags, "--decode-tp", 2, env=env) as serve:
            api = serve.ready(folder)
            assert api.model == "it's mine"
            report = api.checked(prompt, 5).kvrelay
            assert report["prefill_worker"] is None
            assert report["cached_tokens"] == {"device": 0, "host": 0, "store": 32}
            curl = subprocess.run(serve.curl, shell=True, capture_output=True, check=True)
            assert json.loads(curl.stdout)["model"] == "it's mine"
    assert not run_folders(temp_root)
    assert_no_more_shared_files(shared_files)


# Registered before logging's hook, and in C, so that the handler runs inside that one.
SIGNAL_AT_FORK = """
import ctypes, functools, os, sys
if "serve" in sys.orig_argv:
    signals = map(ctypes.CDLL(None).kill, [os.getpid()], [2])
    os.register_at_fork(after_in_parent=functools.partial(next, signals, None))
"""


def test_ctrl_c_just_as_ray_forks_leaves_nothing(tiny_model, temp_root, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SIGNAL_AT_FORK)
    env = {"TMPDIR": str(temp_root), "PYTHONPATH": str(tmp_path)}
    with Serve("--model", tiny_model("qwen3"), env=env) as serve:
        assert serve.process.wait(90) == 0
        assert "Traceback" not in serve.log
        assert "Starting Ray" in serve.log
    assert not run_folders(temp_root)


@pytest.mark.parametrize("starting", ["gcs_server", "raylet"])
def test_ctrl_c_during_start_up_leaves_nothing(tiny_model, temp_root, starting):
    with Serve("--model", tiny_model("qwen3"), env={"TMPDIR": str(temp_root)}) as serve:
        main = psutil.Process(serve.process.pid)
        wait_until(lambda: has_child(main, starting))
        assert serve.stop() == 0
        assert "Traceback" not in serve.log
        assert not serve.survivors()
    assert not run_folders(temp_root)
