"""Seeded mixes of tenants, sizes, policies, aborts and pools, on both schedulers."""

import random
from typing import get_args

import pytest

from engine.scheduler.base import RUNNING
from engine.scheduler.policy import Policies
from engine.scheduler.request import ScheduledTokens
from kvstore.memory.page_ids import STATE, WINDOW
from kvstore.memory.sizes import HybridSizes
from kvstore.tiering.ops import OpStatus
from tests.engine.scheduler.sharing import SCHEDULERS, Worker
from tests.scheduling import PAGE
from wire.settings import SchedulePolicy
from wire.tenants import TenantShare

SEEDS = range(24)
ARRIVING_ROUNDS = 60
# Several times what any seed needs, and small requests keep coming for all of them.
MOST_ROUNDS = 3000


def hybrid_sizes(rng, name, chunk_tokens, host_pages):
    reach_pages, step_pages = (2, chunk_tokens // PAGE) if name == WINDOW else (1, 0)
    least_pages = reach_pages + 2
    device_pages = least_pages * rng.choice([1, 2, 4, 12]) + step_pages
    kept_pages = 4 * least_pages * bool(host_pages)
    return HybridSizes(name, PAGE, reach_pages, device_pages, step_pages, kept_pages, kept_pages)


class Run:
    def __init__(self, role, seed):
        self.rng = rng = random.Random(seed)
        self.chunk_tokens, host_pages = rng.choice([8, 16, 32]), rng.choice([0, 10, 80])
        components = rng.choice([(), (), (WINDOW,), (STATE,), (WINDOW, STATE)])
        self.worker = Worker(
            role,
            rng.choice([16, 24, 48]),
            self.chunk_tokens,
            max_running_requests=rng.choice([1, 3, 8, 100]),
            policies=Policies(rng.choice(get_args(SchedulePolicy)), "all", rng.random() < 0.7),
            host_pages=host_pages,
            hybrid=[hybrid_sizes(rng, name, self.chunk_tokens, host_pages) for name in components],
            checkpoint_pages=rng.randint(0, 3),
        )
        self.scheduler = self.worker.scheduler
        self.tenants = [
            TenantShare(n, rng.choice([0.5, 1, 3])) for n in "abcd"[: rng.randint(1, 4)]
        ]
        self.ops, self.pulls = [], []

    def open_requests(self):
        return [request for queue in self.scheduler.queues.values() for request in queue.values()]

    def add(self, most_tokens):
        rng = self.rng
        max_tokens = rng.choice([1, 3, 12])
        return self.worker.add(
            rng.randint(1, min(most_tokens, self.scheduler.pool_tokens - max_tokens)),
            rng.choice(self.tenants),
            max_tokens,
            text=rng.choice([None, "x", "y"]),
            handed_off=rng.random() < 0.4,
            priority=rng.choice([0, 0, 0, 1]),
            continues=most_tokens > 8 and rng.random() < 0.05,
        )

    def round(self):
        rng, scheduler = self.rng, self.scheduler
        scheduler.now_s += 0.03
        if self.ops and rng.random() < 0.7:
            for op in self.ops:
                scheduler.report(op, OpStatus(ended=True))
            self.ops = []
        if self.pulls and rng.random() < 0.5:
            request, confirmed = self.pulls.pop(rng.randrange(len(self.pulls))), rng.random() < 0.8
            scheduler.transfer_ended(request, confirmed=confirmed)
            if request.queue == RUNNING:
                self.worker.draw(request)
        step = self.worker.step()
        assert sum(tokens for tokens in step.values() if tokens > 1) <= self.chunk_tokens
        assert all(step.values())
        if step:
            batch = [
                ScheduledTokens(r, 0, tokens, False, tokens == 1) for r, tokens in step.items()
            ]
            scheduler.step_took(batch, 0.01 * sum(step.values()) ** 3)  # so that rows take turns
            scheduler.cache.take_fence()
        self.ops += scheduler.cache.take_orders(scheduler.now_s)
        if not self.worker.is_prefill:
            self.pulls += [pull.request for pull in scheduler.take_transfers()]
        # With none of these, a worker sleeps until the next request comes.
        assert step or self.ops or self.pulls or not self.open_requests(), "it has gone idle"

    def play(self):
        rng, watched = self.rng, []
        for _ in range(ARRIVING_ROUNDS):
            if rng.random() < 0.3:
                watched.append(self.add(rng.choice([8, 40, 999])))
            if rng.random() < 0.05 and (requests := self.open_requests()):
                self.scheduler.release(rng.choice(requests))
            self.round()
            self.scheduler.cache.check()
        for _ in range(MOST_ROUNDS):
            is_waiting = any(request.queue for request in watched)
            if not (self.open_requests() or self.ops or self.pulls):
                return
            while is_waiting and len(set(self.open_requests()).difference(watched)) < 8:
                self.add(8)
            self.round()
        raise AssertionError("a request starves")

    def check_idle(self):
        scheduler, tree = self.scheduler, self.scheduler.cache.tree
        assert not scheduler.plan()
        scheduler.cache.check()
        pools = [pool for each in tree.hybrid.values() for pool in (each.device, each.host)]
        counts = [tree.page_counts(), tree.host_page_counts(), *(p.page_counts() for p in pools)]
        assert not any(each.held for each in counts)
        queue, batches = scheduler._policy_queue, scheduler._batches
        for owner in (queue, queue._fair_queue, batches, batches._fair_queue):
            assert not any(each for each in vars(owner).values() if isinstance(each, dict | set))


@pytest.mark.parametrize("role", SCHEDULERS)
def test_every_request_ends_beside_endless_small_ones_and_leaves_nothing(role, monkeypatch):
    monkeypatch.setattr("engine.scheduler.policy.LEAST_SHARED_TOKENS", PAGE)
    for seed in SEEDS:
        monkeypatch.setattr("decode.scheduler.HEADROOM_TOKENS", 8 * (seed % 2))
        try:
            run = Run(role, seed)
            run.play()
            run.check_idle()
        except Exception as error:
            error.add_note(f"Seed {seed} failed.")
            raise
