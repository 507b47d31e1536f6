"""What a silent stream sends, and when it stays silent."""

import asyncio
import json
import select
from types import SimpleNamespace

import openai
import pytest

from deploy.cli.chat import run_chat
from router.admission import episode
from router.http import connection
from tests.observing import wait_until
from tests.router.admission.test_http import queue_up
from tests.router.rig import CHAT, MODEL, TEXT, body_for
from wire import relay_pb2 as pb
from wire.load import LoadReport

KEEPALIVE = ": keep-alive"


@pytest.fixture
def held(make_rig, monkeypatch):
    """Makes a rig whose workers answer nothing, and whose streams may not be silent for long."""

    def make(**settings):
        rig = make_rig(**settings)
        rig.prefill.script = rig.decode.script = None
        return rig

    monkeypatch.setattr(connection, "KEEPALIVE_INTERVAL_S", 0.01)
    return make


def open_stream(rig, headers=None):
    """Returns its lines, once it has a status."""
    body = body_for(TEXT, stream=True)
    request = rig.http.build_request("POST", TEXT, json=body, headers=headers)
    response = rig.http.send(request, stream=True)
    assert response.status_code == 200
    return filter(None, response.iter_lines())


def skip_keepalives(lines, count):
    assert [next(lines) for _ in range(count)] == [KEEPALIVE] * count


def data_of(lines):
    return (line.removeprefix("data: ") for line in lines if line != KEEPALIVE)


def has_bytes(client):
    return bool(select.select([client], [], [], 0)[0])


def test_a_stream_is_kept_alive_before_its_first_token_and_through_a_recovery(held):
    rig = held()
    lines = open_stream(rig)
    skip_keepalives(lines, 2)
    rig.decode.output(rig.decode.next_submit(), [100], first=True)
    assert json.loads(next(data_of(lines)))["choices"]
    rig.kill(rig.decode)
    skip_keepalives(lines, 5)
    rig.add_worker("decode")
    rest = list(lines)
    assert rest[-1] == "data: [DONE]"
    assert json.loads(list(data_of(rest))[-2])["choices"][0]["finish_reason"] == "stop"


def test_the_official_client_reads_a_failure_after_keep_alives(held):
    rig = held()
    stream = rig.create(CHAT, stream=True)
    rig.decode.output(rig.decode.next_submit(), finish=pb.REFUSED, error="No good")
    with pytest.raises(openai.APIError, match="No good"):
        list(stream)


def test_an_early_failure_and_any_of_an_unstreamed_reply_keep_their_status(
    held, background, monkeypatch
):
    rig = held()
    whole = background(rig.post, TEXT)
    unstreamed = rig.decode.next_submit()
    skip_keepalives(open_stream(rig), 5)
    monkeypatch.setattr(connection, "KEEPALIVE_INTERVAL_S", 3600)
    early = background(rig.post, TEXT, stream=True)
    for submit in (unstreamed, rig.decode.next_submit(seen=2)):
        rig.decode.output(submit, finish=pb.REFUSED, error="No good")
    assert [reply.result().status_code for reply in (whole, early)] == [400, 400]


def test_behind_a_long_queue_only_a_deadline_or_a_started_prompt_brings_keep_alives(
    held, monkeypatch
):
    monkeypatch.setattr(episode, "SHORT_QUEUE_REQUESTS", 1)
    rig = held()
    first = open_stream(rig)
    behind = rig.open_request(TEXT, stream=True)
    submit = rig.decode.next_submit(seen=1)
    skip_keepalives(stated := open_stream(rig, headers={"x-stainless-timeout": "600"}), 5)
    assert not has_bytes(behind)
    rig.prefill.push(load=LoadReport(started={submit.request_id: 1}).to_message())
    assert behind.recv(4096).startswith(b"HTTP/1.1 200")
    for lines in (first, stated):
        skip_keepalives(lines, 1)


def test_a_stream_that_is_set_aside_is_silent_until_it_returns(held):
    rig = held(request_timeout=60)
    queue_up(rig, 0)
    other = open_stream(rig)
    queue_up(rig, 100)
    aside = rig.open_request(TEXT, stream=True)
    wait_until(lambda: rig.metric("set_aside_requests", role="prefill") == 1)
    skip_keepalives(other, 20)
    assert not has_bytes(aside)
    queue_up(rig, 0)
    assert aside.recv(4096).startswith(b"HTTP/1.1 200")


def test_a_stream_begins_once_and_in_order_even_if_its_headers_must_wait():
    async def play():
        sent, writable = [], asyncio.Event()

        async def send(message):
            await writable.wait()
            sent.append(message.get("body") or message["status"])

        client = connection.ClientConnection({"type": "http"}, None, send)
        sending = asyncio.gather(*map(client.send_events, "ab"))
        await asyncio.sleep(0)
        writable.set()
        await sending
        return sent

    assert asyncio.run(play()) == [200, b"a", b"b"]


def test_the_chat_command_takes_no_keep_alive_for_a_token(held, background, monkeypatch, capsys):
    def say(_):
        if rig.decode.submits:
            raise EOFError
        return "Hello"

    rig = held(served_model_name=(MODEL, "small"))
    clock_s = [7.0, 0.0]  # at the first token, and when the turn is sent
    monkeypatch.setattr("deploy.cli.chat.time", SimpleNamespace(monotonic=clock_s.pop))
    monkeypatch.setattr("builtins.input", say)
    chat = background(run_chat, str(rig.http.base_url), None, None, {})
    submit = rig.decode.next_submit()
    skip_keepalives(open_stream(rig), 5)
    assert clock_s == [7.0]
    rig.decode.output(submit, [100], first=True, finish=pb.LENGTH)
    chat.result()
    output = capsys.readouterr().out
    assert f"Chatting with {MODEL}" in output
    assert "TTFT 7000 ms" in output
