"""/v1/responses as an `ApiAdapter`."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from router.api.adapter import ApiAdapter, NewSerializer
from router.api.errors import ApiError
from router.api.json_body import Json
from router.api.request import GenerationRequest
from router.openai.responses.requests import parse_responses_body
from router.openai.responses.serializer import ResponseOptions, ResponsesSerializer


class ResponsesAdapter:
    def convert(
        self, raw: bytearray, room_tokens: int, defaults: Mapping[str, Any]
    ) -> tuple[GenerationRequest, NewSerializer]:
        body = parse_responses_body(raw, room_tokens, defaults)
        tools = body.flat_tools()
        request = body.to_request(tools)
        options = ResponseOptions(
            body.echoed_json(), tools.targets, body.reasoning.wants_summary, body.hides_reasoning
        )
        return request, partial(ResponsesSerializer, options)

    def error_body(self, error: ApiError) -> Json:
        """Shared code calls a chat's history "messages"."""
        body = error.body()
        if error.param == "messages" and error.code != "unsupported_parameter":
            message = re.sub("^messages", "input", str(error))
            body["error"] |= {"param": "input", "message": message}
        return body


RESPONSES_ADAPTERS: dict[str, ApiAdapter] = {"/v1/responses": ResponsesAdapter()}
