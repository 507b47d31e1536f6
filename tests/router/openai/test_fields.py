"""vLLM's and SGLang's fields that both routes take."""

import threading

from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from router.api.truncation import Truncator
from router.openai.serializers import OpenAISerializer
from router.text.tokenizer import Tokenizer
from tests.router.rig import CHAT, END_TOKEN, TEXT, text_of
from wire import relay_pb2 as pb

CONTEXT_TOKENS = 2048


def text(rig, path, stream, **fields):
    choices, _ = rig.ask(path, stream, **fields)
    return "".join(map(text_of, choices))


def submitted(rig, path, **fields):
    seen = len(rig.decode.submits)
    reply = rig.post(path, **fields)
    assert reply.status_code == 200, reply.text
    return rig.decode.next_submit(seen)


def numbers(count):
    return " ".join(f"word {n}" for n in range(count))


def test_stops_and_special_tokens_are_shown_when_asked_for(shared_rig, reference, path, stream):
    shared_rig.decode.script = reference.encode("one<|im_start|> two three")
    kept, spelled = {"include_stop_str_in_output": True}, {"skip_special_tokens": False}
    two = {"stop_token_ids": reference.encode(" two")}
    for fields, expected in [
        (kept, "one two three"),
        (kept | {"stop": "o th"}, "one two th"),
        (kept | {"stop": ["two three", "hr"]}, "one two thr"),
        ({"no_stop_trim": True, "stop": "tw"}, "one tw"),
        (two, "one"),
        (kept | two, "one two"),
        (spelled, "one<|im_start|> two three"),
        (spelled | {"stop": "<|im_start|>"}, "one"),
        (spelled | kept, "one<|im_start|> two three<|im_end|>"),
        ({"min_new_tokens": 3, "stop": ["one", "three"]}, "one two "),
    ]:
        assert text(shared_rig, path, stream, **fields) == expected, fields


def test_an_echo_shows_what_the_model_was_given(shared_rig, reference):
    ids = reference.encode("a<|im_end|> b")
    assert text(shared_rig, TEXT, False, prompt=ids, echo=True, skip_special_tokens=False) == (
        "a<|im_end|> b"
    )
    assert text(shared_rig, TEXT, False, prompt="a b c", echo=True, truncate_prompt_tokens=2) == (
        " b c"
    )


def test_a_prompt_far_over_the_context_is_cut_as_transformers_tokens_would_be(
    shared_rig, reference
):
    def user(content):
        return [{"role": "user", "content": content}]

    def tokens_of(fields):
        if "prompt" in fields:
            prompt = fields["prompt"]
            return reference.encode(prompt) if isinstance(prompt, str) else prompt
        options = {"add_generation_prompt": True, "return_dict": False}
        return reference.apply_chat_template(fields["messages"], **options)

    turns = [
        {"role": ("user", "assistant")[n % 2], "content": f"{n}: {numbers(40)}"} for n in range(201)
    ]
    for path, fields in [
        (TEXT, {"prompt": "Short"}),
        (TEXT, {"prompt": numbers(5000)}),
        (TEXT, {"prompt": list(range(100, 9000))}),
        (CHAT, {"messages": user(numbers(5000))}),
        (CHAT, {"messages": [{"role": "system", "content": numbers(9)}, *turns]}),
    ]:
        whole = tokens_of(fields)
        for options, expected in [
            ({"truncate_prompt_tokens": 7}, whole[-7:]),
            ({"truncate_prompt_tokens": 900, "truncation_side": "right"}, whole[:900]),
            ({"truncate_prompt_tokens": -1, "max_tokens": 48}, whole[-2000:]),
        ]:
            assert list(submitted(shared_rig, path, **fields, **options).prompt) == expected
    counted = shared_rig.http.post("/tokenize", json=fields | {"truncate_prompt_tokens": 7})
    assert counted.json()["tokens"] == whole[-7:]

    huge = "word " * 1_000_000 + "end"
    for path, fields, ending, output_tokens in [
        (TEXT, {"prompt": huge}, "word end", 16),
        (CHAT, {"messages": user(huge)}, "word end<|im_end|>\n<|im_start|>assistant\n", 1),
        (CHAT, {"messages": user(huge[-5003:]) * 1000}, "<|im_start|>assistant\n", 1),
    ]:
        submit = submitted(shared_rig, path, **fields, truncate_prompt_tokens=-1)
        assert reference.decode(list(submit.prompt)).endswith(ending)
        assert len(submit.prompt) == CONTEXT_TOKENS - output_tokens
    too_many = shared_rig.post(TEXT, prompt=huge, truncate_prompt_tokens=10**30)
    assert too_many.json()["error"]["code"] == "context_length_exceeded"


