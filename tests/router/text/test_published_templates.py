"""Agents' conversations on every published template: nothing fails, is lost or is rewritten."""

import itertools
import random
import re

import pytest

from router.text.chat import ChatMessage
from tests.router.templates import PUBLISHED, published
from tests.router.text.chats import READ, answer, call, result, system, text, tool, user

# What the templates themselves do, as patterns for their names.
DROP_TEXT_BEFORE_CALLS = (
    "llama3_[12]|mistral_(nemo|7b_v0_3)"  # always
    "|deepseekv3"  # after the first call
    "|gptoss|gemma4(_v[34789])?"  # with the reasoning, at the next question
)
KEEP_ONLY_THE_LAST_REASONING = "lfm2_2_5_(v4|vl_v2)"
DROP_REASONING_AT_A_QUESTION = (
    "gptoss|diffusion_gemma|gemma4(?!_v[26]$).*|glm(4.*|5|5_[12])|lfm(2_2_5.*|3.*)|minicpmv4_7"
    "|nemotron_3.*|qwen3(_v2|_[56].*|_thinking_2507|_instruct_2507_v2)?"
)
MOVE_TOOLS_TO_THE_LAST_QUESTION = "mistral_(nemo|7b_v0_3)"


class Words:
    """Texts that can each be found in a prompt."""

    def __init__(self, seed):
        self.rng, self._numbers = random.Random(seed), itertools.count()

    def __call__(self, kind):
        return f"«{kind}{next(self._numbers)}»"

    def step(self, calls):
        ids = [f"toolu_{next(self._numbers)}" for _ in range(calls)]
        calling = answer(
            self.rng.choice(["", self("said")]),
            *(call(call_id, self("argument")) for call_id in ids),
            reasoning=self("thought"),
        )
        return [calling, *(result(i, self("result")) for i in self.rng.sample(ids, calls))]

    def instruction(self, role):
        return ChatMessage(role, self("rule"))


def claude_code(words):
    """What each request adds. The last begins with an answer and a new question."""
    return [
        [system(words("rule")), user(words("question")), system(words("rule"))],
        [*words.step(1), system(words("rule"))],
        [*words.step(3), system(words("rule")), system(words("rule"))],
        [answer(words("answer")), user(words("question")), system(words("rule"))],
    ]


def codex(words):
    rules = map(words.instruction, ("system", "developer", "developer"))
    return [
        [*rules, user(words("question")), user(words("question"))],
        words.step(2),
        [*words.step(1), words.instruction("developer")],
        [answer(words("answer")), words.instruction("developer"), user(words("question"))],
    ]


def words_in(value):
    return re.findall(r"«\w+»", str(value))


def assert_nothing_is_lost(name, messages, prompt):
    optional = ("«thought", *["«said"] * bool(re.fullmatch(DROP_TEXT_BEFORE_CALLS, name)))
    expected = [word for word in words_in(messages) if not word.startswith(optional)]
    assert sorted(w for w in words_in(prompt) if not w.startswith(optional)) == sorted(expected)


def extends(later, earlier):
    """But for the generation prompt, and the end of the last message."""
    return later.startswith(earlier[: earlier.rindex("»")])


def irregular_histories(words):
    def exchange():
        return [answer("", call("a", words("argument"))), result("a", words("result"))]

    yield [system(words("rule"))]
    yield [system(words("rule")), answer(words("answer")), user(words("question"))]
    yield [result("cut", words("result")), *exchange()]
    yield exchange()
    yield [
        *(system(words("rule")), *exchange(), user(words("question"))),
        *(answer(""), user(""), answer("", reasoning=words("thought")), user(words("question"))),
        *(answer("", call("unanswered", words("argument"))), user(words("question"))),
        *(answer(words("answer")), answer(words("answer")), result("cut", words("result"))),
        answer("", call("", words("argument")), call("", words("argument"))),
        *(result(None, ""), system(words("rule")), result(None, words("result"))),
    ]


def of(**properties):
    return {"type": "object", "properties": properties}


ODD_PARAMETERS = of(
    types={"type": ["string", "null"]},
    union={"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    choice={"oneOf": [True, {"const": 1}]},
    anything=True,
    numbers={"type": "integer", "enum": [1, None], "default": 1},
    items={"type": "array", "items": True},
    nested=of(inner={"type": "array"}, reference={"$ref": "#/properties/types"}),
)
ODD_TOOLS = [
    tool("odd_bare"),
    tool("odd_open", parameters={"type": "object"}),
    tool("odd_typed", description="?", parameters=ODD_PARAMETERS),
]


@pytest.mark.parametrize("name", PUBLISHED)
def test_agents_conversations(name):
    tokenizer, words = published(name), Words(seed=name)
    rewrites_steps = bool(re.fullmatch(KEEP_ONLY_THE_LAST_REASONING, name))
    rewrites_at_question = any(
        re.fullmatch(pattern, name)
        for pattern in (DROP_REASONING_AT_A_QUESTION, MOVE_TOOLS_TO_THE_LAST_QUESTION)
    )
    for agent in (claude_code, codex):
        prompts = []
        for messages in itertools.accumulate(agent(words)):
            prompts.append(text(tokenizer, *messages, tools=[READ]))
            assert_nothing_is_lost(name, messages, prompts[-1])
            assert prompts[-1].count(READ.description) == 1
        extended = [extends(later, earlier) for earlier, later in itertools.pairwise(prompts)]
        assert extended == [True, not rewrites_steps, not rewrites_at_question]

    for messages in irregular_histories(words):
        prompt = text(tokenizer, *messages, tools=ODD_TOOLS)
        assert_nothing_is_lost(name, messages, prompt)
        for shown in (*(odd.name for odd in ODD_TOOLS), *ODD_PARAMETERS["properties"]):
            assert shown in prompt
