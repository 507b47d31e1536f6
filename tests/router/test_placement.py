from collections import Counter
from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from router.placement import OPEN_REQUEST_COST_TOKENS, Placement
from wire.keys import page_keys

PAGE_SIZE = 64
WORKERS = ["a", "b", "c"]

# Each page is one of two, so that prompts often share a prefix.
prompts = st.lists(st.integers(0, 1), min_size=1, max_size=6)
events = st.lists(
    st.tuples(
        st.sampled_from(["place", "place", "place", "store", "evict", "prompt_done", "release"]),
        st.integers(0, 1000),
        prompts,
    ),
    min_size=20,
    max_size=80,
)


def make_placement(policy, max_imbalance=8):
    placement = Placement(policy, max_imbalance)
    for worker in WORKERS:
        placement.add_worker(worker, PAGE_SIZE)
    return placement


def keys_of(prompt):
    return page_keys(b"", prompt, 1)


def placements(placement, events):
    """Plays events beside plain books. Yields each choice with the loads and costs before it."""
    held = {worker: set() for worker in WORKERS}  # prefixes
    backlogs = {}  # by worker and request

    for step, (event, pick, prompt) in enumerate(events):
        worker = WORKERS[pick % len(WORKERS)]
        prefixes = [tuple(prompt[:end]) for end in range(1, len(prompt) + 1)]
        if event == "place":
            loads = {w: sum(owner == w for owner, _ in backlogs) for w in WORKERS}
            assert loads == {w: placement.open_requests(w) for w in WORKERS}
            tokens = len(prompt) * PAGE_SIZE + pick % PAGE_SIZE
            hits = {w: len(list(takewhile(held[w].__contains__, prefixes))) for w in WORKERS}
            costs = {
                w: (tokens - hits[w] * PAGE_SIZE)
                + sum(backlog for (owner, _), backlog in backlogs.items() if owner == w)
                + OPEN_REQUEST_COST_TOKENS * loads[w]
                for w in WORKERS
            }
            chosen = placement.place(str(step), keys_of(prompt), tokens)
            backlogs[chosen, str(step)] = tokens - hits[chosen] * PAGE_SIZE
            yield chosen, loads, costs
        elif event == "store":
            held[worker].update(prefixes)
            placement.record_pages(worker, keys_of(prompt), [])
        elif event == "evict":
            subtree = {prefix for prefix in held[worker] if prefix[: len(prompt)] == prefixes[-1]}
            held[worker] -= subtree
            placement.record_pages(worker, [], [keys_of(prefix)[-1] for prefix in subtree])
        elif backlogs:
            request = list(backlogs)[pick % len(backlogs)]
            getattr(placement, event)(*request)
            backlogs[request] = 0
            if event == "release":
                del backlogs[request]


@given(events, st.integers(1, 4))
def test_affinity_takes_the_cheapest_worker_within_the_bound(events, max_imbalance):
    for chosen, loads, costs in placements(make_placement("affinity", max_imbalance), events):
        eligible = [w for w in WORKERS if loads[w] - min(loads.values()) < max_imbalance]
        assert chosen in eligible
        assert costs[chosen] == min(costs[worker] for worker in eligible)


@given(events)
def test_least_loaded_takes_the_fewest_open_requests(events):
    for chosen, loads, _ in placements(make_placement("least-loaded"), events):
        assert loads[chosen] == min(loads.values())


@given(events)
def test_round_robin_takes_turns(events):
    for turn, (chosen, _, _) in enumerate(placements(make_placement("round-robin"), events)):
        assert chosen == WORKERS[turn % len(WORKERS)]


def test_cold_prefixes_spread_over_idle_workers_and_then_stay():
    placement = make_placement("affinity")
    homes = {}
    for conversation in range(9):
        for pages in (2, 3, 4):
            keys = keys_of([conversation] * pages)
            worker = placement.place("request", keys, pages * PAGE_SIZE)
            placement.record_pages(worker, keys, [])
            placement.release(worker, "request")
            assert homes.setdefault(conversation, worker) == worker
    assert Counter(homes.values()) == dict.fromkeys(WORKERS, 3)


def test_a_removed_worker_loses_its_pages():
    placement = make_placement("affinity")
    keys = keys_of([1, 1])
    placement.record_pages("a", keys, [])
    placement.record_pages("b", keys[:1], [])
    placement.remove_worker("a")
    placement.add_worker("a", PAGE_SIZE)
    assert placement.place("request", keys, 2 * PAGE_SIZE) == "b"
