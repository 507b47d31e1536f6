"""`kvrelay bench` against servers that are not kvrelay, or that fail."""

import asyncio
import json
import re
import signal
import socket
import subprocess

import pytest
from aiohttp import web

from benchmarks.harness.mock_server import delta, event
from tests.bench.stand_in import DONE, bench, stream, usage, whole_answer
from tests.cluster.process import KVRELAY
from tests.observing import PATIENCE_S, wait_until
from wire.errors import StartupError

WORD = delta(content="a")
KEY = "sk-hush"


def streaming(*parts):
    return lambda request, number, body: stream(request, *parts)


def replying(status, message="no", **headers):
    async def answer(request, number, body):
        return web.json_response({"error": {"message": message}}, status=status, headers=headers)

    return answer


async def dropping(request, number, body):
    response = await stream(request, WORD)
    request.transport.close()
    return response


async def stalling(request, number, body):
    await stream(request, WORD)
    await asyncio.Event().wait()


def refusal(result):
    assert isinstance(result.exception, StartupError), result.output
    return str(result.exception)


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (replying(429), "http_429"),
        (replying(500), "http_500"),
        (replying(307, location="/v1/completions"), "http_307"),
        (replying(200), "bad_reply"),
        (dropping, "cut_short"),
        (streaming(WORD), "cut_short"),
        (streaming(), "cut_short"),
        (streaming(b": ping\r\n\r\n"), "cut_short"),
        (streaming(WORD, WORD[:30]), "cut_short"),
        (streaming(b'{"response": "a"}\n'), "bad_reply"),
        (streaming(WORD, event(error={"message": "no"}), DONE), "error_event"),
        (streaming(WORD, b'error: {"code": 500}\n\n', DONE), "error_event"),
        (streaming(WORD, delta("abort"), DONE), "error_event"),
        (streaming(WORD, b"data: {oops\n\n", DONE), "bad_reply"),
        (streaming(WORD, b"data: [1]\n\n", DONE), "bad_reply"),
        (streaming(WORD, usage(1, "many"), DONE), "bad_reply"),
        (streaming(delta(role="assistant"), DONE), "empty"),
    ],
)
def test_a_failure_is_named_and_counts_nowhere_else(server, answer, kind):
    server.answer = lambda *asked: (answer if asked[1] == 0 else whole_answer)(*asked)
    flags = "--conversations 1 --turns 2 --output-tokens 3 --ttft-target 600 --json"
    result = server.bench(flags)
    assert refusal(result) == "1 of 2 requests failed"
    found = json.loads(result.stdout)
    assert found["errors"] == {kind: 1}
    assert (found["completed"], found["output_tokens"], found["goodput_share"]) == (1, 3, 0.5)
    assert f"1 of 2 requests failed as {kind}" in result.stderr
    assert len(server.bodies) == 2


def test_a_status_with_no_body_is_told_by_its_reason(server):
    async def answer(*_):
        return web.Response(status=502)

    server.answer = answer
    assert server.figures("--requests 1")["error_examples"] == {"http_502": "Bad Gateway"}


def test_where_all_time_out_there_are_no_times(server, tmp_path):
    server.answer = stalling
    found = server.figures("--requests 2 --timeout 0.05 --html", tmp_path / "report.html")
    assert found["errors"] == {"timeout": 2}
    assert found["ttft_p50_s"] is found["itl_p50_s"] is found["latency_p99_s"] is None
    assert found["tokens_per_s"] == 0
    assert "2 of 2 requests failed as timeout" in (tmp_path / "report.html").read_text()


def test_what_a_server_does_not_report_is_not_made_up(server):
    server.answer = streaming(WORD, WORD, delta("stop"))
    found = server.figures("--requests 3 --input-tokens 7")
    assert (found["completed"], found["prompt_tokens"], found["output_tokens"]) == (3, 21, 6)
    assert found["hit_rate"] is found["hit_rate_by_tier"] is found["goodput_per_s"] is None
    assert "3 answers came with no usage" in " ".join(found["warnings"])


def test_another_servers_hits_have_no_tier_and_its_short_answers_are_told(server):
    server.answer = streaming(WORD, usage(80, 4, prompt_tokens_details={"cached_tokens": 20}), DONE)
    found = server.figures("--requests 2 --output-tokens 5")
    assert (found["hit_rate"], found["hit_rate_by_tier"], found["output_tokens"]) == (0.25, None, 8)
    assert "2 answers had fewer tokens" in " ".join(found["warnings"])


@pytest.mark.parametrize("form", ["http://{}/", "{}", "http://{}/v1/", "{}/v1/chat/completions"])
def test_the_url_may_be_spelled_as_users_do(server, form):
    url = form.format(server.url.removeprefix("http://"))
    assert bench("--url", url, "--requests", 1).exit_code == 0


