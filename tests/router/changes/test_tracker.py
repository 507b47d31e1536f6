"""Prompts go through the router's own preparation, with published templates and no server."""

import random

import pytest

from router.api.hints import ClientHints
from router.api.limits import RequestLimits
from router.api.preprocess import tokenize_request
from router.api.request import GenerationParams, GenerationRequest, TextPrompts
from router.changes.tracker import ChangeTracker
from router.http.auth import Caller
from router.text.chat import Chat
from tests.router.templates import published
from tests.router.text.chats import answer, call, result, system, tool, user
from wire.keys import equal_pages

PAGE_SIZE = 16
LIMITS = RequestLimits(b"seed", PAGE_SIZE, 1 << 20, 1 << 16, 1 << 16, None)
TEMPLATES = ["qwen3", "gptoss", "glm5", "gemma4", "llama3_1"]
either_way = pytest.mark.parametrize("id_", ["", "session"], ids=["no-id", "id"])


def words(seed, count=30):
    return " ".join(f"w{number}" for number in random.Random(seed).choices(range(999), k=count))


SYSTEM = system(words("system", 90))
PATH = {"type": "object", "properties": {"path": {"type": "string", "description": "Its name"}}}
TOOLS = [tool(f"tool{at}", description=words(at), parameters=PATH) for at in range(6)]


def history(name, turns):
    """It ends with the user's message of that turn."""
    messages = [(user, answer)[at % 2](words(f"{name}{at}")) for at in range(2 * turns - 1)]
    return [SYSTEM, *messages]


def edited(messages, at, old=" ", new=" changed "):
    """Halfway through that message."""
    text = messages[at].content
    content = text[:60] + text[60:].replace(old, new, 1)
    return [*messages[:at], messages[at]._replace(content=content), *messages[at + 1 :]]


class Client:
    def __init__(self, template="qwen3", id_="", tracker=None, secret=None, is_session=False):
        self.tokenizer, self.hints = published(template), ClientHints(id_, None, is_session)
        self.tracker, self.caller = tracker or ChangeTracker(), Caller("log", secret)

    def send(self, prompt, tools=()):
        source = TextPrompts([prompt], False, None)
        if not isinstance(prompt[0], str | int):
            source = Chat(prompt, tools, "none", None, True, None, None, {})
        params = GenerationParams("prompt", "max_tokens")
        request = GenerationRequest(None, source, params, self.hints)
        [self.prompt] = tokenize_request(
            request, self.caller, self.tokenizer, LIMITS, self.tracker
        ).prompts
        if self.prompt.comparison:
            self.tracker.note(self.prompt.comparison)
        return self.prompt.change and self.prompt.change.field

    def talk(self, name, turns, tools=()):
        for turn in range(1, turns + 1):
            assert self.send(history(name, turn), tools) is None


@pytest.mark.parametrize(
    ("template", "id_", "turns"),
    [("qwen3", "", 3), ("gptoss", "", 4), ("glm5", "session", 3), ("gemma4", "session", 4)],
)
def test_it_names_the_changed_message_and_its_page(template, id_, turns):
    for at in range(5):
        client = Client(template, id_)
        client.talk("a", 3)
        before = client.prompt
        assert client.send(edited(history("a", turns), at)) == f"messages[{at}]"
        page = equal_pages(before.keys, client.prompt.keys)
        assert client.prompt.change.token == page * PAGE_SIZE
        assert client.prompt.change.previous_tokens == len(before.keys) * PAGE_SIZE
        assert client.prompt.hints == before.hints
        assert client.send(edited(history("a", turns + 1), at)) is None


@pytest.mark.parametrize("template", TEMPLATES)
def test_it_names_the_changed_tool(template):
    reworded = tool("tool4", description=words(4, 15) + words("other", 16), parameters=PATH)
    for tools, field in [
        ([*TOOLS, tool("late", description="Is late", parameters=PATH)], "tools[6]"),
        ([*TOOLS[:4], reworded, TOOLS[5]], "tools[4]"),
        ([*TOOLS[:2], tool("new", description="Is new", parameters=PATH), *TOOLS[2:]], "tools[2]"),
    ]:
        client = Client(template)
        client.talk("a", 1, TOOLS)
        assert client.send(history("a", 2), tools) == field


def test_a_page_that_spans_two_messages_names_the_one_that_changed():
    for padding in range(PAGE_SIZE):
        messages = history("a", 3)
        messages[1] = user("x" * padding + messages[1].content)
        for at, text in (3, f"Now {messages[3].content}"), (2, f"{messages[2].content}!"):
            client = Client()
            client.send(messages)
            changed = [*messages[:at], messages[at]._replace(content=text), *messages[at + 1 :]]
            assert client.send(changed) == f"messages[{at}]"


@either_way
def test_usual_ways_to_lose_a_prefix(id_):
    def stamped(turn):
        return [system(f"It is 10:0{turn}. {SYSTEM.content}"), *history("a", turn)[1:]]

    def reminded(turn):
        *earlier, last = history("a", turn)
        return [*earlier, user(f"{last.content} {words('reminder')}")]

    def windowed(turn):
        return [SYSTEM, *history("a", turn)[1:][-3:]]

    for prompt, field in (stamped, 0), (reminded, 3), (windowed, 1):
        client = Client(id_=id_)
        client.send(prompt(2))
        assert client.send(prompt(3)) == f"messages[{field}]"
    client = Client(id_=id_)
    client.talk("a", 4)
    assert client.send([*history("a", 2)[:-1], user("Let us start again")]) == "messages[3]"


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "glm5", "gemma4"])
def test_reasoning_that_a_template_drops_is_a_change(template):
    client, messages = Client(template), history("a", 1)
    for step in "12":
        assert client.send(messages, TOOLS) is None
        calling = answer("", call(step, name="tool1"), reasoning=words(f"why{step}"))
        messages = [*messages, calling, result(step, words(step))]
    assert client.send(messages, TOOLS) is None
    assert client.send([*messages, answer("Done"), user("Thanks")], TOOLS) == "messages[2]"


