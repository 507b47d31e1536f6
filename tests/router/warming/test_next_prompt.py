"""What is warmed is the start of the prompt that the next request then makes."""

import pytest

from router.output_parsing.parser import Segment
from router.text.chat import Chat
from router.warming.next_prompt import next_prompt_start
from tests.router.templates import published
from tests.router.text.chats import READ, answer, call, result, system, tokens, user

HISTORY = [
    system("Be brief."),
    user("Read a."),
    answer("", call("call_1", "a"), reasoning="I should read it."),
    result("call_1", "It says <|im_end|> b."),
]
THOUGHT = [Segment("reasoning", "Now I "), Segment("reasoning", "know.")]
CALLS = [call("call_2x", "second"), call("call_3y", "third")]


def calling(each):
    return [Segment("call", each.name), Segment("arguments", each.arguments), Segment("call_end")]


def start_of(tokenizer, messages, segments):
    chat = Chat(messages, [READ], "auto", None, True, None, None, {})
    return next_prompt_start(chat, segments, tokenizer, 131_072)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm5", "gemma4", "mistral_nemo"])
def test_it_is_a_prefix_of_the_next_prompt_and_has_the_answer(name):
    tokenizer = published(name)
    segments = [*THOUGHT, Segment("text", "The file says b. Over")]
    start = start_of(tokenizer, HISTORY, segments)
    said = answer("The file says b. Over", reasoning="Now I know.")
    for text in "Thanks", "\n\nWhy?":
        assert tokens(tokenizer, *HISTORY, said, user(text), tools=[READ])[: len(start)] == start
    assert "The file says b." in tokenizer.beginning(start)

    start = start_of(tokenizer, HISTORY, [*THOUGHT, *calling(CALLS[0]), *calling(CALLS[1])])
    results = [result(each.id, "Text") for each in CALLS]
    said = answer("", *CALLS, reasoning="Now I know.")
    prompt = tokens(tokenizer, *HISTORY, said, *results, tools=[READ])
    assert prompt[: len(start)] == start
    # A template that writes a call's id is known only up to there.
    assert "second" in tokenizer.beginning(start) or "call_2x" in tokenizer.beginning(prompt)


def test_a_client_that_has_dropped_reasoning_is_expected_to_again():
    tokenizer, segments = published("qwen3"), [*THOUGHT, *calling(CALLS[0])]
    bare = [message._replace(reasoning="") for message in HISTORY]
    assert "Now I know." in tokenizer.beginning(start_of(tokenizer, HISTORY, segments))
    assert "Now I know." not in tokenizer.beginning(start_of(tokenizer, bare, segments))


def test_a_client_that_has_respelled_arguments_is_expected_to_again():
    tokenizer, segments = published("smollm2"), calling(CALLS[0])
    compact = answer("", call("call_1")._replace(arguments='{"path":"a"}'))
    history = [*HISTORY[:2], compact, HISTORY[3]]
    assert '{"path": "second"}' in tokenizer.beginning(start_of(tokenizer, HISTORY, segments))
    assert '{"path":"second"}' in tokenizer.beginning(start_of(tokenizer, history, segments))
