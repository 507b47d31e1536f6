"""Large requests take bounded memory, and leave room for small ones."""

import asyncio
import json
import threading
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.api import json_body
from router.api.bounds import MAX_MESSAGES
from router.api.errors import ApiError
from router.api.json_body import MAX_JSON_NODES, json_object
from router.http import body
from router.http.body import MAX_BODY_BYTES, SMALL_BODY_BYTES, BodyReader
from router.http.connection import ClientConnection
from router.http.protocol import MAX_HEADER_BYTES
from router.openai.adapter import OPENAI_ADAPTERS
from router.openai.requests import ChatBody, parse_body
from router.text.tokenizer import Tokenizer
from tests.observing import PATIENCE_S, wait_until
from tests.router.rig import CHAT, TEXT, body_for

GOOD = json.dumps(body_for(TEXT)).encode()


def status_of(client):
    return int(client.recv(4096).split()[1])


@pytest.mark.parametrize("value", [b"[]", b'{"":0}', b"1", b'"ab"'])
def test_a_body_of_tiny_values_is_refused_unparsed(value):
    raw = b'{"x":[%b0]}' % ((value + b",") * (MAX_BODY_BYTES // (len(value) + 1) - 9))
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match="JSON") as raised:
            json_object(raw, 2048)
        assert tracemalloc.get_traced_memory()[1] < MAX_BODY_BYTES
    finally:
        tracemalloc.stop()
    assert raised.value.status == 400


def test_the_largest_real_bodies_are_within_the_count():
    many = 2 * MAX_JSON_NODES
    for prompt, room_tokens in (([1] * many, many), ('\\",[{:' * many, 0)):
        assert json_object(json.dumps({"p": prompt}).encode(), room_tokens) == {"p": prompt}
    nulls = dict.fromkeys(["name", "refusal", "audio", "function_call", "annotations"])
    message = {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": []}
    raw = json.dumps({"messages": [message | nulls] * MAX_MESSAGES}).encode()
    assert len(parse_body(ChatBody, raw, 0, {}).messages) == MAX_MESSAGES


@given(st.lists(st.text('\\",[\n'), min_size=1), st.integers(1, 9))
def test_strings_are_skipped_wherever_a_slice_ends(texts, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_SLICE_BYTES", slice_bytes)
        syntax = b"".join(json_body._outside_strings(json.dumps(texts).encode()))
    assert syntax == b"[%b]" % (b", " * (len(texts) - 1))


def test_large_prompts_keep_neither_the_loop_nor_a_small_ones_thread(rig, monkeypatch):
    large = json.dumps(body_for(TEXT, prompt="Wait")).encode().ljust(2 * SMALL_BODY_BYTES)
    monkeypatch.setattr(body, "MOST_HELD_BYTES", 33 * len(large))
    encode, go_on, read, arrived = Tokenizer.encode_text, threading.Event(), BodyReader._read, []

    def slow_encode(self, text, *args):
        assert text != "Wait" or go_on.wait(PATIENCE_S)
        return encode(self, text, *args)

    async def noting_read(*args):
        arrived.append(await read(*args))

    monkeypatch.setattr(Tokenizer, "encode_text", slow_encode)
    monkeypatch.setattr(BodyReader, "_read", noting_read)
    try:
        waiting = [rig.open_socket(TEXT, f"Content-Length: {len(large)}", large) for _ in range(33)]
        wait_until(lambda: len(arrived) == len(waiting))
        shed = rig.http.post(TEXT, content=large)
        assert (shed.status_code, shed.headers["retry-after"]) == (429, "1")
        assert rig.post(TEXT).status_code == 200
    finally:
        go_on.set()
    assert set(map(status_of, waiting)) == {200}
    assert rig.http.post(TEXT, content=large).status_code == 200
    assert rig.metric("requests_total", outcome="overloaded") == 1


def test_an_upload_that_stalls_or_is_cut_gives_its_room_back(monkeypatch):
    monkeypatch.setattr(body, "BODY_TIMEOUT_S", 0.01)
    reader = BodyReader()

    async def chunks(ending):
        yield b"{"
        assert reader.held_bytes == 1
        await ending()

    async def cut():
        raise ApiError(413, "")

    for ending, status in ((asyncio.Future, 408), (cut, 413)):
        with pytest.raises(ApiError) as raised:
            asyncio.run(reader.process(chunks(ending), len))
        assert (raised.value.status, reader.held_bytes) == (status, 0)


def test_an_open_request_does_not_keep_its_body(rig):
    rig.decode.script = None
    fields = {"chat_template_kwargs": {"unused": "\N{GRINNING FACE}" * 1_000_000}}  # 4 MB
    content = json.dumps(body_for(CHAT, **fields)).encode()
    rig.open_request(CHAT)  # compiles the template
    rig.decode.next_submit()
    tracemalloc.start()
    try:
        rig.open_socket(CHAT, f"Content-Length: {len(content)}", content)
        rig.decode.next_submit(1)
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 2 << 20)
    finally:
        tracemalloc.stop()


def test_framing_is_checked_and_headers_are_bounded(rig):
    length, padding = f"Content-Length: {len(GOOD)}", "x" * MAX_HEADER_BYTES
    chunked = "Transfer-Encoding: chunked"
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in GOOD.ljust(MAX_HEADER_BYTES // 4))
    for status, head, content in [
        *((400, f"Content-Length: {text}", b"") for text in ("-1", "x", "1.5", "", "9" * 30)),
        (400, f"{length}\r\nContent-Length: 1", b""),
        (400, f"{length}\r\n{chunked}", b""),
        (400, chunked, b"zz\r\n"),
        (200, f"Content-Length: {'0' * 5000}{len(GOOD)}", GOOD),
        (200, chunked, chunks + b"0\r\n\r\n"),
        (200, f"{length}\r\nX: {padding[200:]}", GOOD),
        (400, f"{length}\r\nX: {padding}", GOOD),
        (400, chunked, b"%x\r\n%b\r\n0\r\nX: " % (len(GOOD), GOOD) + 2 * padding.encode()),
    ]:
        assert status_of(rig.open_socket(TEXT, head, content)) == status, head[:60]
    assert rig.http.post("/admin/flush", content=b" " * (1 << 17)).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sent", [0, 1])
def test_a_deadline_in_a_blocked_write_leaves_the_reply_well_formed(stream, sent):
    messages, blocked = [], []

    async def send(message):
        if len(messages) == sent and not blocked:
            blocked.append(message)
            raise TimeoutError
        messages.append(message)

    async def reply():
        client = ClientConnection({"type": "http"}, None, send)
        client.serializer = SimpleNamespace(error_events=lambda error: f"data: {error}\n\n")
        with pytest.raises(TimeoutError):
            await (client.send_events("data: {}\n\n") if stream else client.send_json({}))
        await client.send_error(ApiError(504, "Late"), OPENAI_ADAPTERS[TEXT])

    asyncio.run(reply())
    assert [message.get("status") for message in messages] == (
        [504, None] if not sent else [200, None] if stream else [200]
    )
