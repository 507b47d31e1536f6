"""Renders what a conversation's next prompt will begin with, once its answer has ended."""

import json
from collections.abc import Iterable, Sequence
from itertools import takewhile

from router.api.errors import ApiError
from router.api.json_body import json_object
from router.api.request import GenerationRequest
from router.output_parsing.parser import Segment
from router.text.chat import Chat, ChatMessage, ChatToolCall
from router.text.prompt import chat_prompt
from router.text.tokenizer import Tokenizer

# They stand for what is not known yet: a call's id, and the text of the next message.
_STAND_INS = ("aaaaaaaaa", "777777777")
_JSON_STYLES = ((",", ":"), (", ", ": "))  # JavaScript's separators, and Python's
_COMPARED_CALLS = 4
# A chat is kept while it is answered, so its body must be in proportion to its prompt.
_MOST_BYTES_PER_TOKEN = 32
_ALWAYS_KEPT_BYTES = 64 << 10


def chat_to_warm(request: GenerationRequest, body_bytes: int, prompt_tokens: int) -> Chat | None:
    """The request's chat, if the start of its next prompt will follow from that and the answer."""
    chat, params = request.input, request.params
    if not (isinstance(chat, Chat) and chat.add_generation_prompt) or chat.continue_final_message:
        return None
    if params.n > 1 or params.truncation or params.max_tokens == 0:
        return None
    is_small = body_bytes <= _ALWAYS_KEPT_BYTES + _MOST_BYTES_PER_TOKEN * prompt_tokens
    return chat if is_small else None


def next_prompt_start(
    chat: Chat, segments: Iterable[Segment], tokenizer: Tokenizer, room_tokens: int
) -> list[int]:
    """The tokens up to the next message's text. Call it off the event loop. It raises ApiError.

    A template writes history according to what follows it, so a next message is made up: a result
    for each call, or else a user's. Two of those show where the prompt begins to depend on it.
    """
    answer = _as_sent_back(_answer_of(segments), chat.messages)

    def prompt(before: Chat, stand_in: str) -> list[int]:
        messages = [*before.messages, *_followed(answer, stand_in)]
        return chat_prompt(before._replace(messages=messages), tokenizer, room_tokens)

    # How a prompt ends does not depend on how it begins, so the history is tokenised only once.
    short = chat._replace(messages=[ChatMessage("user", "?")], tools=chat.tools[:1])
    ours, other = (prompt(short, stand_in) for stand_in in _STAND_INS)
    same = sum(
        1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ours, other, strict=False))
    )
    # The last token that they have in common may yet merge with the real text.
    unknown = ours[max(same - 1, 0) :]
    token_ids = prompt(chat, _STAND_INS[0])
    return token_ids[: max(len(token_ids) - len(unknown), 0)]


def _answer_of(segments: Iterable[Segment]) -> ChatMessage:
    texts: dict[str, list[str]] = {"text": [], "reasoning": []}
    calls: list[tuple[str, list[str]]] = []
    for kind, text in segments:
        if kind == "call":
            calls.append((text, []))
        elif kind != "call_end":
            (calls[-1][1] if kind == "arguments" else texts[kind]).append(text)
    made = [ChatToolCall("", name, "".join(arguments)) for name, arguments in calls]
    content, reasoning = map("".join, texts.values())
    return ChatMessage("assistant", content, reasoning, tool_calls=made)


def _as_sent_back(answer: ChatMessage, history: Sequence[ChatMessage]) -> ChatMessage:
    """Many clients drop reasoning or respell arguments, and the history shows which."""
    earlier = [message for message in history if message.role == "assistant"]
    if earlier and not any(message.reasoning for message in earlier):
        answer = answer._replace(reasoning="")
    sent = [call.arguments for message in earlier for call in message.tool_calls][-_COMPARED_CALLS:]
    fitting = [style for style in _JSON_STYLES if all(_respelled(a, style) == a for a in sent)]
    if len(fitting) != 1:
        return answer
    calls = [c._replace(arguments=_respelled(c.arguments, fitting[0])) for c in answer.tool_calls]
    return answer._replace(tool_calls=calls)


def _respelled(arguments: str, separators: tuple[str, str]) -> str:
    try:
        return json.dumps(
            json_object(arguments.encode()), ensure_ascii=False, separators=separators
        )
    except ApiError:
        return arguments


def _followed(answer: ChatMessage, stand_in: str) -> list[ChatMessage]:
    if not answer.tool_calls:
        return [answer, ChatMessage("user", stand_in)]
    calls = [call._replace(id=f"{stand_in}{at}") for at, call in enumerate(answer.tool_calls)]
    results = [ChatMessage("tool", stand_in, tool_call_id=call.id) for call in calls]
    return [answer._replace(tool_calls=calls), *results]
