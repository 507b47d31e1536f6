from collections import Counter
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.routing import shared_prefixes
from router.routing.cost import MISS_WEIGHT, OPEN_REQUEST_TOKENS
from router.routing.hints import CacheHints
from router.routing.history import PrefixHistory
from router.routing.misses import missed_tokens
from router.routing.policy import Route, RoutingPolicy
from router.routing.speeds import RECENT_S, SETTLED_CHANGES
from tests.router.prompts import keys_of, leading, prompts
from wire.forecast import EvictionRun
from wire.reports import KVEvents, MeasuredSpeeds, PotentialHitTokens
from wire.settings import Settings

PAGE_SIZE = 64
PREFILLS = ["p0", "p1", "p2"]
SYSTEM = [7] * 100
NO_HINTS = CacheHints()


class Workers:
    """A routing policy, and workers that do nothing until they are told to."""

    def __init__(self, prefill=3, decode=1, pool_tokens=10**9, **settings):
        self.policy = RoutingPolicy(Settings("model", **{"disaggregation": "always"} | settings))
        self.now_s = 0.0
        self._requests = count()
        self._sequences = Counter()
        for role, workers in (("prefill", prefill), ("decode", decode)):
            for number in range(workers):
                self.policy.add_worker(f"{role[0]}{number}", role, PAGE_SIZE, pool_tokens)

    def tell(self, worker, tier, pages):
        self._sequences[worker] += 1
        events = KVEvents(self._sequences[worker], **{tier: keys_of(pages)})
        assert self.policy.apply(worker, events)

    def open(self, pages, tail=(0,), hints=NO_HINTS):
        self.request_id = str(next(self._requests))
        tokens = len(pages) * PAGE_SIZE + len(tail)
        route = self.policy.choose(keys := keys_of(pages), tokens, 1, self.now_s, tail, (), hints)
        self.policy.open(self.request_id, route, keys, tokens, 1, self.now_s)
        self.policy.begin_turn(route, keys, "tenant", hints, self.now_s)
        return route

    def serve(self, pages, tail=(0,), hints=NO_HINTS):
        route = self.open(pages, tail, hints)
        for worker in filter(None, (route.prefill, route.decode)):
            self.tell(worker, "device", pages)
            self.policy.release(worker, self.request_id)
        return route

    def settle(self, **speeds):
        """Reports each worker's speeds, with noise, until they are trusted."""
        for change in range(SETTLED_CHANGES):
            for worker, figures in speeds.items():
                noisy = MeasuredSpeeds(*(figure * (1 + change / 100) for figure in figures))
                self.policy.set_speeds(worker, noisy)
            self.now_s += 1
            self.serve([])


events = st.lists(
    st.tuples(
        st.sampled_from(["place"] * 4 + ["device", "host", "evicted", "prompt_done", "release"]),
        st.integers(0, 1000),
        prompts,
    ),
    min_size=20,
    max_size=80,
)


def placements(workers, events):
    """Plays events beside a naive model. Yields each choice, and each worker's state before it."""
    for worker in (*PREFILLS, "d0"):
        workers.policy.set_speeds(worker, MeasuredSpeeds(compute_token_s=1, load_token_s=0.25))
    tiers = {worker: {} for worker in PREFILLS}
    sent = {}  # by worker and request: its keys and its work

    for event, pick, prompt in events:
        keys = keys_of(prompt)
        if event == "place":
            loads, costs, works, follows = {}, {}, {}, {}
            weight = MISS_WEIGHT + min(sum(owner == w for owner, _ in sent) for w in PREFILLS)
            for worker, pages in tiers.items():
                queue = [entry for (owner, _), entry in sent.items() if owner == worker]
                device = leading(keys, {key for key in pages if pages[key] == "device"})
                held = leading(keys, {key for key in pages if pages[key] != "evicted"})
                reach = max([held, *(leading(keys, other) for other, _ in queue)])
                load, missing = (held - device) * PAGE_SIZE / 4, (len(keys) - reach) * PAGE_SIZE + 1
                ahead = sum(work + OPEN_REQUEST_TOKENS for _, work in queue)
                costs[worker], works[worker] = ahead + load + weight * missing, load + missing
                loads[worker], follows[worker] = len(queue), reach > held
                assert workers.policy.open_requests(worker) == len(queue)
            chosen = workers.open(prompt).prefill
            sent[chosen, workers.request_id] = keys, works[chosen]
            yield chosen, loads, costs, follows
        elif event in ("device", "host", "evicted"):
            workers.tell(PREFILLS[pick % 3], event, prompt)
            tiers[PREFILLS[pick % 3]] |= dict.fromkeys(keys, event)
        elif sent:
            request = list(sent)[pick % len(sent)]
            getattr(workers.policy, event)(*request)
            sent[request] = [], 0
            if event == "release":
                del sent[request]


