"""An HTTP client that only keeps what it receives, to be checked once the clock has stopped."""

import asyncio
import json
from typing import cast

from httptools import HttpResponseParser

from benchmarks.router_load.texts import Ask


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._body = bytearray()
        self.on_body = self._body.extend
        self._parser = HttpResponseParser(self)  # it looks up the `on_` methods now
        self._replies: asyncio.Queue[bytes] = asyncio.Queue()

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    async def post(self, ask: Ask) -> bytes:
        """The reply's body, or as much of it as came."""
        head = f"POST {ask.path} HTTP/1.1\r\nHost: [::1]\r\nContent-Length: {len(ask.body)}\r\n\r\n"
        self._transport.write(head.encode() + ask.body)
        return await self._replies.get()

    def close(self) -> None:
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._replies.put_nowait(bytes(self._body))
        self._body.clear()

    def connection_lost(self, error: Exception | None) -> None:
        self.on_message_complete()


def checked_events(ask: Ask, reply: bytes) -> int:
    """How many events had tokens. Raises unless the stream is whole and has the right text."""
    *events, last = reply.removesuffix(b"\n\n").split(b"\n\n")
    if last != b"data: [DONE]":
        raise RuntimeError(f"A reply ended with {last[-500:]!r}")
    events = [event for event in events if not event.startswith(b":")]  # keep-alives
    *chunks, summary = (json.loads(event.removeprefix(b"data: ")) for event in events)
    choices = [chunk["choices"][0] for chunk in chunks]
    text = "".join(c["delta"]["content"] if "delta" in c else c["text"] for c in choices)
    if (text, summary["usage"]["completion_tokens"]) != (ask.answer, ask.output_tokens):
        raise RuntimeError(f"The workers sent {ask.answer!r}, but the client got {text!r}")
    return len(chunks)
