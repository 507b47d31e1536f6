"""Finds out which histories a chat template shows, by having it write some."""

import functools
import re
from collections.abc import Sequence
from string import Template
from typing import Literal, NamedTuple

from router.api.json_body import Json
from router.output_parsing.detection import detect_call_format
from router.output_parsing.formats import BUILT_IN, HARMONY, CallFormat
from router.text.tokenizer import Tokenizer

# Where a template can show the text that an assistant wrote before its calls.
TextPlace = Literal["content", "own_message", "reasoning"]


class RoleRules(NamedTuple):
    """The defaults leave a history as it is."""

    shows_system: bool = True
    # The roles after which a system message stays in place, and changes nothing before it.
    system_follows: frozenset[str] = frozenset({"system", "user", "assistant", "tool"})
    later_system_needs_first: bool = False  # or it takes the place of a default system prompt
    merged_roles: frozenset[str] = frozenset()  # that may not speak twice in a row
    takes_empty_answer: bool = True
    takes_reasoning_alone: bool = True
    takes_user_after_result: bool = True
    needs_user: bool = False
    takes_answer_first: bool = True
    takes_answer_after_system: bool = True


class CallRules(NamedTuple):
    """The defaults are those of BUILT_IN, whose calls and results the template gets as text."""

    reads_text_arguments: bool = False
    reads_parsed_arguments: bool = False
    reads_results: bool = False
    takes_stray_result: bool = False
    takes_unanswered_call: bool = True
    matches_results_by_id: bool = False
    needs_result_name: bool = False
    needs_short_ids: bool = False
    text_place: TextPlace = "content"


class TemplateFormat(NamedTuple):
    call_format: CallFormat
    lists_tools: bool
    reads_developer: bool
    needs_content_parts: bool
    needs_thinking_part: bool  # it reads reasoning from the content, and from no field
    roles: RoleRules
    calls: CallRules