@pytest.mark.parametrize("flags", [[], ["--model", "m"]])
def test_an_unreachable_url_gives_no_figures(flags, tmp_path):
    page = tmp_path / "report.html"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = bench("--url", f"127.0.0.1:{closed.getsockname()[1]}", *flags, "--html", page)
    assert refusal(result).startswith("cannot reach http://127.0.0.1:")
    assert not page.exists()
    assert not result.stdout


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, '{"data": [{"id": "a"}, {"id": "b"}]}', "lists a, b; name one with --model"),
        (200, "<html>", "lists no model"),
        (401, "no", "check --api-key"),
        (404, "no", "check --url, or pass --model"),
    ],
)
def test_a_model_that_cannot_be_found_can_be_named(server, status, body, cause):
    server.models = lambda request: web.Response(status=status, text=body)
    assert cause in refusal(server.bench())
    assert server.figures("--model b --requests 1")["completed"] == 1
    assert server.bodies[0]["model"] == "b"


def test_the_first_of_kvrelays_names_is_taken(server):
    names = [{"id": name, "owned_by": "kvrelay"} for name in "ab"]
    server.models = lambda request: web.json_response({"data": names})
    assert server.figures("--requests 1")["completed"] == 1
    assert server.bodies[0]["model"] == "a"


def test_a_failed_warm_up_stops_the_run(server):
    server.answer = replying(400, "too long")
    assert refusal(server.bench("--warmup 1")).endswith("failed as http_400: too long")
    assert len(server.bodies) == 1


@pytest.mark.parametrize("form", ["", "--json"])
def test_the_key_is_sent_but_never_shown_and_a_servers_text_stays_text(server, tmp_path, form):
    server.models = lambda request: web.json_response({"data": [{"id": "<img>[/b]\x1b[2J"}]})
    server.answer = replying(401, f"<script>[/b]\x1b[2J bad key {KEY}")
    file = tmp_path / "report.html"
    result = server.bench(f"--requests 1 --api-key {KEY},other {form} --html", file)
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert "<img>[/b]" in result.stdout
    assert "&lt;script&gt;[/b]\\x1b[2J bad key [key]" in file.read_text()
    assert not re.search(f"{KEY}|\x1b", result.output + file.read_text())
    assert not re.search("<img|<script", file.read_text())


def test_ctrl_c_gives_the_figures_so_far(server):
    server.answer = lambda *asked: (whole_answer if asked[1] < 3 else stalling)(*asked)
    command = [KVRELAY, "bench", "--url", server.url, "--concurrency", "2,4", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_until(lambda: len(server.bodies) == 5 or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 130
    [run] = json.loads(output)["runs"]
    assert (run["completed"], run["unfinished"], run["interrupted"]) == (3, 2, True)
    assert b"interrupted with 2 requests open" in errors
    assert b"Traceback" not in errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--concurrency 0", "--concurrency is '0'"),
        ("--concurrency 1,000", "could separate thousands"),
        ("--rate nan", "--rate is 'nan'"),
        ("--rate 1 --concurrency 1", "each set the pace"),
        ("--arrivals even", "needs --rate"),
        ("--load 2", "does not apply to the random workload"),
        ("--workload multi", "one of random, shared-prefix, multi-turn"),
        ("--workload chat --turns 2", "--turns does not apply"),
        ("--trace TRACE --workload random", "does not apply to a trace"),
        ("--trace TRACE", "line 1: missing"),
        ("--trace absent.jsonl", "cannot read"),
        ("--prefixes 2", "needs --prefix-tokens"),
        ("--turns 10000 --conversations 10000", "the most is 1,000,000"),
        ("--turns 100 --input-tokens 1000000", "a prompt would have"),
        ("--token-ids 9-3", "a range like"),
        ("--token-ids 3-9 --endpoint chat", "cannot hold --token-ids"),
        ("--extra [1]", "a JSON object"),
        ('--extra {"n":2}', "cannot set n"),
        ("--url ftp://127.0.0.1", "--url should be like"),
        ("--url 127.0.0.1:99999", "--url should be like"),
        (f"--url http://me:{KEY}@127.0.0.1:1", "cannot hold a user"),
        ("--html /dev/null/report.html", "cannot write"),
    ],
)
def test_a_bad_flag_is_named_before_anything_is_sent(server, tmp_path, flags, cause):
    (tmp_path / "trace").write_text("{}")
    message = refusal(server.bench(flags.replace("TRACE", str(tmp_path / "trace"))))
    assert cause in message
    assert KEY not in message
    assert not server.bodies
