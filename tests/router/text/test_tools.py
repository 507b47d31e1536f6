"""Tool calls and reasoning, from scripted workers to the official client."""

import itertools
import json

import pytest

from router.api.bounds import MAX_TOOLS
from router.api.fields import validated
from router.openai.messages import Conversation
from router.output_parsing.parser import ParserOptions
from router.output_parsing.plan import plan_output
from router.text.prompt import chat_prompt
from router.text.tokenizer import Tokenizer
from tests.models import _byte_tokenizer
from tests.router.rig import CHAT, MODEL, Rig
from tests.router.tool_formats import FORMATS, TOOLS, allowed, named, teach_format
from wire.settings import Settings

HI = [{"role": "user", "content": "Hi"}]
OSLO = '{"city": "Tromsø", "unit": "C"}'
MARKERS = r'{"city": "</tool_call> \"}\\ <think>", "unit": 1e999}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def bare(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


def addressed(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


class Model:
    """A router for one format, whose worker writes what the test says."""

    def __init__(self, folder, name):
        _byte_tokenizer().save_pretrained(folder)
        self.reference = teach_format(folder, name)
        self.tokenizer = Tokenizer(folder)
        self.rig = Rig(Settings(MODEL, prefill=1, decode=1), self.tokenizer)
        self.rig.add_worker("prefill")
        self.rig.add_worker("decode")

    def encode(self, text):
        return self.reference.encode(text, add_special_tokens=False)

    @property
    def prompt(self):
        return self.reference.decode(self.rig.decode.submits[-1].prompt)

    def choices(self, output, messages=HI, **fields):
        """The unstreamed choice, and the one that the client rebuilds from a stream."""
        self.rig.decode.script = self.encode(output)
        api = self.rig.openai.chat.completions
        request = {"model": MODEL, "messages": messages, "extra_body": {"tools": TOOLS} | fields}
        whole = api.create(**request).choices[0]
        with api.stream(**request) as events:
            return whole, events.until_done().current_completion_snapshot.choices[0]

    def reply(self, output, **fields):
        whole, streamed = map(summary, self.choices(output, **fields))
        assert whole == streamed
        return whole

    def render(self, **fields):
        chat = validated(Conversation, {"messages": HI, "tools": TOOLS} | fields)
        prompt = chat_prompt(chat.to_chat(), self.tokenizer, 2048)
        return prompt, plan_output(chat.to_chat(), prompt, self.tokenizer)

    def parse(self, output, **fields):
        return parse(self.render(**fields), self.encode(output))


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return message.content or "", getattr(message, "reasoning", ""), calls, choice.finish_reason


def parse(rendered, token_ids):
    parser = rendered[1].new_parser(ParserOptions(streams_calls=False))
    segments = [*itertools.chain(*map(parser.add, token_ids)), *parser.rest(is_cut=False)]
    texts, thoughts, names, arguments = (
        [text for own, text in segments if own == kind]
        for kind in ("text", "reasoning", "call", "arguments")
    )
    return "".join(texts), "".join(thoughts), list(zip(names, arguments, strict=True))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    models = {name: Model(tmp_path_factory.mktemp(name), name) for name in FORMATS}
    yield models
    for model in models.values():
        model.rig.close()


@pytest.fixture(params=["qwen", "qwen-special", "qwen-spelled"])
def qwen(request, models):
    return models[request.param]


TWO_CALLS = {
    "qwen": f"<think>\nHm.\n</think>\n\n{tagged('now', '{}')}\n{tagged('weather', OSLO)}",
    "llama": f"<|python_tag|>{bare('now', '{}')}; {bare('weather', OSLO)}",
    "harmony": f"{ANALYSIS}{addressed('now', '{}')}<|end|><|start|>assistant"
    f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}",
}


@pytest.mark.parametrize("name", TWO_CALLS)
def test_two_calls_are_rebuilt_and_sent_back_with_their_results(models, name):
    model, prompts = models[name], set()
    reasoning = "" if name == "llama" else "Hm."
    for choice in model.choices(TWO_CALLS[name]):
        assert summary(choice) == ("", reasoning, [("now", "{}"), ("weather", OSLO)], "tool_calls")
        assert choice.message.content is None
        now, weather = choice.message.tool_calls
        assert now.id != weather.id
        results = [
            {"role": "tool", "tool_call_id": weather.id, "content": "RAIN"},
            {"role": "tool", "tool_call_id": now.id, "content": "NOON"},
        ]
        answer = "<|channel|>final<|message|>Wet." if name == "harmony" else "Wet."
        for message in (choice.message, choice.message.model_dump()):
            history = [*HI, message, *results]
            assert model.reply(answer, messages=history) == ("Wet.", "", [], "stop")
            prompts.add(model.prompt)
    (prompt,) = prompts
    in_order = ["{}", OSLO, "NOON", "RAIN"] if name == "qwen" else ["{}", "NOON", OSLO, "RAIN"]
    assert sorted(in_order, key=prompt.index) == in_order
    assert reasoning in prompt


