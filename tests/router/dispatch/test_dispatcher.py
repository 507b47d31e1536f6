"""The dispatcher's rules, by script. tests/faults/test_seeds.py puts it through random faults."""

import random

import pytest

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.quarantine import QUARANTINE_TOKENS, SUSPECT_LOSSES, quarantine_tokens
from router.dispatch.request import Progress, RoutedRequest
from wire.settings import Settings

PAGE = 4


class Request(RoutedRequest):
    failure = None

    def pages(self):
        pages, tail_tokens = divmod(self.prompt_tokens + self.output_tokens, PAGE)
        return [f"{self.id}/{page}".encode() for page in range(pages)], [0] * tail_tokens

    def give_up(self, failure):
        assert self.failure is None
        self.failure = failure

    @property
    def worker_ids(self):
        return self.attempt.worker_ids if self.attempt else []


class Rig:
    """A worker's role is told by its first letter."""

    def __init__(self, *worker_ids, prefill_pool_tokens=1000):
        self.aborts, self.revisions = [], []
        self.dispatcher = Dispatcher(
            Settings("none", page_size=PAGE, restart_wait=60, disaggregation="always"),
            lambda request, attempt: None,
            lambda *abort: self.aborts.append(abort),
            lambda *revision: self.revisions.append(revision),
        )
        self._pool_tokens = {"prefill": prefill_pool_tokens, "decode": 1000}
        for worker_id in worker_ids:
            self.add(worker_id)

    def add(self, worker_id, now_s=0, pool_tokens=None):
        role = "prefill" if worker_id.startswith("p") else "decode"
        self.dispatcher.add_worker(worker_id, role, PAGE, pool_tokens or self._pool_tokens[role])
        self.dispatcher.advance(now_s)
        self.dispatcher.check()

    def lose(self, worker_id, now_s=0):
        self.dispatcher.lose_worker(worker_id, now_s)
        self.dispatcher.check()

    def restart(self, worker_id, times=1):
        for _ in range(times):
            self.lose(worker_id)
            self.add(worker_id)

    def open(self, name, now_s=0):
        self.dispatcher.open(request := Request(name, 10, 500), now_s)
        return request

    def gain(self, request, tokens=1, skipped_tokens=0, handed_off=True):
        """Returns whether the client gets them."""
        attempt = request.attempt
        position = request.output_tokens - attempt.start_tokens + skipped_tokens
        progress = Progress(attempt.id, position, tokens, False, handed_off)
        heard = self.dispatcher.record_progress(attempt.route.decode, progress, 0)
        self.dispatcher.check()
        return heard is request


def test_a_lost_workers_request_goes_on_from_its_tokens_and_its_late_ones_are_ignored():
    rig = Rig("d0")
    request = rig.open("a")
    rig.gain(request, 5)
    old_id = request.attempt.id
    rig.restart("d0")
    assert (request.attempt.start_tokens, request.recoveries) == (5, 1)
    assert rig.dispatcher.record_progress("d0", Progress(old_id, 0, 1, False, False), 0) is None
    assert rig.gain(request)
    assert request.output_tokens == 6


def test_a_repeat_is_dropped_and_a_gap_starts_a_new_attempt():
    rig = Rig("d0")
    request = rig.open("a")
    rig.gain(request, 2)
    attempt = request.attempt
    assert not rig.gain(request, skipped_tokens=-1)
    assert request.attempt is attempt
    assert not rig.gain(request, skipped_tokens=1)
    assert rig.aborts == [("d0", attempt.id)]
    assert (request.attempt.start_tokens, request.losses) == (2, 0)


def test_a_prefill_workers_loss_moves_only_requests_whose_pages_have_not_arrived():
    rig = Rig("p0", "d0")
    arrived, waiting = rig.open("a"), rig.open("b")
    rig.gain(arrived)
    rig.lose("p0")
    assert (arrived.attempts, arrived.losses) == (1, 0)
    assert (waiting.attempts, waiting.worker_ids) == (2, ["d0"])


def test_a_decode_worker_that_computed_the_prompt_frees_the_prefill_worker():
    rig = Rig("p0", "d0")
    request = rig.open("a")
    assert rig.gain(request, handed_off=False)
    assert rig.aborts == [("p0", request.attempt.id)]
    assert (request.first_route.prefill, request.recoveries) == (None, 1)