@given(events, st.integers(1, 4))
def test_affinity_takes_the_cheapest_worker_within_the_bound(events, slack):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_prefixes, "MIN_SHARING_PROMPTS", len(events) + 1)
        for chosen, loads, costs, follows in placements(Workers(route_max_imbalance=slack), events):
            limit = 2 * min(loads.values()) + slack
            eligible = [w for w in PREFILLS if loads[w] < limit or follows[w]]
            assert chosen in eligible
            assert costs[chosen] == min(costs[worker] for worker in eligible)


@given(events)
def test_least_loaded_takes_the_fewest_open_requests(events):
    for chosen, loads, *_ in placements(Workers(route_policy="least-loaded"), events):
        assert loads[chosen] == min(loads.values())


@given(events)
def test_round_robin_takes_turns(events):
    for turn, (chosen, *_) in enumerate(placements(Workers(route_policy="round-robin"), events)):
        assert chosen == PREFILLS[turn % 3]


@pytest.mark.parametrize("system", [[], SYSTEM], ids=["cold", "system prompt"])
def test_conversations_spread_over_idle_workers_and_then_stay(system):
    workers = Workers(prefill=3, decode=3)
    homes = []
    for conversation in range(30):
        routes = [workers.serve(system + [conversation] * pages) for pages in range(1, 7)]
        [home] = {(route.prefill, route.decode) for route in routes}
        homes += home
    assert len(Counter(homes)) == 6
    assert max(Counter(homes).values()) <= 13


def test_questions_shorter_than_a_page_spread_but_retries_do_not():
    workers = Workers()
    assert {workers.serve(SYSTEM).prefill for _ in range(20)} == {"p0"}
    assert {workers.serve(SYSTEM, [tail]).prefill for tail in range(8)} == set(PREFILLS)


def test_prefixes_that_load_the_workers_evenly_are_not_copied():
    workers = Workers()
    routes = {(n % 6, workers.serve([n % 6] * 100 + [n]).prefill) for n in range(600)}
    assert len(routes) == 6


