"""Random drafts in small pools, with what each slot holds tracked beside the scheduler."""

import random
from collections import Counter

import pytest

from kvstore.memory.page_ids import STATE, WINDOW
from tests.kvstore.radix.test_hybrid import MIXES, REACH, sizes
from tests.scheduling import PAGE, add, decode_scheduler
from wire.keys import page_keys

WRONG = 9


class Machine:
    """A slot holds the sequence that wrote it. Every read must find the reader's own."""

    def __init__(self, seed, components):
        rng = self.rng = random.Random(seed)
        hybrid = [sizes(name, rng.randint(4, 9), step_pages=2) for name in components]
        self.scheduler = decode_scheduler(
            rng.randint(12, 16), 2 * PAGE, hybrid=hybrid, checkpoint_pages=rng.randint(0, 3)
        )
        self.sequences, self.finished, self.slots, self.seen = {}, [[]], {}, Counter()

    def run(self):
        rng = self.rng
        for step in range(150):
            if len(self.sequences) < 4 and rng.random() < 0.3:
                tokens = [
                    *rng.choice(self.finished)[:20],
                    *rng.choices((0, 1), k=rng.randint(1, 5)),
                ]
                self.sequences[add(self.scheduler, str(step), tokens, rng.randint(1, 22))] = tokens
            self.step()
            self.scheduler.cache.check()
        for request in list(self.sequences):
            self.release(request)
        tree = self.scheduler.cache.tree
        assert not any(c.device.page_counts().held for c in tree.hybrid.values())
        assert not tree.page_counts().held
        return self.seen + Counter(retractions=self.scheduler.retractions)

    def step(self):
        plan, drafts = self.scheduler.plan(), self.scheduler.drafts
        if all(each.decodes for each in plan):
            wanted = [self.rng.randint(0, drafts.room(each.request)) for each in plan]
            plan = [drafts.add(s, n, n % 2) if n else s for s, n in zip(plan, wanted, strict=True)]
            self.seen["cut"] += sum(wanted) > sum(each.draft_tokens for each in plan)
        accepted = [self.rng.choice((n := s.draft_tokens, self.rng.randint(0, n))) for s in plan]
        for scheduled, count in zip(plan, accepted, strict=True):
            tokens = self.sequences[scheduled.request]
            tokens += self.rng.choices((0, 1), k=count)
            self.compute(scheduled, tokens + [WRONG] * (scheduled.draft_tokens - count))
        for scheduled, count in zip(plan, accepted, strict=True):
            self.finish(scheduled, count)

    def compute(self, scheduled, tokens):
        tables, start, end = scheduled.request.tables, scheduled.start_token, scheduled.end_token
        for name in tables.keys() - {STATE}:
            first = max(0, start - REACH[WINDOW] * PAGE) if name == WINDOW else 0
            for at in range(first, end):
                slot = name, tables[name][at // PAGE], at % PAGE
                if at >= start:
                    self.slots[slot] = tokens[: at + 1]
                assert self.slots[slot] == tokens[: at + 1]
        if STATE in tables:
            source, target = tables[STATE]
            assert self.slots.get((STATE, source), []) == tokens[:start]
            self.slots[STATE, target] = tokens[:end]

    def finish(self, scheduled, accepted_tokens):
        request = scheduled.request
        self.count(request)
        if not scheduled.draft_tokens:
            self.seen["replays"] += bool(request.replayed_tokens)
            self.scheduler.record(scheduled)
        elif self.rng.random() < 0.05:  # as when a grammar gives up within a draft
            return self.release(request)
        else:
            self.scheduler.drafts.record(scheduled, accepted_tokens)
            self.seen["whole" if accepted_tokens == scheduled.draft_tokens else "rejected"] += 1
        if scheduled.samples:
            self.sequences[request].append(self.rng.choice((0, 1)))
            self.count(request)
            assert request.is_decoding
        assert request.output_tokens <= request.max_tokens
        if request.output_tokens == request.max_tokens:
            self.release(request)
        return None

    def count(self, request):
        tokens = self.sequences[request]
        request.output_tokens = len(tokens) - request.prompt_tokens
        request.keys = page_keys(b"", tokens, PAGE)

    def release(self, request):
        self.seen["hits"] += bool(request.cached_tokens and sum(request.cached_tokens))
        self.finished.append(self.sequences.pop(request))
        self.scheduler.release(request)


@pytest.mark.parametrize("components", MIXES, ids="+".join)
def test_no_step_reads_what_a_rejected_token_wrote(components, monkeypatch):
    monkeypatch.setattr("decode.scheduler.HEADROOM_TOKENS", 0)  # so that pools run out
    seen = sum((Machine(seed, components).run() for seed in range(12)), Counter())
    replays = ["replays"] if STATE in components else []
    for event in ("whole", "rejected", "cut", "hits", "retractions", *replays):
        assert seen[event] >= 5, f"the seeds hardly reach {event}: {seen}"
