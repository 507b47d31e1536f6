"""Every policy, with and without queued requests and tenants, against a model that sorts pages."""

import math
import random
from collections import Counter
from fractions import Fraction
from itertools import combinations
from typing import get_args

import pytest

from kvstore.radix import shares
from kvstore.radix.full_attention import FullAttentionComponent
from kvstore.radix.queued_prefixes import QueuedPrefixes
from kvstore.radix.reuse import ReuseOutlook
from kvstore.radix.tree import RadixTree
from tests.kvstore.radix.test_tree import keys_of
from wire.forecast import AGES_S, ReuseForecast
from wire.settings import EvictionPolicy
from wire.tenants import TenantShare

POOL_PAGES = 14
EXPIRY_S = 12
# A key starts with its tenant's name.
WEIGHTS = {b"x": 2, b"y": 2, b"z": 3}


def max_min(held, pages, more_weight):
    """The best that can be done by leaving some tenants whole, and dividing the rest."""
    weight = more_weight + sum(WEIGHTS[name] for name in held)
    return max(
        Fraction(pages - sum(held[name] for name in whole))
        / (weight - sum(WEIGHTS[name] for name in whole))
        for size in range(len(held))
        for whole in combinations(held, size)
    )


def pages_per_weight(held):
    weight = sum(WEIGHTS[name] for name in held)
    level = max(
        Fraction(POOL_PAGES, weight), max_min(held, POOL_PAGES, Fraction(weight, len(held)))
    )
    largest = max(held, key=lambda name: (min(held[name], WEIGHTS[name] * level), WEIGHTS[name]))
    rest = {name: pages for name, pages in held.items() if name != largest}
    half = POOL_PAGES // 2
    return min(level, max_min(rest, half, 0)) if sum(rest.values()) > half else level


class Model:
    """Pages of which it has no record are new, as are those that the tree has forgotten."""

    def __init__(self, policy):
        self.policy = policy
        self.pages = set()
        self.entered, self.used, self.uses, self.outlooks = {}, {}, Counter(), {}
        self.now_s = 0
        self.queue = []  # the keys of each queued request, the next to be admitted first

    def rank(self, key):
        position = next((i for i, keys in enumerate(self.queue) if key in keys), math.inf)
        outlook = self.outlooks[key]
        span = sum(age_s <= self.now_s - outlook.since_s for age_s in AGES_S[1:])
        policy_keys = {
            "lru": (0, self.used[key]),
            "lfu": (self.uses[key], self.used[key]),
            "fifo": (0, self.entered[key]),
            "reuse": (outlook.forecast.own[span], self.used[key]),
        }
        return -position, policy_keys[self.policy]

    def serve(self, keys, now_s, outlook):
        self.now_s = now_s
        while len(self.pages | set(keys)) > POOL_PAGES:
            leaves = self.pages - {key[:-1] for key in self.pages} - set(keys)
            held = Counter(key[:1] for key in self.pages | set(keys))
            level = pages_per_weight(held)
            own_leaves = ([key for key in leaves if key[:1] == name] for name in held)
            borrowed = [
                key
                for key in (min(own, key=self.rank) for own in own_leaves if own)
                if held[key[:1]] > WEIGHTS[key[:1]] * level
                or (self.rank(key)[0] == -math.inf and now_s - self.used[key] > EXPIRY_S)
            ]
            self.pages.remove(min(borrowed, key=self.rank))
        self.forget()
        for key in keys:
            if key not in self.pages:
                self.entered[key] = now_s
            self.outlooks[key] = outlook
            self.used[key] = now_s
            self.uses[key] += 1
        self.pages |= set(keys)

    def forget(self):
        for key in self.used.keys() - self.pages - {key for keys in self.queue for key in keys}:
            del self.used[key], self.uses[key], self.outlooks[key]


@pytest.mark.parametrize("policy", get_args(EvictionPolicy))
@pytest.mark.parametrize("most_queued", [0, 6])
@pytest.mark.parametrize(("names", "longest_pages", "seeds"), [("x", 6, 25), ("xxxyyz", 4, 5)])
def test_borrowed_idle_pages_go_by_the_policy_and_then_queued_prefixes_from_the_back(
    monkeypatch, policy, most_queued, names, longest_pages, seeds
):
    monkeypatch.setattr(shares, "EXPIRY_S", EXPIRY_S)
    for seed in range(seeds):
        rng, model = random.Random(seed), Model(policy)
        tree = RadixTree(FullAttentionComponent(POOL_PAGES, policy))
        queued_prefixes, queue, outlooks = QueuedPrefixes(tree), [], []
        for now_s in range(80):
            name = rng.choice(names)
            text = "".join(rng.choices("abc", [4, 2, 1], k=rng.randint(1, longest_pages)))
            keys = [name.encode() + key for key in keys_of(text)]
            tree.set_time(now_s)
            forecast = ReuseForecast(rng.choices([0, 0.1, 0.2, 0.3], k=len(AGES_S) - 1))
            if outlooks and rng.random() < 0.3:
                tree.revise(rng.choice(outlooks[-5:]), forecast, now_s)
            action = rng.random()
            if action < 0.3 and len(queue) < most_queued:
                queue.append(queued_prefixes.add(keys))
                queued_prefixes.protect(queue[-1])
            elif action < 0.4 and queue:
                queued_prefixes.remove(queue.pop(rng.randrange(len(queue))))
            elif action < 0.5:
                rng.shuffle(queue)
                queued_prefixes.touch(reversed(queue))
            else:
                tenant = tree.tenants.update(TenantShare(name, WEIGHTS[name.encode()]))
                allocation = tree.allocate(keys, tenant)
                outlooks.append(ReuseOutlook(forecast))
                assert tree.grow(allocation, len(keys))
                tree.commit(allocation, keys)
                tree.use(allocation, now_s, outlooks[-1])
                tree.release(allocation)
                model.serve(keys, now_s, outlooks[-1])
            model.queue = [queued_prefix.keys for queued_prefix in queue]
            model.forget()
            tree.check()
            queued_prefixes.check()
            assert tree.cached_keys().keys() == model.pages, (seed, now_s)
