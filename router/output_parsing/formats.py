"""How each family of models writes tool calls and reasoning, as data for parser and grammar.

Markers are spelled as the family's chat template writes them, and the grammar keeps to that. The
parser lets white space and quotes vary. In a marker, `$name` stands for the tool's name, `$key` for
an argument's, `$index` and `$id` for the call's number and id, `$type` for an argument's JSON type
and `$is_string` for whether that is a string.
"""

# transformers' response templates do not serve: few checkpoints have one, they give a call's
# arguments only once it has ended, and a grammar cannot be derived from their patterns.

import json
from collections.abc import Iterable, Mapping
from string import Template
from typing import NamedTuple

FENCE = "```"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call
START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
PROBE_ID = "123456789"


class ObjectSyntax(NamedTuple):
    """Arguments as a JSON object, or as something like one."""

    open: str = "{"
    close: str = "}"
    key: str = '"$key": '
    separator: str = ", "
    quote: str = '"'  # between any other than JSON's, a string is written as it is
    sorts_keys: bool = False


class TagSyntax(NamedTuple):
    """Each argument between markers: a string as it is, and any other value as JSON."""

    start: str
    end: str
    nests: bool = False  # objects are written like arguments, and lists with the key "item"
    cdata: bool = False  # a string may be in a CDATA section
    other_starts: tuple[str, ...] = ()  # that models write, though their template does not

    @property
    def starts(self) -> tuple[str, ...]:
        return self.start, *self.other_starts


JSON = ObjectSyntax()


class CallFormat(NamedTuple):
    """A turn's calls are `calls_start`, the calls with `separator` between them, and `calls_end`.

    A call is `call_start`, its arguments and `call_end`.
    """

    name: str
    calls_start: str = ""
    call_start: str = '{"name": "$name", "arguments": '
    arguments: ObjectSyntax | TagSyntax = JSON
    call_end: str = "}"
    separator: str | None = None  # None: the template takes one call a turn
    calls_end: str = ""
    other_call_starts: tuple[str, ...] = ()  # that models write, though their template does not
    call_id: str = ""  # the form that the model expects of ids in its history, if any
    evidence: str = ""  # what its template also has, where the markers alone prove too little

    @property
    def call_starts(self) -> tuple[str, ...]:
        return self.call_start, *self.other_call_starts

    @property
    def is_json_call(self) -> bool:
        """Whether a call is one object, with the name and the arguments."""
        return self.call_start.startswith("{")

    @property
    def is_call_start_an_opener(self) -> bool:
        """Models leave out `calls_start`, which does no harm where a call has a marker too."""
        return self.call_start.startswith(("<", "[", "]"))

    @property
    def openers(self) -> tuple[str, ...]:
        """What ends text and begins calls."""
        own = self.call_start.partition("$")[0].removesuffix('"') * self.is_call_start_an_opener
        return tuple(filter(None, (self.calls_start.strip(), own)))

    @property
    def closers(self) -> tuple[str, ...]:
        """`call_end` and `calls_end`, where they are markers. A code fence is always optional."""
        call_end = "" if self.is_json_call else self.call_end.replace(FENCE, "")
        return tuple(filter(None, (call_end.strip(), self.calls_end.strip())))

    def unmarked_leads(self, names: Iterable[str]) -> list[str]:
        """What tells a call from text under a grammar, in a format that has no opener."""
        befores = [start.partition("$name")[0] for start in self.call_starts]
        return [f'{before}{name}",' for name in names for before in befores]

    def written(self, name: str, arguments: Mapping[str, object]) -> str:
        """One call, as an example. Its arguments must be flat."""
        fields = {"name": name, "index": int(isinstance(self.arguments, TagSyntax)), "id": PROBE_ID}
        start = Template(self.calls_start + self.call_start).substitute(fields)
        return (
            start + _written_arguments(self.arguments, arguments) + self.call_end + self.calls_end
        )