def test_a_prompt_that_has_outgrown_the_prefill_pool_is_computed_by_decode():
    rig = Rig("p0", "d0", prefill_pool_tokens=12)
    fitting, outgrown = rig.open("a"), rig.open("b")
    rig.gain(fitting, 2)
    rig.gain(outgrown, 3)
    rig.restart("d0")
    assert (fitting.worker_ids, outgrown.worker_ids) == (["p0", "d0"], ["d0"])


def test_suspects_take_turns_on_a_worker_and_hold_up_nobody_else():
    rig = Rig("d0")
    first, second = rig.open("a"), rig.open("b")
    rig.restart("d0", SUSPECT_LOSSES)
    assert (first.worker_ids, second.worker_ids, rig.open("c").worker_ids) == (["d0"], [], ["d0"])
    rig.gain(first, QUARANTINE_TOKENS - 1)
    assert not second.worker_ids
    rig.gain(first)
    assert second.worker_ids == ["d0"]


def test_a_request_that_keeps_killing_fails_alone():
    rig = Rig("d0")
    poison, bystander = rig.open("a"), rig.open("b")
    rig.restart("d0", SUSPECT_LOSSES + 1)
    assert poison.failure is None
    rig.restart("d0")
    assert (poison.failure, bystander.failure) == ("kills_workers", None)
    assert bystander.worker_ids == ["d0"]


def test_a_suspect_is_not_failed_by_a_request_that_was_there_at_both_losses():
    rig = Rig("d0")
    suspect = rig.open("a")
    rig.restart("d0", SUSPECT_LOSSES)
    poison = rig.open("b")
    rig.restart("d0")
    assert (suspect.worker_ids, poison.worker_ids, rig.open("c").worker_ids) == (["d0"], [], ["d0"])
    rig.gain(suspect, quarantine_tokens(suspect.losses))
    assert poison.worker_ids == ["d0"]


def test_a_second_quarantine_waits_for_a_worker_without_the_co_located_requests():
    rig = Rig("d0")
    suspect = rig.open("a")
    rig.restart("d0", SUSPECT_LOSSES)
    other = rig.open("b")
    rig.restart("d0")
    rig.dispatcher.pause(suspect, 0)
    rig.dispatcher.resume(suspect, 0)
    assert (suspect.worker_ids, other.worker_ids) == ([], ["d0"])
    rig.add("d1")
    assert suspect.worker_ids == ["d1"]


def test_a_second_quarantine_survives_one_loss_of_a_co_located_requests_other_worker():
    rig = Rig("p0", "d0")
    suspect = rig.open("a")
    rig.restart("d0", SUSPECT_LOSSES)
    rig.open("b")
    rig.restart("p0")
    rig.dispatcher.mark_alive("d0")
    rig.restart("d0")
    assert suspect.failure is None
    rig.restart("d0")
    assert suspect.failure == "kills_workers"


def test_once_the_culprit_has_failed_its_bystanders_have_short_quarantines():
    rig = Rig("d0")
    poison, first, second = map(rig.open, "abc")
    rig.restart("d0", SUSPECT_LOSSES)
    first.losses = second.losses = SUSPECT_LOSSES + 2
    rig.restart("d0", 2)
    assert poison.failure == "kills_workers"
    rig.gain(first, QUARANTINE_TOKENS)
    assert (first.worker_ids, second.worker_ids) == (["d0"], ["d0"])


def test_a_passed_quarantine_clears_its_losses():
    rig = Rig("d0")
    request = rig.open("a")
    rig.restart("d0", SUSPECT_LOSSES + 1)
    rig.gain(request, quarantine_tokens(request.losses))
    rig.restart("d0", 2)  # one after the quarantine, and one in the next
    assert request.failure is None


def test_a_request_that_kills_only_after_each_quarantine_fails_too():
    rig = Rig("d0")
    request = rig.open("a")
    for _ in range(SUSPECT_LOSSES + 3):
        assert request.failure is None
        rig.gain(request, QUARANTINE_TOKENS)
        rig.restart("d0")
    assert request.failure == "kills_workers"


@pytest.mark.parametrize("requests", [1, 32])
def test_a_lost_node_counts_once_in_whatever_order_its_workers_are_noticed(requests):
    workers = [f"{role}{number}" for role in "pd" for number in range(4)]
    for seed in range(20):
        rig = Rig(*workers)
        opened = [rig.open(str(number)) for number in range(requests)]
        for worker_id in random.Random(seed).sample(workers, len(workers)):
            rig.lose(worker_id)
        rig.add("d0")
        assert all((request.losses, request.worker_ids) == (1, ["d0"]) for request in opened)


