"""On a GPU, a request whose draws depend on its last token still joins every step."""

import openai
import pytest

from engine.sampling.grammars import Grammars
from kvstore.cache_manager import CacheManager
from tests.cluster.like_a_gpu import LateRunner, act_like_a_gpu
from tests.cluster.requests.test_logits_processors import ALL
from tests.cluster.requests.test_structured import digits, held_to
from tests.models import TINY_END_TOKEN, random_prompt
from tests.observing import wait_until

PROMPTS = [random_prompt(seed, 8) for seed in range(3)]
ENDS = {"logit_bias": {str(TINY_END_TOKEN): 100}, "min_tokens": 25, "ignore_eos": False}
# Its first masks are easy.
DEAR_LATER = {"type": "string", "pattern": "^" + "[yz]" * 20 + "[a-z]?" * 1500 + "x$"}
MIXED = [
    {},
    ALL,
    ALL | ENDS,
    held_to(digits(11)),
    held_to(digits(11), repetition_penalty=1.3, top_p=0.9),
]


def answers(replies):
    return [(reply.token_ids, reply.logprobs, reply.finish_reason) for reply in replies]


@pytest.mark.parametrize("ranks", [1, 2])
def test_they_take_a_step_a_token_and_answer_as_on_a_cpu(make_rig, threads, monkeypatch, ranks):
    settings = {"prefill": 0, "decode_tp": ranks, "host_cache_tokens": 0}
    on_cpu = make_rig(**settings)
    expected = [on_cpu.complete(PROMPTS[0], 40, **options) for options in MIXED]
    act_like_a_gpu(monkeypatch)
    rig = make_rig(**settings)

    # As for any request, a stop is known only once the next step is queued.
    steps = [len(reply.token_ids) + (reply.finish_reason == "stop") for reply in expected]
    assert [reply.finish_reason for reply in expected] == ["length"] * 2 + ["stop"] * 3
    for options, reply, own_steps in zip(MIXED, expected, steps, strict=True):
        steps_before = rig.metric("steps_total")
        assert answers([rig.complete(PROMPTS[0], 40, **options)]) == answers([reply])
        rig.assert_drained()
        assert rig.metric("steps_total") - steps_before == own_steps > 20

    ahead_before = LateRunner.rows_planned_ahead
    with rig.paused("decode-0"):
        replies = [threads.submit(rig.complete, PROMPTS[0], 40, **options) for options in MIXED]
        wait_until(lambda: rig.metric("open_requests") == len(MIXED))
    assert answers(reply.result() for reply in replies) == answers(expected)
    rig.assert_drained()
    # Every row but a request's first was launched before its token was known.
    assert LateRunner.rows_planned_ahead - ahead_before == sum(steps) - len(MIXED)


def test_fences_retractions_and_aborts_change_no_answer(make_rig, threads, monkeypatch):
    settings = {"prefill": 0, "decode_cache_tokens": 400, "write_policy": "write-back"}
    options = held_to(digits(90), **ALL)
    expected = make_rig(prefill=0).together(threads, PROMPTS, 200, **options)
    act_like_a_gpu(monkeypatch)
    fences, take_fence = [], CacheManager.take_fence
    monkeypatch.setattr(
        CacheManager, "take_fence", lambda t: fences.append(take_fence(t)) or fences[-1]
    )
    rig = make_rig(**settings)
    with rig.create(PROMPTS[0], 390, stream=True, **options) as left:
        next(left)
    assert answers(rig.together(threads, PROMPTS, 200, **options)) == answers(expected)
    assert any(fences)
    assert rig.metric("retractions_total") > 0
    rig.assert_drained()


@pytest.mark.usefixtures("either_device")
def test_a_grammar_that_proves_too_complex_ends_only_its_request(make_rig, threads, monkeypatch):
    compute_masks, refused = Grammars.compute_masks, []

    def noting(*args):
        refused.extend(refusals := compute_masks(*args))
        return refusals

    monkeypatch.setattr(Grammars, "compute_masks", noting)
    rig, sound = make_rig(prefill=0), held_to(digits(90))
    expected = rig.complete(PROMPTS[0], 300, **sound)
    beside = threads.submit(rig.complete, PROMPTS[0], 300, **sound)
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        rig.complete(PROMPTS[1], 300, **held_to(DEAR_LATER))
    assert len(refused) == 1
    assert answers([beside.result()]) == answers([expected])
    assert rig.complete(PROMPTS[1], 10, **held_to(DEAR_LATER)).finish_reason == "length"
    rig.assert_drained()