def _written_arguments(syntax: ObjectSyntax | TagSyntax, arguments: Mapping[str, object]) -> str:
    members = []
    for key, value in arguments.items():
        kind = "string" if isinstance(value, str) else "number"
        text = json.dumps(value)
        if isinstance(syntax, TagSyntax):
            member = syntax.start + "$text" + syntax.end
            text = value if isinstance(value, str) else text
        else:
            member = syntax.key + "$text"
            text = f"{syntax.quote}{text[1:-1]}{syntax.quote}" if isinstance(value, str) else text
        members.append(Template(member).substitute(argument_fields(key, kind), text=text))
    if isinstance(syntax, TagSyntax):
        return "".join(members)
    return syntax.open + syntax.separator.join(members) + syntax.close


def argument_fields(key: str, json_type: str) -> dict[str, str]:
    return {"key": key, "type": json_type, "is_string": json.dumps(json_type == "string")}


def _dsml(name: str, calls: str, space: str = "") -> CallFormat:
    tag = f"｜DSML｜{space}"
    return CallFormat(
        name,
        calls_start=f"<{tag}{calls}>\n",
        call_start=f'<{tag}invoke name="$name">\n',
        arguments=TagSyntax(
            f'<{tag}parameter name="$key" string="$is_string">',
            f"</{tag}parameter>\n",
            other_starts=(f'<{tag}parameter name="$key">',),
        ),
        call_end=f"</{tag}invoke>\n",
        separator="",
        calls_end=f"</{tag}{calls}>",
    )


HERMES = CallFormat(
    "hermes",
    calls_start="<tool_call>\n",
    separator="\n</tool_call>\n<tool_call>\n",
    calls_end="\n</tool_call>",
)
# For a template that has no format, or none of these.
BUILT_IN = HERMES._replace(name="built-in")
# Its calls are messages, which harmony.py reads.
HARMONY = CallFormat(
    "harmony",
    calls_start=CHANNEL,
    call_start=f"commentary to=functions.$name {CONSTRAIN}json{MESSAGE}",
    call_end="",
)
_GLM_ARGUMENTS = TagSyntax(
    "<arg_key>$key</arg_key><arg_value>", "</arg_value>", other_starts=("<arg_key>$key</arg_key>",)
)
_GLM = CallFormat(
    "glm-4.7",
    calls_start="<tool_call>",
    call_start="$name",
    arguments=_GLM_ARGUMENTS,
    call_end="",
    separator="</tool_call><tool_call>",
    calls_end="</tool_call>",
)
_DEEPSEEK = CallFormat(
    "deepseek-v3.1",
    calls_start="<｜tool▁calls▁begin｜>",
    call_start="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    call_end="<｜tool▁call▁end｜>",
    separator="",
    calls_end="<｜tool▁calls▁end｜>",
)
_MISTRAL = CallFormat(
    "mistral",
    call_start="[TOOL_CALLS]$name[ARGS]",
    call_end="",
    separator="",
    other_call_starts=("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]", "[TOOL_CALLS]$name"),
)
_MISTRAL_LIST = CallFormat("mistral-nemo", "[TOOL_CALLS][", separator=", ", calls_end="]")
_PYTHON = ObjectSyntax("(", ")", "$key=")
_M3 = "]<]minimax[>["

