"""What a chat template writes, its format's parser reads back and its grammar admits."""

import itertools
import json
import re

import pytest

from router.output_parsing.detection import detect_call_format
from router.output_parsing.formats import BUILT_IN, CALL_FORMATS, HARMONY
from router.output_parsing.parser import ParserOptions
from tests.router.output_parsing.models import HI, UNPUBLISHED, Reply, Turn, function, reply_of
from tests.router.templates import PUBLISHED
from wire.grammars import COSTLY

TYPES = {"code": "string", "count": "integer", "digits": "string", "flag": "boolean"}
STEP = {
    "type": "object",
    "properties": {"at": {"type": ["number", "null"]}, "do": {"type": "string"}},
}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()}
PROPERTIES["steps"] = {"type": "array", "items": STEP}
TOOLS = [function("edit", PROPERTIES, strict=True), function("now", additionalProperties=False)]
CODE = '\n  if (a < b && s == "é\\n") {}\n'
ARGUMENTS = {"code": CODE, "count": -1, "digits": "007", "flag": True}
ARGUMENTS["steps"] = [{"at": 0.5, "do": "it"}, {"at": None, "do": ""}]
# These templates write strings in quotes, and escape nothing.
LOSES_ESCAPES = {"lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"}
# Their turns are several messages, in a layout that kvrelay does not read.
HAVE_OWN_MESSAGES = ("inkling", "muse_")
_END_OF_TURN = re.compile(
    r"(\s*(</s>|</assistant>|<turn\|>|<end_of_\w+>|<\|(im_end|eo\w+|end|stop|call)\|>"
    r"|<｜end▁of▁sentence｜>|<\|END_\w+\|>|<\|start_header_id\|>assistant<\|end_header_id\|>"
    r"|<\|tool_response>))*\s*$"
)

# Each template by the start of its name. Any other has the built-in format.
FORMAT_BY_FAMILY = {
    **{"deepseekv3_v3": "built-in", "deepseekv3_v5": "deepseek-v3.1"},
    **{"deepseekv3_v6": "deepseek-v3.1", "deepseekv3": "deepseek-v3"},
    **{"deepseekv4_1": "deepseek-v4.1", "gemma4": "gemma4", "diffusion_gemma": "gemma4"},
    **{"glm4moe": "glm-4.5", "glm": "glm-4.7", "laguna_v3": "glm-4.7", "laguna_v4": "glm-4.7"},
    **{"laguna": "glm-4.5", "gptoss": "harmony", "lfm2_2_5": "lfm2", "lfm2_v2": "lfm2"},
    **{"llama3_1_v2": "built-in", "llama3_": "llama3", "minicpm5": "minicpm5"},
    **{"mistral_7b": "mistral-v3", "mistral_nemo": "mistral-nemo", "mistral_large": "mistral"},
    **{"mistral_medium": "mistral", "olmo3_instruct": "olmo3", "qwen2_5_vl": "built-in"},
    **dict.fromkeys(["lfm3", "minicpmv", "nemotron", "qwen3_coder"], "qwen3-coder"),
    **dict.fromkeys(["qwen3_5", "qwen3_6", "qwen3_8"], "qwen3-coder"),
    **dict.fromkeys(["qwen2_5", "qwen3"], "hermes"),
}


def output_of(turn, calls):
    """What the model writes after the prompt, if it writes as its template does."""
    written = [
        {"id": f"call0000{at}", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    answer = {"role": "assistant", "reasoning": "Hm.", "tool_calls": written}
    later = turn.again(messages=[HI, answer], add_generation_prompt=False)
    prompt, whole = (each.prompt_text.rpartition("Hi")[2] for each in (turn, later))
    whole = _END_OF_TURN.sub("", whole)
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    # The prompt opens reasoning that the template leaves out of a history.
    return "Hm.</think>" + whole.removeprefix(prompt.rpartition("<think>")[0]).removeprefix(
        "</think>"
    )


def in_chunks(turn, chunks):
    parser = turn.plan.new_parser(ParserOptions(streams_calls=True))
    return reply_of([*itertools.chain(*map(parser._advance, chunks)), *parser.rest(False)])


def check_round_trip(name, turn, checked):
    """A byte at a time, and then for each format in two chunks of every size."""
    call_format = detect_call_format(turn.tokenizer)
    arguments = ARGUMENTS | ({"code": "a < b"} if name in LOSES_ESCAPES else {})
    calls = [("edit", arguments), ("now", {})][: 1 if call_format.separator is None else 2]
    output = output_of(turn, calls)
    expected = Reply("", "Hm." * ("Hm." in output), calls)
    assert turn.reply(output) == expected, (name, output)
    if call_format in checked:
        return
    checked.add(call_format)
    for at in range(len(output)):
        assert in_chunks(turn, [output[:at], output[at:]]) == expected, (name, at)


def test_every_template_has_its_format_and_its_calls_come_back_at_every_chunking():
    checked = {HARMONY}  # whose markers are only ever whole tokens
    for name in [*PUBLISHED, *UNPUBLISHED]:
        turn = Turn(name, [function("edit", PROPERTIES), TOOLS[1]], reasoning_effort="high")
        call_format = detect_call_format(turn.tokenizer)
        family = next((each for each in FORMAT_BY_FAMILY if name.startswith(each)), None)
        expected = name if name in UNPUBLISHED else FORMAT_BY_FAMILY.get(family, "built-in")
        assert call_format.name == expected, name
        if not name.startswith(HAVE_OWN_MESSAGES):
            check_round_trip(name, turn, checked)
    assert checked == {*CALL_FORMATS, HARMONY, BUILT_IN}


# One template for each format that writes values as JSON does, as the grammar demands.
@pytest.mark.parametrize(
    "name",
    [
        *("smollm2", "qwen3", "qwen3_8", "llama3_1", "glm4moe", "glm5", "deepseekv3_v2"),
        *("deepseekv3_v5", "deepseekv4_1_flash", "gemma4_v10", "mistral_medium_3_5"),
        *("olmo3_instruct", *UNPUBLISHED),
    ],
)
def test_the_grammar_admits_a_templates_own_calls_and_no_wrong_argument(name):
    for choice in ("auto", "required"):
        turn = Turn(name, TOOLS, reasoning_effort="high", tool_choice=choice)
        count = 1 if detect_call_format(turn.tokenizer).separator is None else 2
        calls = [("edit", ARGUMENTS), ("edit", {"flag": False})][:count]
        output = output_of(turn, calls)
        assert turn.admits(output) and not turn.plan.grammar.endswith(COSTLY), output
        assert turn.reply(output).calls == calls
        for wrong in ({"count": "many"}, {"steps": [{"at": "noon"}]}):
            assert not turn.admits(output_of(turn, [("edit", wrong)])), json.dumps(wrong)
