"""Drafts for a tiny model, whose random text no proposer could guess."""

import random

from engine.speculation.cost import DraftCost
from engine.speculation.proposer import Draft
from tests.models import TINY_VOCAB


class Oracle:
    """Knows some answers, and drafts any amount of them, often with one wrong token."""

    def __init__(self, monkeypatch, seed=0, wrong_share=0.5, most_tokens=(0, 1, 3, 9, 31)):
        self._rng = random.Random(seed)
        self._wrong_share, self._most_tokens = wrong_share, most_tokens
        self._sequences = []
        monkeypatch.setattr("decode.worker.NgramProposer", lambda: self)
        make_drafts_free(monkeypatch)

    def learn(self, reply):
        self._sequences.append(reply.prompt + reply.token_ids)

    def propose(self, contexts, most_tokens):
        return [self._draft(context.token_ids) for context in contexts]

    def _draft(self, known):
        rest = next((s[len(known) :] for s in self._sequences if s[: len(known)] == known), [])
        token_ids = rest[: self._rng.choice(self._most_tokens)]
        if token_ids and self._rng.random() < self._wrong_share:
            token_ids[self._rng.randrange(len(token_ids))] = self._rng.randrange(TINY_VOCAB)
        return Draft(token_ids, [1.0] * len(token_ids))


def make_drafts_free(monkeypatch):
    """So that what is drafted does not depend on the machine's speed."""
    monkeypatch.setattr(DraftCost, "of", lambda *_: 1.0)


def speculated(rig):
    """The accepted and the rejected tokens so far."""
    rig.assert_drained()
    return [rig.metric("speculated_tokens_total", outcome=o) for o in ("accepted", "rejected")]
