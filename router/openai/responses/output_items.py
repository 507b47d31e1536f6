"""The items of a reply's `output`, each with the events that stream it.

Their events lack the fields that place them in the response, which the serializer adds.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from router.api.encoded_reasoning import encode_reasoning
from router.api.events import new_id
from router.api.json_body import Json
from router.openai.responses.custom_input import CustomInputDecoder, input_of
from router.openai.responses.tools import CallTarget

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputItem(ABC):
    _id_prefix: ClassVar[str]
    delta_fields: ClassVar[Json]  # of an event that adds to its text

    def __init__(self) -> None:
        self.id = new_id(self._id_prefix)
        self.status: ItemStatus = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, piece: str) -> str:
        """Returns what a delta event says of it."""
        self._pieces.append(piece)
        return piece

    def end(self, status: ItemStatus) -> str:
        """Returns what a last delta event says."""
        self.status = status
        return ""

    def as_added(self) -> Json:
        """The item before `opening_events`."""
        return self.as_json()

    def opening_events(self) -> list[Json]:
        return []

    @abstractmethod
    def as_json(self) -> Json: ...

    @abstractmethod
    def closing_events(self) -> list[Json]: ...


class _OnePartItem(OutputItem):
    _parts_field: ClassVar[str] = "content"
    _part_event: ClassVar[str] = "response.content_part"
    _part_index: ClassVar[Json] = {"content_index": 0}

    @abstractmethod
    def _part(self) -> Json: ...

    def as_added(self) -> Json:
        return self.as_json() | {self._parts_field: []}

    def opening_events(self) -> list[Json]:
        return [{"type": f"{self._part_event}.added", **self._part_index, "part": self._part()}]

    def closing_events(self) -> list[Json]:
        text_done = self.delta_fields["type"].removesuffix("delta") + "done"
        return [
            self.delta_fields | {"type": text_done, "text": self.text},
            {"type": f"{self._part_event}.done", **self._part_index, "part": self._part()},
        ]


class MessageOutput(_OnePartItem):
    _id_prefix = "msg"
    delta_fields: ClassVar[Json] = {
        "type": "response.output_text.delta",
        "content_index": 0,
        "logprobs": [],
    }

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}

    def as_json(self) -> Json:
        own = {"type": "message", "id": self.id, "status": self.status, "role": "assistant"}
        return own | {"content": [self._part()]}


class ReasoningOutput(_OnePartItem):
    _id_prefix = "rs"
    delta_fields: ClassVar[Json] = {"type": "response.reasoning_text.delta", "content_index": 0}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}

    def as_json(self) -> Json:
        item: Json = {"type": "reasoning", "id": self.id, "status": self.status, "summary": []}
        if self.status != "in_progress":
            item["encrypted_content"] = encode_reasoning(self.text)
        return item | {self._parts_field: [self._part()]}


class SummaryOutput(ReasoningOutput):
    """Reasoning for a client that asks for a summary, and may show nothing else. It is whole."""

    _parts_field = "summary"
    _part_event = "response.reasoning_summary_part"
    _part_index: ClassVar[Json] = {"summary_index": 0}
    delta_fields: ClassVar[Json] = {"type": "response.reasoning_summary_text.delta"} | _part_index

    def _part(self) -> Json:
        return {"type": "summary_text", "text": self.text}


class CallOutput(OutputItem):
    def __init__(self, target: CallTarget) -> None:
        super().__init__()
        self._call = {"id": self.id, "call_id": new_id("call"), "name": target.name}
        if target.namespace:
            self._call["namespace"] = target.namespace


class FunctionCallOutput(CallOutput):
    _id_prefix = "fc"
    delta_fields: ClassVar[Json] = {"type": "response.function_call_arguments.delta"}

    def as_json(self) -> Json:
        item = {"type": "function_call", **self._call}
        return item | {"status": self.status, "arguments": self.text}

    def closing_events(self) -> list[Json]:
        return [{"type": "response.function_call_arguments.done", "arguments": self.text}]


class CustomCallOutput(CallOutput):
    _id_prefix = "ctc"
    delta_fields: ClassVar[Json] = {"type": "response.custom_tool_call_input.delta"}

    def __init__(self, target: CallTarget) -> None:
        super().__init__(target)
        self._arguments: list[str] = []
        self._decoder = CustomInputDecoder()

    def add(self, piece: str) -> str:
        self._arguments.append(piece)
        return super().add(self._decoder.add(piece))

    def end(self, status: ItemStatus) -> str:
        """A broken call has no input: unlike half an object, half a script would still run."""
        super().end(status)
        streamed, whole = self.text, input_of("".join(self._arguments)) or ""
        self._pieces = [whole]
        return whole.removeprefix(streamed) if whole.startswith(streamed) else ""

    def as_json(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "status": self.status, "input": self.text}

    def closing_events(self) -> list[Json]:
        return [{"type": "response.custom_tool_call_input.done", "input": self.text}]
