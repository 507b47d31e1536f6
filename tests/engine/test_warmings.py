"""A worker's warmings, on a scheduler with no model."""

import pytest

from engine.worker.load_reporter import LoadReporter
from engine.worker.router_streams import RouterStream
from engine.worker.warmings import WarmingQueue
from tests.scheduling import PAGE, prefill_scheduler, step
from wire import relay_pb2 as pb


def warming(scheduler, tokens):
    info = pb.WorkerInfo(page_size=PAGE, vocab_size=tokens, max_model_len=2 * tokens)
    warmings = WarmingQueue(scheduler, info)
    submit = pb.Submit(request_id="w", prompt=range(tokens), max_tokens=1)
    warmings.add(pb.Warm(submit=submit), RouterStream(lambda update: None))
    warmings.advance(is_idle=True)
    return warmings


def test_it_yields_to_a_request_that_has_yet_to_be_queued():
    scheduler = prefill_scheduler(pages=16, chunk_tokens=32)
    warmings = warming(scheduler, 40)
    assert step(scheduler) == [("w", 0, 8)]
    warmings.advance(is_idle=False)
    assert step(scheduler) == []
    assert scheduler.cache.tree.page_counts().held == 0
    warmings.advance(is_idle=True)
    assert step(scheduler) == [("w", 8, 16)]


@pytest.mark.parametrize(("token_s", "step_tokens"), [(1e-5, 256), (1e-3, 64), (1.0, 32)])
def test_a_slow_worker_takes_shorter_steps(token_s, step_tokens):
    scheduler = prefill_scheduler(pages=256, chunk_tokens=1024)
    warming(scheduler, 1000)
    [first] = scheduler.plan()
    scheduler.record(first)
    scheduler.step_took([first], token_s * first.end_token)
    assert step(scheduler) == [("w", 32, 32 + step_tokens)]
    assert scheduler.speeds().compute_token_s == 0


def test_routers_hear_of_the_room_that_it_took():
    scheduler = prefill_scheduler(pages=16, chunk_tokens=256)
    reporter = LoadReporter(scheduler)
    reporter.update([], [], routers=1)
    assert reporter.next_evictions[0].tokens == 64
    warmings = warming(scheduler, 40)
    while step(scheduler):
        warmings.advance(is_idle=True)
    reporter.update([], [], routers=1)
    assert reporter.next_evictions[0].tokens == 64 - 40
