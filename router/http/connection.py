"""The HTTP side of one completion request: its reply, and its hanging up."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from router.admission.client import KEEPALIVE_INTERVAL_S, KEEPALIVE_RETRY_S, ClientTerms
from router.api.adapter import ApiAdapter, ReplySerializer
from router.api.errors import ApiError
from router.api.json_body import to_json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
]
_MOST_JOINED_BYTES = 1 << 20
# OpenAI's and Anthropic's clients send one or both, in seconds.
_TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")
# Any other value states no timeout, and is no reason to refuse the request.
_SECONDS = re.compile(r"[0-9]{1,9}(\.[0-9]{1,20})?")


class ClientConnection:
    """Headers wait for the first thing sent, so an error before that has its real status."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope, receive)
        self.serializer: ReplySerializer | None = None  # once the request has been accepted
        self._send = send
        self._begun = False  # whether the headers have gone
        self._streaming = False
        self._beginning = asyncio.Lock()  # the headers may have to wait for an earlier reply
        self._silent_since_s = time.monotonic()

    def terms(self, streamed: bool) -> ClientTerms:
        headers, peer = self.request.headers, self.request.scope.get("client")
        stated = (headers.get(name, "") for name in _TIMEOUT_HEADERS)
        timeout_s = next((float(text) or None for text in stated if _SECONDS.fullmatch(text)), None)
        address = headers.get("x-forwarded-for") or (peer and peer[0])
        client_id = hash((address, headers.get("user-agent"), timeout_s, streamed))
        return ClientTerms(client_id, timeout_s, streamed)

    async def disconnected(self) -> None:
        """Returns when the client has gone. Call it once the body has been read."""
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def send_json(
        self, body: dict[str, Any], status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        response = Response(to_json(body), status, headers, media_type="application/json")
        await response(self.request.scope, self.request.receive, self._send_part)

    async def send_json_parts(self, parts: Sequence[str]) -> None:
        """Takes ASCII. A large reply goes at its client's pace, and is never copied whole."""
        size_bytes = sum(map(len, parts))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % size_bytes)]
        await self._send_part({"type": "http.response.start", "status": 200, "headers": headers})
        *earlier, last = ["".join(parts)] if size_bytes <= _MOST_JOINED_BYTES else parts
        for part in earlier:
            body = part.encode()
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
        await self._send({"type": "http.response.body", "body": last.encode()})

    async def send_error(self, error: ApiError, adapter: ApiAdapter) -> None:
        if self._streaming and self.serializer:
            await self.send_events(self.serializer.error_events(error), last=True)
        elif not self._begun:
            await self.send_json(adapter.error_body(error), error.status, error.headers)

    async def keep_alive(self, events: Callable[[], str], grant: Callable[[float], bool]) -> None:
        """Sends `events` after each interval of silence, if `grant` agrees. That takes the time.

        Cancel it before the stream's last event.
        """
        while True:
            now_s = time.monotonic()
            if (left_s := self._silent_since_s + KEEPALIVE_INTERVAL_S - now_s) > 0:
                await asyncio.sleep(left_s)
            elif grant(now_s):
                await self.send_events(events())
            else:
                await asyncio.sleep(min(KEEPALIVE_RETRY_S, KEEPALIVE_INTERVAL_S))

    def send_events(self, events: str, last: bool = False) -> Awaitable[None]:
        """Takes whole events, and writes them at once, so several tasks may call it."""
        self._silent_since_s = time.monotonic()
        message = {"type": "http.response.body", "body": events.encode(), "more_body": not last}
        return self._send(message) if self._streaming else self._begin_stream(message)

    async def _begin_stream(self, first: Message) -> None:
        async with self._beginning:
            if not self._streaming:
                await self._send_part(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
                self._streaming = True
            await self._send(first)

    async def _send_part(self, message: Message) -> None:
        await self._send(message)  # a deadline may cancel it, and then nothing was sent
        self._begun = True