@either_way
@pytest.mark.parametrize("template", ["qwen3", "glm5"])
def test_other_conversations_are_no_change_even_under_one_id(template, id_):
    client, seen = Client(template, id_), {}
    for turn in 1, 2, 3:
        for name in "abc":
            assert client.send(history(name, turn)) is None
            conversation = client.prompt.hints.conversation
            assert seen.setdefault(name, conversation) == conversation
            assert client.send([system("Write a title."), history(name, turn)[-1]]) is None
    assert len(set(seen.values())) == (3 if id_ else 1)
    assert bool(seen["a"]) == bool(id_)


@either_way
def test_questions_retries_and_equal_beginnings_are_no_change(id_):
    client, examples = Client(id_=id_), history("examples", 3)[:-1]
    for number in range(3):
        assert client.send([*examples, user(f"{words(number, 9)} {words('suffix')}")]) is None
    client.talk("a", 3)
    assert client.send(history("a", 3)) is None
    assert client.send(history("a", 2)) is None
    for _ in "ab":
        assert client.send([SYSTEM, user("Hi")]) is None
    for name in "ab":
        assert client.send([SYSTEM, user("Hi"), answer(words(name)), user(words("go"))]) is None


@either_way
def test_a_text_completion_names_its_prompt(id_):
    client, instructions, text = Client(id_=id_), words("instructions"), words("text", 60)
    for prompt in instructions, f"{instructions} {words(1)}", f"{instructions} {text}":
        assert client.send(prompt) is None
    assert client.send(f"{instructions} changed {text} {words('more')}") == "prompt"


@either_way
def test_tenants_are_never_compared(id_):
    tracker = ChangeTracker()
    ours, theirs = (Client(id_=id_, tracker=tracker, secret=secret) for secret in "ab")
    ours.talk("a", 2)
    assert theirs.send(edited(history("a", 3), 1)) is None
    assert not id_ or theirs.prompt.hints != ours.prompt.hints
    assert ours.send(edited(history("a", 3), 1)) == "messages[1]"


@pytest.mark.parametrize("bound", [{"max_kept_bytes": 8000}, {"max_marks": 12}])
def test_the_oldest_conversations_are_forgotten(bound):
    client = Client(tracker=ChangeTracker(**bound))
    for name in "abcdefgh":
        client.talk(name, 2)
    assert client.send(edited(history("h", 3), 1)) == "messages[1]"
    assert client.send(edited(history("a", 3), 1)) is None


@pytest.mark.parametrize("is_session", [False, True])
def test_an_id_keeps_a_conversation_whose_last_message_is_edited_or_grows(is_session):
    client = Client(id_="id", is_session=is_session)
    client.talk("a", 3)
    hints = client.prompt.hints
    assert client.send(edited(history("a", 3), 5)) == "messages[5]"
    assert client.prompt.hints == hints
    seen = set()
    for steps in 1, 2, 3:
        assert client.send([user(" ".join(words(step) for step in range(steps)))]) is None
        seen.add(client.prompt.hints)
    assert len(seen - {hints}) == 1


@pytest.mark.parametrize("is_session", [False, True])
def test_only_a_session_makes_another_history_the_same_conversation(is_session):
    client = Client(id_="id", is_session=is_session)
    client.talk("a", 3)
    for other in history("summary", 2), history("longer", 4):
        assert client.send(other) == ("messages[1]" if is_session else None)
    assert client.send([system(words("examples")), *history("other", 5)[1:]]) is None
    client = Client(id_="id", is_session=is_session)
    assert client.send(words("a") + words("b")) is None
    assert client.send(words("a") + words("c")) == ("prompt" if is_session else None)


@either_way
def test_chats_that_end_in_the_same_follow_up_are_not_one(id_):
    client, follow_up = Client(id_=id_), user("Are you sure? Please check your answer again.")
    for name in "xyz":
        assert client.send([SYSTEM, user(name * 99), answer(name * 200), follow_up]) is None
    assert client.send([*history("a", 2)[:-1], follow_up, answer("Yes"), user("Good")]) is None


@pytest.mark.parametrize("token_ids", [list(range(100, 400)), [5] * 300])
def test_regular_token_ids_are_followed(token_ids):
    client = Client(id_="id", is_session=True)
    client.send(token_ids)
    assert client.send([*token_ids[:100], 7, *token_ids[101:], *range(5000, 5100)]) == "prompt"
    assert client.prompt.change.token == 96


def test_a_new_message_is_not_blamed_for_an_edit_of_the_same_length():
    for padding in range(PAGE_SIZE):
        client = Client(id_="id", is_session=True)
        first, second = (system(f"{'x' * (99 + padding)} Today is day {day}.") for day in "12")
        client.send([first, user("Hi")])
        assert client.send([second, user("Hi"), answer("Hello"), user("Go")]) == "messages[0]"


def test_a_side_request_in_a_session_is_no_change():
    client = Client(id_="id", is_session=True)
    for turn in 1, 2, 3:
        assert client.send(history("a", turn)) is None
        assert client.send([*history("a", turn + 1)[:-1], user(words("suggest"))]) is None