def test_the_first_call_ends_a_reply_without_parallel_calls(models):
    reply = models["qwen"].reply(TWO_CALLS["qwen"], parallel_tool_calls=False)
    assert reply == ("", "Hm.", [("now", "{}")], "tool_calls")


def test_functions_get_their_call_in_the_older_form(models):
    functions = [tool["function"] for tool in TOOLS]
    for choice in models["qwen"].choices(TWO_CALLS["qwen"], tools=None, functions=functions):
        call = choice.message.function_call
        assert (call.name, call.arguments, choice.finish_reason) == ("now", "{}", "function_call")
        assert not choice.message.tool_calls


@pytest.mark.parametrize(("name", "write"), [("qwen", tagged), ("llama", bare)])
def test_a_call_cut_by_max_tokens_is_text_unless_a_stream_has_begun_it(models, name, write):
    model, output = models[name], write("weather", OSLO)
    kept = output[: output.index("ø")]
    fields = {"tools": TOOLS, "max_tokens": len(model.encode(kept))}
    model.rig.decode.script = model.encode(output)
    assert summary(model.rig.create(CHAT, **fields).choices[0]) == (kept, "", [], "length")
    choices = [chunk.choices[0] for chunk in model.rig.create(CHAT, stream=True, **fields)]
    arguments = (call.function.arguments for c in choices for call in c.delta.tool_calls or [])
    assert ("".join(arguments), choices[-1].finish_reason) == ('{"city": "Troms', "length")


BAD_CALLS = [
    ("unknown", "{}"),
    *(("now", text) for text in ("[]", '"[]"', "{x}", '{"a": NaN}', '{"a": "b}')),
]


def test_a_bad_call_is_text(models):
    for name, arguments in BAD_CALLS:
        for model, write in (("qwen", tagged), ("qwen-special", tagged), ("llama", bare)):
            output = f" {write(name, arguments)} "
            assert models[model].parse(output) == (output, "", [])
        text = f"to=functions.{name} {arguments}"
        assert models["harmony"].parse(addressed(name, arguments)) == (text, "", [])


def test_qwen_text_and_calls_mix(qwen):
    bad, now = tagged("now", '{"a": "b}'), tagged("now", "{}")
    for output, content in (
        (f"Sure.\n{now}\n", "Sure."),
        (
            f"a < b, so use <tool_call> here.\n{now}\nDone. ",
            "a < b, so use <tool_call> here.\nDone. ",
        ),
        (f"{bad}\n{now}", bad),
        ('<tool_call>{"name":"now"}</tool_call>', ""),
    ):
        assert qwen.parse(output) == (content, "", [("now", "{}")])


def test_markers_in_strings_are_text(models, qwen):
    assert qwen.parse(tagged("weather", MARKERS)) == ("", "", [("weather", MARKERS)])
    assert models["llama"].parse(bare("weather", MARKERS)) == ("", "", [("weather", MARKERS)])
    answer = json.dumps({"a": f"<think></think>{tagged('now', '{}')}"})
    assert qwen.parse(answer, response_format={"type": "json_object"}) == (answer, "", [])


def test_reasoning_begins_where_the_prompt_leaves_it(qwen):
    for output, kwargs, expected in (
        ("<think>\nA < b\n\nc\n</think>\n\nYes.\n", {}, ("Yes.\n", "A < b\n\nc")),
        ("<think>\nNoon </thi", {}, ("Noon </thi", "Noon </thi")),
        (" <thin air", {}, (" <thin air", "")),
        ("Hm.\n</think>\n\nYes.", {"begin_thinking": True}, ("Yes.", "Hm.")),
        ("Yes.", {"enable_thinking": False}, ("Yes.", "")),
    ):
        assert qwen.parse(output, tools=[], chat_template_kwargs=kwargs) == (*expected, [])


def test_llama_json_that_is_no_call_is_text(models):
    now = bare("now", "{}")
    for output in ('{"name": "now", "age": 3}', '{"name": ["now"]}', f"Write {now}", "{", "\n"):
        assert models["llama"].parse(output) == (output, "", [])
    typed = '{"type": "function", "name": "now", "arguments": {}} Done.'
    assert models["llama"].parse(typed) == (" Done.", "", [("now", "{}")])


