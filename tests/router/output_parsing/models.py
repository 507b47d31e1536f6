"""Runs the parser and the grammar of a chat without a router."""

import functools
import json
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from router.api.fields import validated
from router.openai.messages import Conversation
from router.output_parsing.parser import ParserOptions
from router.output_parsing.plan import plan_output
from router.text.prompt import chat_prompt
from tests.router.templates import PUBLISHED, published, tokenizer_for

HI = {"role": "user", "content": "Hi"}


def _template(calls_start, call, calls_end, argument="", opening="<think></think>"):
    """For a family whose published template `trl` lacks."""
    arguments = f"{{% for k, v in f.arguments.items() %}}{argument}{{% endfor %}}"
    call = call.replace("ARGUMENTS", arguments if argument else "{{ f.arguments | tojson }}")
    return (
        "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}<|body|>"
        f"{{% if m.role == 'assistant' %}}{opening.replace('><', '>{{ m.reasoning_content }}<', 1)}"
        "{% endif %}{{ m.content }}{% if m.tool_calls %}"
        f"{calls_start}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        f"{calls_end}{{% endif %}}<|stop|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant<|body|>{% endif %}"
    )


def _dsml(calls):
    start = '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
    return _template(
        f"<｜DSML｜{calls}>\n",
        '<｜DSML｜invoke name="{{ f.name }}">\nARGUMENTS</｜DSML｜invoke>\n',
        f"</｜DSML｜{calls}>",
        f"{start}{_VALUE}</｜DSML｜parameter>\n",
    )


_VALUE = "{{ v if v is string else v | tojson }}"
_M3 = "]<]minimax[>["
UNPUBLISHED = {
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "nemotron-v2": _template(
        "<TOOLCALL>[",
        '{{ ", " if not loop.first }}{"name": "{{ f.name }}", "arguments": ARGUMENTS}',
        "]</TOOLCALL>",
    ),
    "mistral-v11": _template(
        "", "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id[:9] }}[ARGS]ARGUMENTS", "", opening=""
    ),
    "kimi-k2": _template(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    "kimi-k3": _template(
        "<|close|>response<|sep|><|open|>tools<|sep|>",
        '<|open|>call tool="{{ f.name }}" index="{{ loop.index }}"<|sep|>ARGUMENTS'
        "<|close|>call<|sep|>",
        "<|close|>tools<|sep|><|close|>message<|sep|>",
        '<|open|>argument key="{{ k }}" type="{{ "string" if v is string else "number" }}"<|sep|>'
        f"{_VALUE}<|close|>argument<|sep|>",
        opening="<|open|>think<|sep|><|close|>think<|sep|><|open|>response<|sep|>",
    ),
    "minimax-m2": _template(
        "<minimax:tool_call>\n",
        '<invoke name="{{ f.name }}">\nARGUMENTS</invoke>\n',
        "</minimax:tool_call>",
        f'<parameter name="{{{{ k }}}}">{_VALUE}</parameter>\n',
    ),
    "minimax-m3": _template(
        f"{_M3}<tool_call>\n",
        f'{_M3}<invoke name="{{{{ f.name }}}}">ARGUMENTS{_M3}</invoke>\n',
        f"{_M3}</tool_call>",
        f"{_M3}<{{{{ k }}}}>{_VALUE}{_M3}</{{{{ k }}}}>",
        opening="<mm:think></mm:think>",
    ),
}


def function(name, properties=None, strict=False, **keywords):
    parameters = {"type": "object", "properties": properties or {}} | keywords
    described = {"name": name, "description": "?", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": described}


class Reply(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: list = []  # noqa: RUF012  # names and arguments: parsed if the call is whole


def reply_of(segments):
    calls = []
    for kind, text in segments:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        elif kind == "call_end":
            calls[-1][1] = json.loads(calls[-1][1])
            assert isinstance(calls[-1][1], dict)
    texts = ("".join(text for own, text in segments if own == kind) for kind in Reply._fields[:2])
    return Reply(*texts, list(map(tuple, calls)))


@functools.cache
def _vocabulary(tokenizer):
    return LLTokenizer((tokenizer.folder / "tokenizer.json").read_text(), eos_token=2)


class Turn:
    """One request to the model that has this template."""

    def __init__(self, template, tools=(), messages=(HI,), budget_tokens=None, **fields):
        self.again = functools.partial(Turn, template, tools, **fields)
        is_named = template in PUBLISHED
        source = None if is_named else UNPUBLISHED.get(template, template)
        self.tokenizer = published(template) if is_named else tokenizer_for(source)
        body = validated(Conversation, {"messages": list(messages), "tools": list(tools)} | fields)
        self.chat = body.to_chat()._replace(thinking_budget_tokens=budget_tokens)
        prompt = chat_prompt(self.chat, self.tokenizer, 1 << 17)
        self.prompt_text = self.tokenizer.beginning(prompt)
        self.plan = plan_output(self.chat, prompt, self.tokenizer)

    def encode(self, text):
        return self.tokenizer.backend.encode(text, add_special_tokens=False).ids

    def segments(self, output, streams, is_cut=False):
        self.parser = parser = self.plan.new_parser(ParserOptions(streams))
        token_ids = self.encode(output) if isinstance(output, str) else output
        return [*(each for i in token_ids for each in parser.add(i)), *parser.rest(is_cut)]

    def streamed(self, output, is_cut=False):
        return reply_of(self.segments(output, True, is_cut))

    def whole(self, output, is_cut=False):
        return reply_of(self.segments(output, False, is_cut))

    def reply(self, output):
        whole = self.whole(output)
        assert whole == self.streamed(output)
        return whole

    def matcher(self):
        matcher = LLMatcher(_vocabulary(self.tokenizer), self.plan.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def admits(self, output):
        matcher = self.matcher()
        return matcher.consume_tokens(self.encode(output)) and matcher.is_accepting()
