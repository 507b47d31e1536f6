"""vLLM's and SGLang's fields on real workers, whose model is random."""

import json
import re
import shutil

import openai
import pytest
import torch
import transformers

from tests.cluster.requests.test_costly_grammars import doubling
from tests.models import random_prompt
from tests.router.tool_formats import TOOLS, teach_format

PROMPT = random_prompt(0, 40)
SAMPLED = {"temperature": 1, "seed": 1, "ignore_eos": False}
SUMS = """
root ::= "=" sum ";"
sum  ::= term | "(" sum "+" term ")"  # recursive
term ::= [0-9] | "\\u00e9"
"""


def test_sampled_outputs_match_their_constraints(make_rig):
    rig = make_rig()

    def matching(regex):
        return lambda text: re.fullmatch(regex, text)

    def is_sum(text):
        is_balanced = text.count("(") == text.count(")")
        return is_balanced and re.fullmatch(r"=\(*[0-9é](\+[0-9é]\))*;", text)

    schema = json.dumps({"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3})
    for fields, holds in [
        ({"regex": r"^\d{3}/[a-c]é?$"}, matching("[0-9]{3}/[a-c]é?")),
        ({"guided_choice": ["a.b", "a", 'say "hi"']}, {"a.b", "a", 'say "hi"'}.__contains__),
        ({"structured_outputs": {"json": schema}}, lambda text: set(json.loads(text)) <= {1, 2}),
        ({"ebnf": SUMS}, is_sum),
        ({"guided_grammar": 'start: PET "!"\nPET: "cat" | "dog"'}, matching("(cat|dog)!")),
    ]:
        messages = [{"role": "user", "content": "Hi"}]
        chat = rig.client.chat.completions.create(
            model=rig.model, messages=messages, n=6, max_tokens=99, extra_body=SAMPLED | fields
        )
        texts = [choice.message.content for choice in chat.choices]
        texts += [choice.text for choice in rig.create(PROMPT, 99, n=6, **SAMPLED | fields).choices]
        assert len(set(texts)) > 1 and all(map(holds, texts)), texts


def test_a_constraint_follows_limited_reasoning_and_stands_beside_tools(
    make_rig, tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model("llama3"), tmp_path / "model")
    teach_format(folder, "qwen")
    rig = make_rig(folder=folder, prefill=0)
    asked = {"model": rig.model, "messages": [{"role": "user", "content": "Hi"}], "n": 8}
    thinking = {"chat_template_kwargs": {"begin_thinking": True}, "thinking_token_budget": 6}
    for fields in ({"regex": "^(yes|no)$"}, {"ebnf": 'root ::= "yes" | "no"'}):
        reply = rig.client.chat.completions.create(
            **asked, tools=TOOLS, max_tokens=150, extra_body=SAMPLED | thinking | fields
        )
        messages = [choice.message for choice in reply.choices]
        answers = {message.content for message in messages if not message.tool_calls}
        assert answers and answers <= {"yes", "no"}
        assert any(getattr(message, "reasoning", "") for message in messages)
        assert 8 < reply.usage.completion_tokens_details.reasoning_tokens <= 8 * (6 + 3)


def test_a_constraint_that_is_wrong_or_too_costly_harms_no_worker(make_rig):
    rig = make_rig(prefill=0)
    for fields, cause in [
        ({"regex": "a)(b"}, "unopened group"),
        ({"ebnf": "root ::= root"}, "no text satisfies it"),
        ({"ebnf": f"start: %json {json.dumps(doubling(18))}"}, "1 s or 128 MiB"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as refusal:
            rig.complete(PROMPT, 5, **SAMPLED | fields)
        assert refusal.value.param == next(iter(fields))
        assert "schema" not in refusal.value.message
    # Written out ahead, what it forces would fill the memory.
    assert set(rig.complete(PROMPT, 5, regex="((a{1000}){1000}){1000}").text) == {"a"}
    rig.assert_drained(PROMPT)


@pytest.mark.usefixtures("either_device")
def test_prompt_logprobs_are_transformers(make_rig):
    rig = make_rig(chunk_tokens=16)
    model = transformers.AutoModelForCausalLM.from_pretrained(rig.folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    rig.checked(PROMPT, 1)  # so that it is cached

    reply = rig.create(PROMPT, 2, prompt_logprobs=3)

    first, *scored = reply.choices[0].prompt_logprobs
    assert first is None and reply.kvrelay["prefill_worker"] == "prefill-0"
    for token_id, entries, logprobs in zip(PROMPT[1:], scored, expected[:-1], strict=True):
        best = logprobs.topk(3).indices.tolist()
        assert list(map(int, entries)) == list(dict.fromkeys([token_id, *best]))
        assert [entries[str(id_)]["rank"] for id_ in best] == [1, 2, 3]
        for id_, entry in entries.items():
            assert entry["logprob"] == pytest.approx(float(logprobs[int(id_)]), abs=1e-3)
        own, rank = logprobs[token_id], entries[str(token_id)]["rank"]
        assert (logprobs > own + 1e-4).sum() < rank <= (logprobs >= own - 1e-4).sum()