CALL_FORMATS = (
    HERMES,
    HERMES._replace(
        name="qwen3-coder",
        call_start="<function=$name>\n",
        arguments=TagSyntax(
            "<parameter=$key>\n",
            "\n</parameter>\n",
            other_starts=('<parameter="$key">', '<parameter name="$key">'),
        ),
        call_end="</function>",
    ),
    CallFormat(
        "llama3",
        call_start='{"name": "$name", "parameters": ',
        other_call_starts=('{"type": "function", "name": "$name", "parameters": ',),
        evidence="<|end_header_id|>",
    ),
    _GLM,
    _GLM._replace(
        name="glm-4.5",
        call_start="$name\n",
        arguments=_GLM_ARGUMENTS._replace(
            start="<arg_key>$key</arg_key>\n<arg_value>", end="</arg_value>\n"
        ),
        separator="</tool_call>\n<tool_call>",
    ),
    _DEEPSEEK,
    _DEEPSEEK._replace(
        name="deepseek-v3",
        call_start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
        call_end="\n```<｜tool▁call▁end｜>",
        separator="\n",
        other_call_starts=(_DEEPSEEK.call_start,),
    ),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    _dsml("deepseek-v4.1", "calls", space=" "),
    CallFormat(
        "gemma4",
        call_start="<|tool_call>call:$name",
        arguments=ObjectSyntax(key="$key:", separator=",", quote='<|"|>', sorts_keys=True),
        call_end="<tool_call|>",
        separator="",
    ),
    CallFormat("nemotron-v2", "<TOOLCALL>[", separator=", ", calls_end="]</TOOLCALL>"),
    _MISTRAL,
    _MISTRAL._replace(
        name="mistral-v11",
        call_start=_MISTRAL.other_call_starts[0],
        other_call_starts=(_MISTRAL.call_start, "[TOOL_CALLS]$name"),
    ),
    _MISTRAL_LIST,
    _MISTRAL_LIST._replace(name="mistral-v3", calls_start="[TOOL_CALLS] ["),
    CallFormat(
        "kimi-k2",
        calls_start="<|tool_calls_section_begin|>",
        call_start="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
        call_end="<|tool_call_end|>",
        separator="",
        calls_end="<|tool_calls_section_end|>",
        other_call_starts=(
            "<|tool_call_begin|>$name:$index<|tool_call_argument_begin|>",
            "<|tool_call_begin|>$name<|tool_call_argument_begin|>",
        ),
        call_id="functions.$name:$index",
    ),
    CallFormat(
        "kimi-k3",
        calls_start="<|open|>tools<|sep|>",
        call_start='<|open|>call tool="$name" index="$index"<|sep|>',
        arguments=TagSyntax(
            '<|open|>argument key="$key" type="$type"<|sep|>', "<|close|>argument<|sep|>"
        ),
        call_end="<|close|>call<|sep|>",
        separator="",
        calls_end="<|close|>tools<|sep|>",
    ),
    CallFormat(
        "minimax-m2",
        calls_start="<minimax:tool_call>\n",
        call_start='<invoke name="$name">\n',
        arguments=TagSyntax('<parameter name="$key">', "</parameter>\n"),
        call_end="</invoke>\n",
        separator="",
        calls_end="</minimax:tool_call>",
    ),
    CallFormat(
        "minimax-m3",
        calls_start=f"{_M3}<tool_call>\n",
        call_start=f'{_M3}<invoke name="$name">',
        arguments=TagSyntax(f"{_M3}<$key>", f"{_M3}</$key>", nests=True),
        call_end=f"{_M3}</invoke>\n",
        separator="",
        calls_end=f"{_M3}</tool_call>",
    ),
    CallFormat(
        "minicpm5",
        call_start='<function name="$name">',
        arguments=TagSyntax('<param name="$key">', "</param>", cdata=True),
        call_end="</function>",
        separator="\n",
    ),
    CallFormat("lfm2", "<|tool_call_start|>[", "$name", _PYTHON, "", ", ", "]<|tool_call_end|>"),
    CallFormat("olmo3", "<function_calls>", "$name", _PYTHON, "", "\n", "</function_calls>"),
)


class ReasoningFormat(NamedTuple):
    start: str
    end: str
    # Where the answer has markers of its own: around its text, and after its calls.
    text_start: str = ""
    text_end: str = ""
    turn_end: str = ""


REASONING_FORMATS = (
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "<|open|>response<|sep|>",
        "<|close|>response<|sep|>",
        "<|close|>message<|sep|>",
    ),
)
