"""On a GPU, a row may be left out or retracted while the step before still draws its token."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from decode.scheduler import DecodeScheduler
from engine.scheduler.base import RUNNING
from tests.cluster.like_a_gpu import LateRunner, act_like_a_gpu
from tests.cluster.rig import Rig
from tests.models import random_prompt
from tests.observing import wait_until
from wire.tenants import TenantShare

LIGHT = TenantShare("light", 1.0)
LIGHT_TOKENS = 5
PROMPTS = [random_prompt(seed, tokens) for seed, tokens in enumerate([8, 9, 10, LIGHT_TOKENS])]


@pytest.fixture
def left_out(monkeypatch):
    """Brings the light tenant in once the other decodes. Gives each step's rows that sat out."""
    add, plan, rows = DecodeScheduler.add, DecodeScheduler.plan, []

    def add_with_tenant(scheduler, request):
        if request.prompt_tokens == LIGHT_TOKENS:
            request.cache_state.tenant = LIGHT
        add(scheduler, request)

    def is_early(scheduler, request):
        running = scheduler.queues[RUNNING].values()
        return request.tenant == LIGHT and not any(other.output_tokens > 4 for other in running)

    def noting_plan(scheduler):
        step = plan(scheduler)
        rows.append(
            sum(r.pending_tokens > 0 for r in scheduler.queues[RUNNING].values()) - len(step)
        )
        return step

    monkeypatch.setattr(DecodeScheduler, "add", add_with_tenant)
    monkeypatch.setattr(DecodeScheduler, "_waits_for_store", is_early)
    monkeypatch.setattr(DecodeScheduler, "plan", noting_plan)
    monkeypatch.setattr("engine.scheduler.batch.SHARED_STEP_RATIO", 0)
    return rows


def test_turns_and_room_taken_back_change_no_answer(tiny_model, monkeypatch, left_out):
    act_like_a_gpu(monkeypatch)
    with ThreadPoolExecutor(len(PROMPTS)) as threads, contextlib.ExitStack() as stack:
        rig = Rig(stack, tiny_model("qwen3-next"), prefill=0, max_running_requests=3)
        with rig.paused("decode-0"):
            replies = [threads.submit(rig.complete, prompt, 24) for prompt in PROMPTS]
            wait_until(lambda: rig.metric("open_requests") == len(PROMPTS))
        for reply in replies:
            rig.check(reply.result())
        assert rig.metric("retractions_total") == 1
        rig.assert_drained()
    assert sum(left_out) > 10
    assert LateRunner.rows_planned_ahead > 20
