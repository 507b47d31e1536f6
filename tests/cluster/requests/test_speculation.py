"""Speculation saves steps and changes no reply. cache/test_exactness.py adds tiers and failures."""

from dataclasses import replace

import pytest

from tests.cluster.drafts import Oracle, make_drafts_free, speculated
from tests.cluster.like_a_gpu import LateRunner, act_like_a_gpu
from tests.cluster.requests.test_logits_processors import ALL
from tests.cluster.requests.test_steered_steps import DEAR_LATER, MIXED
from tests.cluster.requests.test_structured import DIGIT, held_to, record
from tests.models import random_prompt

PROMPT = random_prompt(0, 21)
ON = {"speculation": "ngram"}


def seen(reply):
    return (
        reply.token_ids,
        reply.logprobs,
        reply.text,
        reply.finish_reason,
        reply.usage.total_tokens,
    )


@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_every_kind_of_request_gets_the_reply_that_it_gets_without(
    make_rig, threads, monkeypatch, like_a_gpu
):
    off = make_rig()
    plain = off.checked(PROMPT, 60)
    kinds = [*MIXED, {"temperature": 1, "seed": 2, "top_p": 0.9, **ALL}]
    kinds += [{"stop": [plain.text[30:33]]}, {"stop_token_ids": [plain.token_ids[40]]}]
    expected = [off.complete(PROMPT, 60, **options) for options in kinds]
    assert [reply.finish_reason for reply in expected[-2:]] == ["stop", "stop"]
    assert speculated(off) == [0, 0]

    oracle = Oracle(monkeypatch, most_tokens=(3, 9, 31))
    for reply in expected:
        oracle.learn(reply)
    if like_a_gpu:
        act_like_a_gpu(monkeypatch)
    rig = make_rig(**ON)
    for options, reply in zip(kinds, expected, strict=True):
        accepted, _ = speculated(rig)
        assert seen(rig.complete(PROMPT, 60, stream=True, **options)) == seen(reply)
        assert speculated(rig)[0] > accepted
    together = threads.map(lambda options: rig.complete(PROMPT, 60, **options), kinds)
    assert list(map(seen, together)) == list(map(seen, expected))
    assert speculated(rig)[1] > 0


@pytest.mark.usefixtures("either_device")
def test_forced_tokens_and_repeats_take_few_steps(make_rig, monkeypatch):
    make_drafts_free(monkeypatch)
    rig, off = make_rig(prefill=0, **ON), make_rig(prefill=0)
    forced = held_to(record(abcdefghijklmnopqrstuvwxyz=DIGIT, ZYXWVUTSRQPONMLKJIHGFEDCBA=DIGIT))
    for options in (forced, {"logit_bias": {"7": 100}}):
        (accepted, _), steps = speculated(rig), rig.metric("steps_total")
        reply = rig.complete(PROMPT, 100, **options)
        assert seen(reply) == seen(off.complete(PROMPT, 100, **options))
        assert speculated(rig)[0] - accepted > len(reply.token_ids) / 2 > 30
        assert rig.metric("steps_total") - steps < len(reply.token_ids) / 2


def test_a_wrong_guess_at_a_dear_part_of_a_grammar_costs_only_drafts(make_rig, monkeypatch):
    options = held_to({"anyOf": [DEAR_LATER, {"type": "string", "pattern": "^[0-9]{40}$"}]})
    off = make_rig(prefill=0)
    quote, y, *_ = off.complete(PROMPT, 2, **held_to({"const": "y"})).token_ids
    options["logit_bias"] = {str(y): -100, str(y + 1): -100}
    expected = off.complete(PROMPT, 60, **options)
    monkeypatch.setattr("engine.sampling.grammar_lookahead._DRAFT_MASKS_S", 60)
    oracle = Oracle(monkeypatch, wrong_share=0, most_tokens=(31,))
    oracle.learn(replace(expected, token_ids=[quote, *[y] * 31]))
    rig = make_rig(prefill=0, **ON)
    assert seen(rig.complete(PROMPT, 60, **options)) == seen(expected)
    assert speculated(rig)[1] > 15


def test_steps_without_drafts_still_overlap_on_a_gpu(make_rig, monkeypatch):
    Oracle(monkeypatch)  # which knows no answer
    act_like_a_gpu(monkeypatch)
    make_rig(prefill=0, **ON).checked(PROMPT, 30)
    assert LateRunner.rows_planned_ahead == 29


@pytest.mark.parametrize("family", ["gemma3", "qwen3-next"])
def test_the_next_turn_of_a_hybrid_model_finds_the_whole_answer(make_rig, monkeypatch, family):
    first = make_rig(family, prefill=0).complete(PROMPT, 70)
    Oracle(monkeypatch, wrong_share=0.9, most_tokens=(31,)).learn(first)
    rig = make_rig(family, prefill=0, **ON)
    assert seen(rig.complete(PROMPT, 70)) == seen(first)
    assert min(speculated(rig)) > 0
    assert rig.checked([*PROMPT, *first.token_ids, 5], 3).cached_tokens == 80
