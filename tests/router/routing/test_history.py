import random
import tracemalloc
from itertools import count

import pytest

from router.routing.history import ConversationTracker, PrefixHistory

_numbers = count()


class Tracker(ConversationTracker):
    def send(self, keys, now_s):
        prefix_history, _ = self.trace_back(keys, now_s)
        self.note(keys, prefix_history, None, now_s)
        return prefix_history


def fresh(pages):
    return [next(_numbers).to_bytes(16) for _ in range(pages)]


def test_turns_are_counted_with_what_each_took_from_the_last():
    conversations, first = Tracker(), fresh(21)
    second = first + fresh(6)
    assert conversations.send(first, 1.0) == PrefixHistory()
    assert conversations.send(second, 5.0) == PrefixHistory(1, 21, 4.0, 0)
    assert conversations.send(second + fresh(900), 5.5) == PrefixHistory(2, 27, 0.5, 0)


def test_a_turn_may_add_less_than_a_page():
    conversations, keys = Tracker(), fresh(3)
    assert [conversations.send(keys, 0).turns for _ in range(3)] == [0, 1, 2]


def test_a_prompt_without_a_whole_page_has_no_past():
    conversations = Tracker()
    assert [conversations.send([], now_s) for now_s in (0, 1)] == [PrefixHistory(), PrefixHistory()]


@pytest.mark.parametrize("pages", [2, 7, 64, 1025])
def test_a_template_may_rewrite_the_last_page(pages):
    conversations, first = Tracker(), fresh(pages)
    conversations.send(first, 0)
    assert conversations.send(first[:-1] + fresh(9), 1)[:2] == (1, pages - 1)


@pytest.mark.parametrize("system_pages", [1, 23, 700])
@pytest.mark.parametrize("question_pages", [0, 1, 5])
def test_a_system_prompt_is_no_conversation(system_pages, question_pages):
    conversations, system = Tracker(), fresh(system_pages)
    for _ in range(2):
        conversations.send(system + fresh(2), 0)
    for now_s in range(1, 6):
        prefix_history = conversations.send(system + fresh(question_pages), now_s)
        assert prefix_history == (0, system_pages, 1, system_pages)


def test_questions_of_one_page_do_not_pass_for_rewritten_turns():
    conversations, document = Tracker(), fresh(40)
    turns = [conversations.send(document + fresh(1), 0).turns for _ in range(6)]
    assert turns[2:] == [0] * 4  # the second cannot be told from one


def test_interleaved_conversations_behind_one_system_prompt_stay_apart():
    rng, conversations, system = random.Random(0), Tracker(), fresh(625)
    for _ in range(2):
        conversations.send(system + fresh(2), 0)
    last = {}
    for now_s in range(1, 600):
        user = rng.randrange(30)
        keys, turns, then_s = last.get(user, (system, 0, None))
        prompt = keys + fresh(rng.randint(2, 90))
        prefix_history = conversations.send(prompt, now_s)
        assert (prefix_history.turns, prefix_history.known_pages, prefix_history.shared_pages) == (
            turns,
            len(keys),
            625,
        )
        assert not turns or prefix_history.idle_s == now_s - then_s
        last[user] = prompt, turns + 1, now_s


def test_part_of_a_prompt_is_found_to_within_half_of_the_rest():
    first = fresh(300)
    for common_pages in range(300):
        conversations = Tracker()
        conversations.send(first, 0)
        known_pages = conversations.send(first[:common_pages] + fresh(50), 1).known_pages
        assert 0 <= common_pages - known_pages <= (300 - known_pages) / 2


def test_the_idle_are_forgotten_and_the_active_are_not():
    conversations, idle, active = Tracker(max_marks=200), fresh(20), fresh(20)
    conversations.send(idle, 0)
    for turns in range(100):
        active = active + fresh(1)
        assert conversations.send(active, 0).turns == turns
        conversations.send(fresh(20), 0)
    assert conversations.send(idle + fresh(1), 0) == PrefixHistory()


def test_memory_stops_growing():
    conversations = Tracker(max_marks=500)
    tracemalloc.start()
    try:
        for _ in range(2000):
            conversations.send(fresh(40), 0)
        assert tracemalloc.get_traced_memory()[0] < 300_000
    finally:
        tracemalloc.stop()