@pytest.mark.parametrize("returns", [True, False])
def test_a_request_waits_for_a_pool_that_fits_it(returns):
    rig = Rig("d0")
    large = rig.open("a")
    rig.add("d1", pool_tokens=100)
    rig.lose("d0", now_s=100)
    rig.dispatcher.open(small := Request("b", 10, 90), 101)
    assert (large.worker_ids, small.worker_ids, rig.dispatcher.gives_up_s) == ([], ["d1"], 160)
    if returns:
        rig.add("d0", now_s=159)
    rig.dispatcher.advance(160)
    assert (large.failure, large.worker_ids) == ((None, ["d0"]) if returns else ("no_worker", []))
    assert (small.failure, rig.dispatcher.gives_up_s) == (None, None)


def test_the_wait_for_a_drained_worker_starts_when_it_leaves():
    rig = Rig("d0")
    request = rig.open("a")
    rig.dispatcher.drain_worker("d0", 0)
    rig.lose("d0", now_s=100)
    assert (request.failure, rig.dispatcher.gives_up_s) == (None, 160)


def test_a_draining_worker_gets_no_requests_and_its_end_blames_none():
    rig = Rig("d0")
    request = rig.open("a")
    for number in range(10):
        rig.add(f"d{number + 1}")
        rig.dispatcher.drain_worker(f"d{number}", 0)
        assert request.worker_ids == [f"d{number}"]
        assert rig.open(f"new{number}").worker_ids == [f"d{number + 1}"]
        rig.lose(f"d{number}")
    assert (request.worker_ids, request.losses) == (["d10"], 0)


@pytest.mark.parametrize("returns", [True, False])
def test_requests_wait_for_a_decode_worker_from_the_outages_start(returns):
    rig = Rig("p0", "d0")
    early = rig.open("a")
    rig.lose("d0", now_s=100)
    late = rig.open("b", now_s=159)
    assert (rig.dispatcher.gives_up_s, early.failure, late.failure) == (160, None, None)
    if returns:
        rig.add("d0", now_s=159)
    rig.dispatcher.advance(160)
    for request in (early, late, rig.open("c", now_s=161)):
        expected = (None, ["p0", "d0"]) if returns else ("no_worker", [])
        assert (request.failure, request.worker_ids) == expected


def test_a_paused_request_holds_no_worker_and_a_released_one_never_resumes():
    rig = Rig("d0")
    request = rig.open("a")
    rig.gain(request, 3)
    rig.dispatcher.pause(request, 0)
    rig.restart("d0")
    assert (request.worker_ids, request.losses, len(rig.aborts)) == ([], 0, 1)
    rig.dispatcher.resume(request, 0)
    assert request.attempt.start_tokens == 3
    rig.dispatcher.release(request, 0)
    rig.dispatcher.resume(request, 0)
    assert (request.worker_ids, rig.dispatcher.requests) == ([], {})


def _outage(rig, requests):
    rig.dispatcher.lose_worker("d0", 0)
    opened = [rig.open(str(number)) for number in range(requests)]
    rig.add("d0")
    return opened


def _small_pool(rig, requests):
    rig.add("d1", pool_tokens=100)
    return _outage(rig, requests)


def _suspects(rig, requests):
    opened = [rig.open(str(number)) for number in range(requests)]
    rig.restart("d0", SUSPECT_LOSSES)
    for request in opened:
        passing = Progress(request.attempt.id, 0, QUARANTINE_TOKENS, False, False)
        rig.dispatcher.record_progress("d0", passing, 0)
    return opened


def _co_located(rig, requests):
    suspect = rig.open("suspect")
    rig.restart("d0", SUSPECT_LOSSES)
    opened = [rig.open(str(number)) for number in range(requests)]
    rig.restart("d0")
    for _ in range(requests):
        rig.dispatcher.release(rig.open("passer-by"), 0)
    assert not any(request.worker_ids for request in opened)
    rig.dispatcher.release(suspect, 0)
    return opened


@pytest.mark.parametrize("wait", [_outage, _small_pool, _suspects, _co_located])
def test_ten_times_the_waiting_requests_take_about_ten_times_the_work(wait, monkeypatch):
    reads = []

    def counted(request, name):
        reads.append(name)
        return object.__getattribute__(request, name)

    monkeypatch.setattr(Request, "__getattribute__", counted, raising=False)

    def work(requests):
        reads.clear()
        assert all(request.worker_ids == ["d0"] for request in wait(Rig("d0"), requests))
        return len(reads)

    assert work(400) < 13 * work(40)