def test_truncation_keeps_the_start_token(tokenizer_folder, tmp_path):
    reference = AutoTokenizer.from_pretrained(tokenizer_folder)
    reference.save_pretrained(tmp_path)
    tokenizer, (a, b, c) = Tokenizer(tmp_path), reference.encode("a b c")
    tokenizer.backend.post_processor = TemplateProcessing("S $A", special_tokens=[("S", 1)])
    assert Truncator(tokenizer, 3, keeps_end=True).prompt("a b c", True) == [1, b, c]
    assert Truncator(tokenizer, 3, keeps_end=False).prompt("a b c", True) == [1, a, b]
    assert Truncator(tokenizer, 1, keeps_end=True).prompt("a b c", True) == [c]


def test_prompt_logprobs_have_vllms_shape_and_their_own_count(
    shared_rig, reference, path, monkeypatch
):
    a, b, c, d = reference.encode("a b c d")
    tops = {"top_ids": [c, d, a], "top_logprobs": [-1, -2, -3]}
    scored = [pb.Token(id=b, logprob=-9, rank=70, **tops), pb.Token(id=d, logprob=-2, **tops)]
    shared_rig.decode.report = {"scored": scored * 300}
    threads, ranked = set(), OpenAISerializer._ranked

    def noting(*args):
        threads.add(threading.current_thread().name.partition("_")[0])
        return ranked(*args)

    def entry(token_id, logprob, rank):
        decoded = reference.decode([token_id])
        return {str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": decoded}}

    monkeypatch.setattr(OpenAISerializer, "_ranked", noting)
    three = {"logprobs": True, "top_logprobs": 3} if path == CHAT else {"logprobs": 3}
    reply = shared_rig.create(path, prompt_logprobs=1, n=2, **three).to_dict()
    expected = [entry(b, -9, 70) | entry(c, -1, 1), entry(d, -2, 2) | entry(c, -1, 1)]
    for holder in [reply] if path == CHAT else reply["choices"]:
        assert holder["prompt_logprobs"] == [None, *expected * 300]
    assert threads == {"serializer"}

    one = {"logprobs": True, "top_logprobs": 1} if path == CHAT else {"logprobs": 1}
    by_id = {"return_tokens_as_token_ids": True}
    logprobs = shared_rig.post(path, prompt_logprobs=3, **one, **by_id).json()["choices"][0]
    logprobs = logprobs["logprobs"]
    if path == CHAT:
        names = [top["token"] for top in logprobs["content"][0]["top_logprobs"]]
    else:
        names = list(logprobs["top_logprobs"][0])
    assert names == [f"token_id:{END_TOKEN}"]

    shared_rig.decode.script = [a] * 600
    reply = shared_rig.post(path, prompt_logprobs=0, max_tokens=600).json()
    assert reply["choices"][0]["logprobs"] is None
    assert reply["kvrelay"]["missed_tokens"]["prompt_logprobs"] == reply["usage"]["prompt_tokens"]


def test_a_field_that_would_change_the_reply_is_refused_unless_it_is_neutral(shared_rig, path):
    refused = {
        "lora_path": "adapter",
        "logits_processors": ["a.b"],
        "custom_logit_processor": '{"callable": "80"}',
        "stop_regex": "a+",
        "length_penalty": 2,
        "documents": [{"text": "a"}],
        "prompt_embeds": "AAAA",
        "input_ids": [5],
        "vllm_xargs": {"a": 1},
        "structural_tag": "{}",
        "repetition_detection": {"max_pattern_size": 3, "min_count": 2},
        "logprob_token_ids": [5],
        "return_hidden_states": "last",
        "watermarking": True,
    }
    if path == TEXT:
        refused |= {"thinking_token_budget": 5, "chat_template_kwargs": {"a": 1}, "top_logprobs": 1}
        refused |= {"continue_final_message": True, "thinking": {"type": "enabled"}}
    cases = [{name: value} for name, value in refused.items()]
    cases.append({"prompt_logprobs": 0, "stream": True})
    cases.append({"spaces_between_special_tokens": True, "skip_special_tokens": False})
    for fields in cases:
        error = shared_rig.post(path, **fields).json()["error"]
        assert (error["code"], error["param"]) == ("unsupported_parameter", next(iter(fields)))

    neutral = dict.fromkeys(refused) | {"length_penalty": 1.0, "vllm_xargs": {}, "stop_regex": []}
    neutral |= {"spaces_between_special_tokens": True, "return_hidden_states": False}
    neutral |= {"thinking_token_budget": -1, "truncation_side": "right", "stream_reasoning": True}
    plain, same = (submitted(shared_rig, path, seed=1, **fields) for fields in ({}, neutral))
    for field in ("prompt", "sampling", "steering", "max_tokens"):
        assert getattr(plain, field) == getattr(same, field)


def test_messages_that_are_never_cut_are_refused_before_all_are_encoded(shared_rig):
    messages = [{"role": "system", "content": "a b " * 4000}] * 900
    reply = shared_rig.post(CHAT, messages=messages, truncate_prompt_tokens=10)
    assert reply.status_code == 400 and "Before it is cut" in reply.text
