"""The arithmetic of `kvrelay bench`, on times that the tests make up."""

import pytest
from pytest import approx

from bench.load.driver import Log
from bench.load.reply import MAX_LINE_BYTES, Failed, Failure, Reply, StreamReader
from bench.load.report import compare
from bench.load.result import Targets, summarise
from bench.report.comparison import Run
from benchmarks.harness.mock_server import delta, event
from tests.bench.stand_in import DONE, usage


def read(sent_s, *timed):
    reply = Reply(sent_s, asked_tokens=5, prompt_tokens=100)
    reader = StreamReader(reply)
    for time_s, part in timed:
        reader.feed(part, time_s)
    reader.end(time_s)
    reply.ended_s = time_s
    return reply


def paced(sent_s, ttft_s, gap_s):
    times_s = [sent_s + ttft_s + index * gap_s for index in range(5)]
    words = [(time_s, delta(content="a")) for time_s in times_s]
    return read(sent_s, *words, (times_s[-1], usage(100, 5) + DONE))


def warnings(log):
    return compare("", "", [Run({}, summarise(log, Targets()))])[1].warnings


@pytest.mark.parametrize(
    "first",
    [
        delta(content="a"),
        delta(reasoning="a"),
        delta(reasoning_content="a"),
        delta(tool_calls=[{"index": 0}]),
        event(choices=[{"text": "a"}]),
    ],
)
def test_the_first_token_is_not_a_role_a_comment_or_an_empty_chunk(first):
    opening = b": ping\n\nevent: message\n" + delta(role="assistant", content="") + event()
    assert read(10, (11, opening), (13, first), (14, DONE)).ttft_s == 3


def test_each_piece_of_reasoning_or_arguments_is_a_token_and_no_keep_alive_is():
    def call(**function):
        return delta(tool_calls=[{"index": 0, "function": function}])

    keepalive, thought = b": keep-alive\n\n", delta(reasoning="a", reasoning_content="a")
    parts = [keepalive, thought, call(name="f", arguments=""), keepalive, call(arguments="{")]
    parts += [call(arguments="}"), call(name=None, arguments=""), delta("tool_calls") + DONE]
    reply = read(0, *enumerate(parts, 1))
    assert (list(reply.chunks_s), reply.output_tokens) == ([2, 3, 5, 6], 4)


def test_tokens_that_share_a_chunk_share_its_gap():
    chunks = [(1, delta(content="a")), (3, delta(content="b c")), (5, delta("length", content="d"))]
    found = summarise(Log(0, 5, [read(0, *chunks, (5, usage(9, 5)))]), Targets())
    assert (found.itl_p50_s, found.gap_p50_s, found.output_tokens) == (1, 2, 5)


def test_tokens_with_no_text_are_not_taken_for_fast_ones():
    ending = (9, delta("length") + usage(9, 5))
    assert read(0, (1, delta(content="a")), ending).itl_s == 2
    silent = read(0, (1, delta(role="assistant")), ending)
    assert (silent.ttft_s, silent.itl_s) == (9, None)


def test_a_stream_may_be_split_anywhere_and_spelled_otherwise():
    text = 'data:{"choices":[{"text":"é\u2028"}]}\r\n\r\n'.encode() + usage(7, 1) + b"data: [DONE]"
    reply = read(0, *((1, bytes([byte])) for byte in text))
    assert (len(reply.chunks_s), reply.prompt_tokens, reply.completed) == (1, 7, True)


def test_an_endless_line_is_given_up():
    with pytest.raises(Failed, match="16 MiB"):
        read(0, (1, b"data: " + bytes(MAX_LINE_BYTES)))


def test_failed_and_unfinished_requests_are_in_no_time_or_rate():
    done = [paced(10, 1, 0.5), paced(10, 2, 0.1), paced(15, 4, 0.1)]
    failed, unfinished = paced(10, 0.001, 0.001), paced(10, 0.001, 0.001)
    failed.failure, unfinished.ended_s = Failure("cut_short", "lost"), None
    found = summarise(Log(10, 20, [failed, *done, unfinished]), Targets(ttft_s=3, itl_s=0.2))
    assert (found.requests, found.completed, found.failed, found.unfinished) == (5, 3, 1, 1)
    assert (found.ttft_p50_s, found.ttft_p90_s) == approx((2, 3.6))
    assert (found.itl_mean_s, found.gap_p99_s) == approx((0.7 / 3, 0.5))
    assert found.latency_p50_s == approx(3)
    assert (found.requests_per_s, found.output_tokens_per_s) == (0.3, 1.5)
    assert found.tokens_per_s == 31.5
    assert (found.goodput_per_s, found.goodput_share) == (0.1, 0.25)
    assert sum(part.prompt_tokens for part in found.timeline) == 300
    assert sum(part.failed for part in found.timeline) == 1
    assert [found.timeline[at].open_requests for at in (1, 24, 36)] == approx([3, 1, 2])


def test_the_table_accounts_for_requests_that_were_open_at_an_interrupt():
    log = Log(0, 9, [paced(0, 1, 1), Reply(0, 5, 100)], interrupted=True)
    counts = compare("", "", [Run({}, summarise(log, Targets()))])[0].sections()[0]
    assert counts["Requests"] + counts["  completed"] + counts["  unfinished"] == ["2", "1", "1"]


def test_a_client_that_falls_behind_says_so():
    replies = [paced(0, 1, 1)]
    assert warnings(Log(0, 9, replies, lags_s=[0.01], cpu_share=0.5)) == []
    late, busy = warnings(Log(0, 9, replies, lags_s=[0.4], cpu_share=0.95))
    assert "could not keep its schedule: requests left 0.400 s late" in late
    assert "95% of a core" in busy
