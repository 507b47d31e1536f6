"""A rig that Anthropic's client talks to, with Qwen3's template."""

import json

import anthropic
from pydantic import TypeAdapter

from router.anthropic import replies
from tests.observing import PATIENCE_S
from tests.router.rig import MODEL, Rig
from tests.router.templates import published
from wire.settings import Settings

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
HI = {"role": "user", "content": "Hi"}
ADAPTIVE = {"type": "adaptive"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The forecast", "input_schema": CITY}
NOW = {"name": "now", "input_schema": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "url", "url": "http://localhost/a.pdf"}}

_EVENT = TypeAdapter(replies.MessagesEvent)
_ERROR = TypeAdapter(replies.AnthropicErrorReply)


def text(content, **more):
    return {"type": "text", "text": content, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def use(call_id, name="now", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(call_id, content, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def written_call(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def body(**fields):
    return {"model": MODEL, "max_tokens": 999, "messages": [HI]} | fields


def events_in(stream_text):
    """Each is named after its type, and has exactly the fields that are documented."""
    assert stream_text.isascii()
    events = []
    for event in stream_text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(_EVENT.validate_json(data.removeprefix("data: "), strict=True))
        assert name == f"event: {events[-1]['type']}"
    return events


def error_in(reply):
    parsed = _ERROR.validate_json(reply.text)
    assert reply.headers["request-id"] == reply.headers["x-request-id"]
    return parsed["error"]


class MessagesRig(Rig):
    def __init__(self, **settings):
        self.tokenizer = published("qwen3")
        # Pings would keep a client waiting for ever on a stream that is stuck.
        settings = Settings(MODEL, prefill=0, decode=1, request_timeout=PATIENCE_S, **settings)
        super().__init__(settings, self.tokenizer)
        self.add_worker("decode", max_model_len=4096, pool_tokens=8192)
        self.client = anthropic.Anthropic(
            base_url=str(self.http.base_url),
            api_key="none",
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False, verify=False),
        )

    def encode(self, output):
        return self.tokenizer.backend.encode(output, add_special_tokens=False).ids

    def say(self, output):
        self.decode.script = self.encode(output)

    def message(self, stream=False, **fields):
        """Through the official client, which accumulates a stream."""
        fields = body(**fields)
        required = {name: fields.pop(name) for name in body()}
        if not stream:
            return self.client.messages.create(**required, extra_body=fields)
        with self.client.messages.stream(**required, extra_body=fields) as events:
            return events.get_final_message()

    def events(self, **fields):
        return events_in(self.http.post(MESSAGES, json=body(stream=True, **fields)).text)

    def submit(self, **fields):
        """What the worker is sent."""
        seen = len(self.decode.submits)
        self.message(**fields)
        return self.decode.next_submit(seen)

    def prompt(self, **fields):
        token_ids = list(self.submit(**fields).prompt)
        return self.tokenizer.backend.decode(token_ids, skip_special_tokens=False)

    def close(self):
        self.client.close()
        super().close()