@pytest.mark.parametrize("order", [lambda n: n % 10, lambda n: n // 22], ids=["mixed", "grouped"])
def test_a_burst_computes_each_cold_prefix_on_one_worker(order):
    workers = Workers()
    routes = {(order(n), workers.open([order(n)] * 40 + [n]).prefill) for n in range(220)}
    assert len(routes) == 10
    assert {worker for _, worker in routes} == set(PREFILLS)


def test_followers_of_a_cold_prefix_are_not_spread_for_the_system_prompt_before_it():
    workers = Workers()
    workers.serve(SYSTEM)
    routes = [
        workers.open(SYSTEM + [1] * 50, tail=(n,))
        for n in range(3 * shared_prefixes.MIN_SHARING_PROMPTS)
    ]
    assert len({route.prefill for route in routes}) == 1


def test_a_short_shared_prefix_is_not_worth_a_queue():
    workers = Workers()
    assert {workers.open([7] + [n] * 40).prefill for n in range(3)} == set(PREFILLS)


def test_a_conversation_stays_with_its_worker_when_queues_are_deep_and_uneven():
    workers = Workers(prefill=2)
    workers.tell("p1", "device", SYSTEM)
    queued = [(workers.open([n, n]).prefill, workers.request_id) for n in range(100, 800)]
    for request in [request for request in queued if request[0] == "p0"][:150]:
        workers.policy.release(*request)
    assert workers.open([*SYSTEM[:10], 1]).prefill == "p1"
    assert workers.open([1]).prefill == "p0"


def test_decode_follows_a_prefix_unless_its_worker_is_full():
    workers = Workers(decode=2, pool_tokens=200 * PAGE_SIZE)
    workers.tell("d1", "host", SYSTEM)
    assert workers.open([*SYSTEM, 1]).decode == "d1"
    assert workers.open([*SYSTEM, *[2] * 90]).decode == "d0"


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_decode_worker_gets_no_more_than_the_imbalance(prefill):
    workers = Workers(prefill, decode=2, route_max_imbalance=3)
    workers.tell("d1", "device", SYSTEM)
    assert [workers.open(SYSTEM).decode for _ in range(4)] == ["d1", "d1", "d1", "d0"]


def test_a_slow_worker_is_avoided_until_its_figure_is_old():
    workers = Workers()
    workers.settle(p0=MeasuredSpeeds(1e-2), p1=MeasuredSpeeds(1e-3), p2=MeasuredSpeeds(1.2e-3))
    assert {workers.serve([n]).prefill for n in range(6)} == {"p1", "p2"}
    workers.now_s += RECENT_S
    assert {workers.serve([n, n]).prefill for n in range(6, 9)} == set(PREFILLS)


def test_a_first_figure_or_none_is_not_held_against_a_worker():
    workers = Workers()
    workers.policy.set_speeds("p0", MeasuredSpeeds(compute_token_s=1.0))
    workers.policy.set_speeds("p1", MeasuredSpeeds(compute_token_s=1e-3))
    assert [workers.serve([n]).prefill for n in range(3)] == PREFILLS


@pytest.mark.parametrize(("store_token_s", "chosen"), [(0, "p0"), (1e-5, "p1")])
def test_a_quick_store_frees_a_prompt_from_a_busy_worker(store_token_s, chosen):
    workers = Workers(prefill=2)
    for worker in ("p0", "p1"):
        workers.policy.set_speeds(worker, MeasuredSpeeds(1e-3, store_token_s=store_token_s))
    workers.tell("p0", "device", SYSTEM)
    assert workers.open([1] * 50).prefill == "p0"
    assert workers.open([*SYSTEM, 1]).prefill == chosen


@pytest.mark.parametrize(
    ("disaggregation", "new_pages", "running", "pool_tokens", "prefill"),
    [
        ("auto", 10, 0, 10**9, None),
        ("always", 10, 0, 10**9, "p0"),
        ("auto", 100, 0, 10**9, "p0"),  # it does not hold most of the prompt
        ("auto", 10, 20, 10**9, "p0"),  # many would stall
        ("auto", 0, 20, 10**9, None),
        ("auto", 0, 20, 101 * PAGE_SIZE, "p0"),  # it has no room
    ],
)
def test_auto_leaves_a_short_remainder_to_decode(
    disaggregation, new_pages, running, pool_tokens, prefill
):
    workers = Workers(prefill=1, pool_tokens=pool_tokens, disaggregation=disaggregation)
    workers.serve(SYSTEM)
    for n in range(running):
        workers.open([100 + n])
        workers.policy.release("p0", workers.request_id)
    assert workers.open(SYSTEM + [1] * new_pages).prefill == prefill


@pytest.mark.parametrize(("new_pages", "running", "prefill"), [(50, 20, "p0"), (10, 0, None)])
def test_under_auto_followers_go_where_their_cold_prefix_is_being_computed(
    new_pages, running, prefill
):
    workers = Workers(prefill=1, disaggregation="auto")
    workers.serve(SYSTEM)
    for n in range(running):
        workers.open([100 + n])
        workers.policy.release("p0", workers.request_id)
    routes = [workers.open(SYSTEM + [1] * new_pages, tail=(n,)) for n in range(4)]
    assert [route.prefill for route in routes] == [prefill] * 4


def test_turns_too_short_to_fill_a_page_stay_where_they_are():
    workers = Workers()
    assert {workers.serve(SYSTEM, range(tokens)).prefill for tokens in range(1, 60, 3)} == {"p0"}


def test_what_prefill_evicted_is_not_put_down_to_the_decode_worker_that_kept_it():
    workers = Workers(prefill=1)
    workers.serve(SYSTEM)
    workers.tell("p0", "evicted", SYSTEM)
    workers.tell("d0", "device", [*SYSTEM, 1])  # the answer
    missed = missed_tokens(workers.open([*SYSTEM, 1]), 101 * PAGE_SIZE + 1, 0, PotentialHitTokens())
    assert +Counter(missed) == {
        "evicted": 100 * PAGE_SIZE,
        "other_worker": PAGE_SIZE,
        "never_seen": 1,
    }


def test_a_removed_worker_holds_and_expects_nothing():
    workers = Workers()
    workers.serve(SYSTEM)
    assert workers.open([*SYSTEM, 1]).prefill == "p0"
    workers.tell("p2", "device", SYSTEM[:10])
    workers.policy.remove_worker("p0")
    workers.policy.add_worker("p0", "prefill", PAGE_SIZE, 10**9)
    assert workers.open([*SYSTEM, 1]).prefill == "p2"


def test_a_route_says_what_others_hold_and_what_was_evicted():
    workers = Workers(route_policy="round-robin")
    workers.tell("p0", "device", SYSTEM[:30])
    workers.tell("p1", "host", SYSTEM[:20])
    workers.tell("p2", "device", SYSTEM[:50])
    workers.tell("p2", "evicted", SYSTEM[:50])
    routes = [workers.open(SYSTEM, tail=()) for _ in range(2)]
    pages = [(r.peer_tokens / PAGE_SIZE, r.seen_tokens / PAGE_SIZE) for r in routes]
    assert pages == [(20, 50), (99, 50)]


@given(st.lists(st.integers(0, 12), min_size=8, max_size=8), st.booleans())
def test_each_missed_token_gets_the_first_reason_that_reaches_it(lengths, unanswered):
    cached, local, store, peer, dropped, other_role, seen, unresumable = lengths

    def reason(token):
        if token < local:
            return "evicted_while_queued"
        if token < store or (unanswered and token < seen):
            return "prefetch_late"
        if peer <= token < unresumable:
            return "no_window_or_state"
        if token < peer or dropped <= token < other_role:
            return "other_worker"
        return "evicted" if token < max(seen, dropped) else "never_seen"

    route = Route("p0", "d0", PrefixHistory(), 0, peer, dropped, other_role, seen)
    missed = missed_tokens(
        route, 13, cached, PotentialHitTokens(local, store, unanswered, unresumable)
    )
    assert Counter(missed) == Counter(map(reason, range(cached, 13)))


def test_ties_do_not_depend_on_the_order_in_which_workers_connect():
    workers = Workers(prefill=0, route_policy="round-robin")
    for worker_id in ("p10", "p2", "p1"):
        workers.policy.add_worker(worker_id, "prefill", PAGE_SIZE, 10**9)
    assert [workers.serve([]).prefill for _ in range(3)] == ["p1", "p2", "p10"]


def test_a_named_conversation_stays_on_its_workers_unless_another_has_its_pages():
    workers, hints = Workers(decode=3), CacheHints(b"name")
    assert len({workers.serve([n], hints=hints)[:2] for n in range(4)}) == 1
    assert len({workers.serve([n])[:2] for n in range(10, 13)}) == 3
    workers.tell("p2", "device", SYSTEM)
    assert workers.open([*SYSTEM, 1], hints=hints).prefill == "p2"


@pytest.mark.parametrize(("new_pages", "prefill"), [(5, "p0"), (900, "p1")])
def test_a_long_prompt_gives_up_a_short_hit_to_displace_less(new_pages, prefill):
    workers = Workers(prefill=2)
    workers.tell("p0", "device", SYSTEM)
    for worker, worth in (("p0", 1.0), ("p1", 1e-4)):
        runs = [EvictionRun(0), EvictionRun(10**6, worth, 1.0)]
        workers.policy.set_next_evictions(worker, runs, 0.0)
    assert workers.open(SYSTEM + [1] * new_pages).prefill == prefill


def test_a_worker_that_has_gone_quiet_does_not_look_dear_for_ever():
    workers = Workers(prefill=2)
    workers.policy.set_next_evictions("p0", [EvictionRun(10**6, 1.0, 1.0)], 0.0)
    for workers.now_s, prefill in ((1.0, "p1"), (1000.0, "p0")):
        runs = [EvictionRun(10**6, 0.01, workers.now_s)]
        workers.policy.set_next_evictions("p1", runs, workers.now_s)
        assert workers.serve([int(workers.now_s)] * 50).prefill == prefill