# Each text is a word that no template has of its own.
_SYSTEM, _LATER_SYSTEM = ({"role": "system", "content": f"probe_system_{i}"} for i in "ab")
_USER, _LATER_USER = ({"role": "user", "content": f"probe_user_{i}"} for i in "ab")
_ANSWER, _LATER_ANSWER = ({"role": "assistant", "content": f"probe_answer_{i}"} for i in "ab")
_NAME, _DESCRIPTION, _ARGUMENT = "probe_name", "probe_description", "probe_argument"
_RESULT, _REASONING = "probe_result", "probe_reasoning"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "?"}}}
_FUNCTION = {"name": _NAME, "description": _DESCRIPTION, "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


@functools.lru_cache(maxsize=2)
def detect_format(tokenizer: Tokenizer, has_tools: bool) -> TemplateFormat:
    """Some templates show more histories when a chat has no tools."""
    probe = _TemplateProbe(tokenizer, has_tools)
    calls = CallRules() if probe.call_format is BUILT_IN else probe.call_rules()
    return TemplateFormat(
        call_format=probe.call_format,
        lists_tools=bool(probe.tools),
        reads_developer=probe.reads_developer,
        needs_content_parts=probe.needs_parts,
        needs_thinking_part=probe.needs_thinking_part(),
        roles=probe.role_rules(calls),
        calls=calls,
    )


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def thinking_part(text: str) -> Json:
    return {"type": "thinking", "thinking": text}


class _TemplateProbe:
    def __init__(self, tokenizer: Tokenizer, has_tools: bool) -> None:
        self._tokenizer = tokenizer
        self.call_format = detect_call_format(tokenizer)
        self.tools: list[Json] = []
        as_parts = _USER | {"content": [text_part(_USER["content"])]}
        as_text, in_parts = (tokenizer.try_template([user]) for user in (_USER, as_parts))
        self.needs_parts = _USER["content"] not in as_text and _USER["content"] in in_parts

        listing = tokenizer.try_template([_USER], _TOOLS) if has_tools else ""
        # SmolLM3's cannot write a call, but asks for those of the built-in format.
        asks = all(mark in listing for mark in ("<tool_call>", '{"name":', '"arguments":'))
        if _NAME in listing and (self.call_format is not BUILT_IN or asks):
            self.tools = _TOOLS
        is_named = re.search("""["']developer["']""", tokenizer.template_source)
        developer = _SYSTEM | {"role": "developer"}
        self.reads_developer = bool(is_named) and self._shows(developer, _USER)
        takes_parsed = _ARGUMENT in self._render(_USER, self._calling({"x": _ARGUMENT}))
        self._arguments = {"x": _ARGUMENT} if takes_parsed else f'{{"x": "{_ARGUMENT}"}}'
        self._takes_parsed = takes_parsed

    def call_rules(self) -> CallRules:
        call, result = self._calling(self._arguments), self._result()
        with_long_id = self._calling(self._arguments, ["a_long_call_id"])
        twice = self._calling(self._arguments, [self._id(0), self._id(1)])
        first, second = (self._result(i) for i in range(2))
        swapped = first | {"tool_call_id": self._id(1)}, second | {"tool_call_id": self._id(0)}

        def names(result: Json) -> bool:
            return _NAME in self._render(_USER, call, result).partition(_ARGUMENT)[2]

        return CallRules(
            reads_text_arguments=_ARGUMENT in self._render(_USER, self._calling(_ARGUMENT)),
            reads_parsed_arguments=self._takes_parsed,
            reads_results=self._shows(_USER, call, result | {"name": _NAME}),
            takes_stray_result=self._shows(_USER, result)
            and self._shows(_USER, _ANSWER, result, _LATER_ANSWER),
            takes_unanswered_call=self._shows(_USER, call, _LATER_USER),
            matches_results_by_id=self._render(_USER, twice, first, second)
            != self._render(_USER, twice, *swapped),
            needs_result_name=names(result | {"name": _NAME}) and not names(result),
            needs_short_ids=bool(self._render(_USER, call))
            and not self._render(_USER, with_long_id),
            text_place=self._text_place(call, result),
        )

    def _text_place(self, call: Json, result: Json) -> TextPlace:
        text, together = _ANSWER["content"], self._render(_USER, call | _ANSWER, result)
        if self.call_format is HARMONY:
            return "reasoning"  # its template has one place for either, and refuses both
        if text not in together.partition(_RESULT)[2]:
            return "content"
        # Gemma 4's puts it after the results, and ends the turn there without beginning another.
        apart = self._render(_USER, _ANSWER, call | {"reasoning": ""}, result)
        call_start = Template(self.call_format.calls_start + self.call_format.call_start)
        is_one_turn = text + call_start.safe_substitute(name=_NAME) in apart
        return "own_message" if is_one_turn else "reasoning"

    def role_rules(self, calls: CallRules) -> RoleRules:
        if not self._shows(_USER, _ANSWER, _LATER_USER):
            return RoleRules()  # it is not made for a history, or needs variables
        result = self._result() | {"name": _NAME}
        exchange = [self._calling(self._arguments), result] if calls.reads_results else [_ANSWER]
        before = {"user": [_USER], "assistant": [_USER, _ANSWER], "tool": [_USER, *exchange]}
        follows = {r for r, turns in before.items() if self._keeps_system_after(_SYSTEM, *turns)}
        both = _SYSTEM, _LATER_SYSTEM, _USER
        if self._shows(*both) and self._render(*both).count(_DESCRIPTION) <= 1:
            follows.add("system")
        repeats = {
            "user": [_USER, _LATER_USER],
            "assistant": [_USER, _ANSWER, _LATER_ANSWER, _LATER_USER],
        }
        empty = _ANSWER | {"content": ""}
        answers = [_ANSWER], exchange
        return RoleRules(
            shows_system=self._shows(_SYSTEM, _USER, _ANSWER, _LATER_USER),
            system_follows=frozenset(follows),
            later_system_needs_first=not self._keeps_system_after(_USER),
            merged_roles=frozenset(r for r, turns in repeats.items() if not self._shows(*turns)),
            takes_empty_answer=self._shows(_USER, empty, _LATER_USER),
            takes_reasoning_alone=self._shows(_USER, empty | {"reasoning": "?"}, _LATER_USER),
            takes_user_after_result=self._shows(_USER, *exchange, _LATER_USER),
            needs_user=not self._shows(_SYSTEM)
            or bool(self.tools and _NAME not in self._render(_SYSTEM)),
            takes_answer_first=all(self._shows(*turns, _USER) for turns in answers),
            takes_answer_after_system=all(self._shows(_SYSTEM, *turns, _USER) for turns in answers),
        )

    def needs_thinking_part(self) -> bool:
        in_field = _ANSWER | {"reasoning": _REASONING}
        in_part = _ANSWER | {"content": [thinking_part(_REASONING), text_part("?")]}
        written = self._render(_USER, in_part)
        # Some print any content that they do not know.
        is_read = _REASONING in written and not re.search("""["']thinking["']""", written)
        return is_read and _REASONING not in self._render(_USER, in_field)

    def _keeps_system_after(self, *history: Json) -> bool:
        # Qwen3's writes a last answer differently, whatever comes next.
        earlier = [*history, _LATER_USER] if history[-1] is _ANSWER else history
        written, last, _ = self._render(*earlier).rpartition(history[-1]["content"])
        for role in ["system", *["developer"] * self.reads_developer]:
            later = [*history, _LATER_SYSTEM | {"role": role}]
            text = self._render(*later)
            # Some list the tools again in every system message.
            if not text.startswith(written + last) or text.count(_DESCRIPTION) > 1:
                return False
            if not all(self._shows(*later, then) for then in (_LATER_USER, _LATER_ANSWER)):
                return False
        return True

    def _shows(self, *messages: Json) -> bool:
        """Whether it writes every text and call, in their order."""
        texts = (_ARGUMENT if "tool_calls" in m else m["content"] for m in messages)
        return bool(re.search(".*".join(filter(None, texts)), self._render(*messages), re.DOTALL))

    def _render(self, *messages: Json) -> str:
        if self.needs_parts:
            messages = tuple(m | {"content": [text_part(m["content"])]} for m in messages)
        return self._tokenizer.try_template(messages, self.tools, add_generation_prompt=True)

    def _id(self, index: int) -> str:
        form = self.call_format.call_id or "12345678$index"
        return Template(form).substitute(name=_NAME, index=index)

    def _calling(self, arguments: object, ids: Sequence[str] = ()) -> Json:
        function = {"name": _NAME, "arguments": arguments}
        calls = [{"id": i, "type": "function", "function": function} for i in ids or [self._id(0)]]
        return {"role": "assistant", "content": "", "reasoning": _REASONING, "tool_calls": calls}

    def _result(self, index: int = 0) -> Json:
        return {"role": "tool", "content": f"{_RESULT}_{index}", "tool_call_id": self._id(index)}
