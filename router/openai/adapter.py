"""OpenAI's two generating routes, each as an `ApiAdapter`."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from router.api.adapter import ApiAdapter, NewSerializer
from router.api.errors import ApiError
from router.api.json_body import Json
from router.api.request import GenerationRequest
from router.openai.requests import AnyBody, ChatBody, CompletionBody, parse_body
from router.openai.serializers import ChatSerializer, CompletionSerializer, ReplyOptions


class OpenAIAdapter(NamedTuple):
    schema: type[AnyBody]
    serializer: type[ChatSerializer | CompletionSerializer]

    def convert(
        self, raw: bytearray, room_tokens: int, defaults: Mapping[str, Any]
    ) -> tuple[GenerationRequest, NewSerializer]:
        body = parse_body(self.schema, raw, room_tokens, defaults)
        options = ReplyOptions(
            body.stream_options.include_usage,
            body.return_token_ids,
            body.return_tokens_as_token_ids,
            body.wants_function_call,
            body.hides_reasoning,
        )
        return body.to_request(), partial(self.serializer, options)

    def error_body(self, error: ApiError) -> Json:
        return error.body()


OPENAI_ADAPTERS: dict[str, ApiAdapter] = {
    "/v1/chat/completions": OpenAIAdapter(ChatBody, ChatSerializer),
    "/v1/completions": OpenAIAdapter(CompletionBody, CompletionSerializer),
}
