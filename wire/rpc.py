"""The gRPC services of relay.proto, and the channel settings that both ends must agree on."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from wire import relay_pb2 as pb

# gRPC answers pings from its own threads, so only a dead or frozen peer misses them, never a busy
# one. Its calls then end, which releases whatever it held.
KEEPALIVE_MS = 10_000

_OPTIONS = [
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.max_receive_message_length", -1),
    # Cluster traffic must not follow the user's http_proxy.
    ("grpc.enable_http_proxy", 0),
]

Handler = Callable[[Any, Any], Awaitable[None]]  # (request iterator, servicer context)


class Method:
    """A call that streams in both directions, alone in its service."""

    def __init__(self, service: str, name: str, sent: type[Message], answer: type[Message]) -> None:
        self._service = f"kvrelay.{service}"
        self._name = name
        self._sent = sent
        self._answer = answer

    def call(self, channel: grpc.aio.Channel) -> "grpc.aio.StreamStreamCall[Any, Any]":
        stub: Any = channel.stream_stream(
            f"/{self._service}/{self._name}", self._sent.SerializeToString, self._answer.FromString
        )
        call: grpc.aio.StreamStreamCall[Any, Any] = stub()
        return call

    def serve(self, server: grpc.aio.Server, handler: Handler) -> None:
        method: Any = grpc.stream_stream_rpc_method_handler(
            handler, self._sent.FromString, self._answer.SerializeToString
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(self._service, {self._name: method})]
        )


ATTACH = Method("Worker", "Attach", pb.Command, pb.Update)
HANDOFF = Method("Prefill", "Handoff", pb.Pull, pb.Offer)


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_OPTIONS)


def new_server() -> grpc.aio.Server:
    return grpc.aio.server(options=_OPTIONS)
