"""/v1/messages/count_tokens, which no worker takes part in."""

from collections.abc import Sequence
from functools import partial

from fastapi import APIRouter, Request

from router.anthropic.adapter import MESSAGES_PATH
from router.anthropic.requests import CountTokensBody
from router.anthropic.unsupported import IN_ANY_BODY
from router.api.bounds import MAX_COUNTED_TOKENS
from router.api.errors import checked_model, too_long
from router.api.fields import validated
from router.api.json_body import json_object
from router.api.unsupported import refuse_fields
from router.dispatch.cluster import Cluster
from router.http.body import MAX_BODY_BYTES, BodyReader, body_chunks
from router.text.prompt import chat_prompt
from router.text.tokenizer import Tokenizer


def counting_routes(
    tokenizer: Tokenizer, served_names: Sequence[str], cluster: Cluster, body_reader: BodyReader
) -> APIRouter:
    routes = APIRouter()

    def count(most_tokens: int, raw: bytearray) -> int:
        data = json_object(raw, most_tokens, "messages")
        refuse_fields(data, IN_ANY_BODY)
        body = validated(CountTokensBody, data)
        checked_model(body.model, served_names)
        prompt_tokens = len(chat_prompt(body.to_chat(), tokenizer, most_tokens))
        if prompt_tokens > most_tokens:
            raise too_long(f"This route counts at most {most_tokens} tokens.", "messages")
        return prompt_tokens

    @routes.post(f"{MESSAGES_PATH}/count_tokens")
    async def count_tokens(request: Request) -> dict[str, int]:
        work = partial(count, max(MAX_COUNTED_TOKENS, cluster.limits().max_model_len))
        chunks = body_chunks(request, MAX_BODY_BYTES)
        return {"input_tokens": await body_reader.process(chunks, work)}

    return routes
