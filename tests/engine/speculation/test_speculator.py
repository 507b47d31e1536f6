"""The real proposer, costs and scheduler together, with step times from a simulated machine."""

import random

import pytest

from engine.speculation.ngram import NgramProposer
from engine.worker.speculator import Speculator
from tests.engine.speculation.test_lengths import MACHINES
from tests.scheduling import PAGE, add, decode_scheduler

STEPS = 120


class Writer:
    """Stands in for a RequestState. It copies its prompt with few changes, or writes novel text."""

    grammar = None

    def __init__(self, rng, *, copies):
        self.token_ids = rng.choices(range(5000), k=32 * STEPS if copies else 300)
        kept_share = 0.99 if copies else 0
        answer = [t if rng.random() < kept_share else rng.randrange(5000) for t in self.token_ids]
        self.answer_tokens, self._whole = len(answer), self.token_ids + answer

    def set_draft(self, token_ids):
        self._draft = token_ids
        return len(token_ids)

    def draw(self, draft_tokens):
        """Returns how many were accepted."""
        coming = self._whole[len(self.token_ids) : len(self.token_ids) + draft_tokens + 1]
        count = next((n for n in range(draft_tokens) if self._draft[n] != coming[n]), draft_tokens)
        self.token_ids += coming[: count + 1]
        return count


class Worker:
    def __init__(self, machine, copying, novel):
        self._rng, self._step_s, self._now_s = random.Random(0), MACHINES[machine], 0
        self.scheduler = decode_scheduler(30_000, chunk_tokens=10**6, max_running_requests=64)
        self._writers, self.most_step_tokens = {}, 0
        self._speculator = Speculator(
            NgramProposer(), self.scheduler, self._writers, overlaps=False
        )
        requests = []
        for index in range(copying + novel):
            writer = self._writers[str(index)] = Writer(self._rng, copies=index < copying)
            writer.request = add(self.scheduler, str(index), writer.token_ids, writer.answer_tokens)
            requests.append(writer.request)
        self._step()  # the prompts
        self._now_s = self.most_step_tokens = 0
        for _ in range(STEPS - 2):
            self._step()
        self.plain_step_s = self._step_s(len(requests))
        self.speed_ups = [(r.output_tokens - 1) * self.plain_step_s / self._now_s for r in requests]

    def _step(self):
        scheduler, speculator = self.scheduler, self._speculator
        plan = speculator.add_drafts(scheduler.plan())
        tokens = sum(each.end_token - each.start_token for each in plan)
        self.most_step_tokens = max(self.most_step_tokens, tokens)
        self._now_s += (elapsed_s := self._step_s(tokens) * self._rng.lognormvariate(0, 0.03))
        scheduler.step_took(plan, speculator.without_drafts_s(plan, elapsed_s))
        for scheduled in plan:
            request = scheduled.request
            accepted_tokens = self._writers[request.id].draw(scheduled.draft_tokens)
            request.output_tokens += accepted_tokens + 1
            new_pages = request.total_tokens // PAGE - len(request.keys)
            request.keys += [self._rng.randbytes(16) for _ in range(new_pages)]
            if scheduled.draft_tokens:
                scheduler.drafts.record(scheduled, accepted_tokens)
            else:
                scheduler.record(scheduled)
        speculator.step_finished(plan, self._now_s, overlapped=False)


def test_a_copy_gains_and_routers_still_hear_of_a_plain_step():
    worker = Worker("cpu", copying=1, novel=0)
    assert worker.speed_ups[0] > 2.8
    times = worker.scheduler.step_times
    assert times.decode_step_s == pytest.approx(worker.plain_step_s, rel=0.15)
    assert times.least_step_s == pytest.approx(worker.plain_step_s, rel=0.1)


@pytest.mark.parametrize(("copying", "novel"), [(1, 1), (7, 1), (1, 7)])
def test_novel_text_beside_a_copy_loses_little(copying, novel):
    worker = Worker("cpu", copying, novel)
    assert worker.speed_ups[0] > 1
    assert worker.speed_ups[-1] > 0.87


@pytest.mark.parametrize("rows", [1, 8])
def test_novel_text_alone_loses_nothing(rows):
    assert min(Worker("cpu", 0, rows).speed_ups) > 0.98


def test_a_step_draws_no_more_than_a_gpu_has_memory_for():
    worker = Worker("gpu", copying=6, novel=0)
    assert worker.most_step_tokens == 64
    assert min(worker.speed_ups) > 7
