"""A router with Qwen3's published template, and a client that holds replies to OpenAI's types."""

import json
import re

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from transformers import AutoTokenizer

from router.openai.responses.replies import ResponseEvent, ResponseReply
from tests.router.rig import MODEL, Rig
from tests.router.templates import published
from tests.router.tool_formats import WEATHER
from wire.settings import Settings

PATH = "/v1/responses"
ROOM_TOKENS = 8192
WEATHER_TOOL = {"type": "function", "name": "weather", "parameters": WEATHER}
NOW_TOOL = {"type": "function", "name": "now", "description": "The time"}
PATCH_TOOL = {
    "type": "custom",
    "name": "patch",
    "description": "Edits files",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: BEGIN HUNK+ END"},
}
OSLO = {"city": "Oslo", "unit": "C"}

_EVENT_TYPES = TypeAdapter(ResponseStreamEvent), TypeAdapter(ResponseEvent)
_REPLY_TYPES = TypeAdapter(Response), TypeAdapter(ResponseReply)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def without_ids(output):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in output]


def checked_events(text):
    events = []
    for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", text):
        for adapter in _EVENT_TYPES:
            adapter.validate_json(data, strict=True)
        events.append(json.loads(data))
        assert events[-1]["type"] == name
    assert text.isascii() and text.count("\n") == 3 * len(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    return events


class ResponsesRig(Rig):
    def __init__(self, decode=1, **settings):
        tokenizer = published("qwen3")
        self.reference = AutoTokenizer.from_pretrained(tokenizer.folder)
        super().__init__(Settings(MODEL, prefill=0, decode=decode, **settings), tokenizer)
        for _ in range(decode):
            self.add_worker("decode", max_model_len=ROOM_TOKENS, pool_tokens=2 * ROOM_TOKENS)

    def tokens(self, text):
        return self.reference.encode(text, add_special_tokens=False)

    def say(self, text):
        self.decode.script = [*self.tokens(text), self.reference.eos_token_id]

    @property
    def submit(self):
        return self.decode.submits[-1]

    @property
    def prompt(self):
        return self.reference.decode(list(self.submit.prompt))

    def respond(self, **fields):
        return self.http.post(PATH, content=json.dumps({"model": MODEL, "input": "Hi"} | fields))

    def whole(self, **fields):
        reply = self.respond(**fields)
        assert reply.status_code == 200, reply.text
        for adapter in _REPLY_TYPES:
            adapter.validate_json(reply.text, strict=True)
        return reply.json()

    def events(self, **fields):
        reply = self.respond(stream=True, **fields)
        assert reply.status_code == 200, reply.text
        return checked_events(reply.text)

    def both(self, **fields):
        """The output, which a stream must build up and end with as well."""
        events = self.events(**fields)
        streamed, whole = events[-1]["response"], self.whole(**fields)
        assert without_ids(streamed["output"]) == without_ids(whole["output"])
        assert (streamed["status"], streamed["usage"]) == (whole["status"], whole["usage"])
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == streamed["output"]
        for index, item in enumerate(done):
            own = [event for event in events if event.get("item_id") == item["id"]]
            assert {event["output_index"] for event in own} == {index}
            (part,) = item.get("content") or item.get("summary") or [item]
            (text,) = (part[key] for key in ("text", "arguments", "input") if key in part)
            assert "".join(event.get("delta", "") for event in own) == text
        return whole["output"]
