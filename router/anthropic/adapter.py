"""/v1/messages as an `ApiAdapter`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from router.anthropic.errors import error_body
from router.anthropic.requests import MessagesBody
from router.anthropic.serializer import MessagesSerializer
from router.anthropic.unsupported import IN_MESSAGES_BODY
from router.api.adapter import ApiAdapter, NewSerializer
from router.api.defaults import validated_with_defaults
from router.api.errors import ApiError
from router.api.json_body import Json, json_object
from router.api.request import GenerationRequest
from router.api.unsupported import refuse_fields

MESSAGES_PATH = "/v1/messages"


class MessagesAdapter:
    def convert(
        self, raw: bytearray, room_tokens: int, defaults: Mapping[str, Any]
    ) -> tuple[GenerationRequest, NewSerializer]:
        data = json_object(raw, room_tokens, "messages")
        refuse_fields(data, IN_MESSAGES_BODY)
        body = validated_with_defaults(MessagesBody, data, defaults)
        shows_thinking = body.thinking.display == "summarized"
        return body.to_request(), partial(MessagesSerializer, shows_thinking)

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)


ANTHROPIC_ADAPTERS: dict[str, ApiAdapter] = {MESSAGES_PATH: MessagesAdapter()}