def test_harmony_messages_go_by_their_headers(models):
    model, final = models["harmony"], "<|channel|>final<|message|>"
    assert model.reply(f"{ANALYSIS}{final}Yes.", tools=[]) == ("Yes.", "Hm.", [], "stop")
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    for output, expected in (
        (preamble + addressed("now", "{}"), ("Wait.", "", [("now", "{}")])),
        (f"{ANALYSIS}{ANALYSIS}{preamble}{final}Yes.", ("Wait.\nYes.", "Hm.\nHm.", [])),
        (f"{ANALYSIS}<|channel|>fin", ("Hm.", "Hm.", [])),
        ("<|channel|>commentary to=functions.no", (" commentary to=functions.no", "", [])),
        ("No header at all", ("No header at all", "", [])),
    ):
        assert model.parse(output) == expected
    spelled = [token_id for char in "a<|end|>b" for token_id in model.encode(char)]
    assert parse(model.render(), model.encode(final) + spelled) == ("a<|end|>b", "", [])


def test_tool_choice_limits_the_calls_and_leaves_the_prompt(models):
    model, output = models["qwen"], tagged("now", "{}")
    expected = model.reference.apply_chat_template(
        HI, tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    for choice, has_grammar, may_call_now in (
        ("none", False, False),
        ("auto", True, True),
        ("required", True, True),
        (named("now"), True, True),
        (allowed("auto", "weather"), True, False),
        (allowed("auto", "now"), False, True),
        (allowed("required", "now"), True, True),
    ):
        rendered = model.render(tool_choice=choice)
        assert (rendered[0], bool(rendered[1].grammar)) == (expected, has_grammar)
        parsed = ("", "", [("now", "{}")]) if may_call_now else (output, "", [])
        assert parse(rendered, model.encode(output)) == parsed


def test_developer_messages_and_effort_reach_the_template(models):
    messages = [{"role": "developer", "content": "A"}, *HI, {"role": "system", "content": "B"}]
    models["qwen"].reply("", messages=messages, tools=[])
    assert models["qwen"].prompt.startswith("<s>system\nA</s>")
    models["harmony"].reply("", messages=messages, reasoning_effort="high")
    assert "<|start|>developer<|message|>A<|end|>" in models["harmony"].prompt
    assert "Effort high" in models["harmony"].prompt


def history_with(arguments="{}", **fields):
    call = {"id": "a", "type": "function", "function": {"name": "now", "arguments": arguments}}
    return [*HI, {"role": "assistant", "tool_calls": [call]} | fields]


def test_what_clients_leave_empty_is_accepted(models):
    expected = models["harmony"].render(messages=history_with())[0]
    for content in (None, "", []):
        history = history_with("", content=content, refusal=None, annotations=[], reasoning="")
        assert models["harmony"].render(messages=history)[0] == expected
    both = history_with(content="Wait.", reasoning_content="Hm.")
    models["harmony"].reply("", messages=[*both, {"role": "tool", "content": []}])
    assert "Hm.\nWait." in models["harmony"].prompt


def test_a_bad_request_names_its_cause(models):
    def with_part(kind):
        return [{"role": "user", "content": [{"type": kind, kind: {}}]}]

    of_text = {"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}
    for field, value, cause in (
        ("tools", [{"type": "custom", "custom": {"name": "f"}}], "'function'"),
        ("tools", [named("f"), named("f")], "named 'f'"),
        *(("tools", [named(name)], "function.name") for name in ("", 'a"b', "f\n", "f" * 129)),
        ("tools", [named(f"f{i}") for i in range(MAX_TOOLS + 1)], str(MAX_TOOLS)),
        ("tools", [of_text], "'object'"),
        ("tool_choice", "any", "'required'"),
        ("tool_choice", {"type": "function"}, "field function"),
        ("tool_choice", named("other"), "'other'"),
        ("tool_choice", allowed("auto", "other"), "'other'"),
        ("tool_choice", allowed("required"), "no tools"),
        ("reasoning_effort", "great", "'medium'"),
        ("messages", history_with(role="user", content="Hi"), "tool_calls"),
        ("functions", [{"name": "f"}], "either"),
        *(("messages", with_part(kind), kind) for kind in ("image_url", "input_audio")),
    ):
        reply = models["qwen"].rig.post(CHAT, **{"tools": TOOLS, field: value})
        assert reply.status_code == 400, value
        error = reply.json()["error"]
        assert error["param"].startswith(field), error
        assert cause in error["message"], error
