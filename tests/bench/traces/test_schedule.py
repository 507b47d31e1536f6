from bench.traces.conversations import conversations_of
from bench.traces.schedule import TracePace, schedule
from bench.traces.trace import Trace, TraceRow


def row(time_s, session_id, output_tokens=60, **more):
    return TraceRow(time_s * 1000, [0], 1, output_tokens, session_id=session_id, **more)


TRACE = Trace(
    [
        row(100, "a", output_tokens=120),
        row(102, "b", output_tokens=6000),
        row(104, "a", tenant="other"),
        row(110, "a", answer_s=4),
        row(112, "b"),
        row(120, "a"),
    ],
    512,
)


def sent(**pace):
    clients = schedule(TRACE, TracePace(**pace))
    return [[(due.number, due.delay_s) for due in dues] for dues in clients]


def test_an_open_loop_sends_each_row_at_its_time():
    assert sent() == [[pair] for pair in enumerate([0, 2, 4, 10, 12, 20])]


def test_a_pause_is_the_gap_less_the_original_answers_time():
    assert sent(closed_loop=True) == [[(0, 0), (3, 8), (5, 6)], [(1, 2), (4, 0)], [(2, 4)]]
    assert sent(closed_loop=True, load=2)[0] == [(0, 0), (3, 4), (5, 3)]
    assert sent(closed_loop=True, load=2, think_time=7)[1] == [(1, 1), (4, 7)]


def test_the_client_that_is_free_first_takes_the_next_conversation():
    first, second = schedule(TRACE, TracePace(closed_loop=True, clients=2))
    assert [(due.number, due.delay_s) for due in second] == [(1, 0), (4, 0), (2, 0)]
    assert [due.number for due in first] == [0, 3, 5]
    assert len(sent(closed_loop=True, clients=9)) == 3


def test_without_sessions_a_prompt_follows_the_one_that_it_extends():
    prompts = [[0, 1, 2], [0, 3, 4], [0, 1, 5, 6], [0, 1, 7, 8], [0, 1, 5, 9, 10], [0, 3, 11]]
    rows = [TraceRow(time, ids, 10 * len(ids) - 5, 4) for time, ids in enumerate(prompts)]
    assert conversations_of(Trace(rows, 10)) == [[0, 2, 4], [1], [3], [5]]


def test_turns_with_one_timestamp_go_from_the_shortest_prompt_whatever_their_ids():
    for session_id in "a", "":
        prompts = [0, 1, 9], [0, 1, 8, 7], [0, 1, 8, 6, 5]
        rows = sorted(
            TraceRow(0, ids, 10 * len(ids) - 5, 4, session_id=session_id) for ids in prompts
        )
        assert conversations_of(Trace(rows, 10)) == [[2, 1, 0]]
