"""The public formats, in files of made-up rows."""

import json

import pytest
from pytest import approx

from bench.traces import reader
from bench.traces.reader import TraceWindow, read_trace
from wire.errors import StartupError

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURST = """\
Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type
700.0,a,3,GPT-4,100,20,120,Conversation log
701.0,,1,ChatGPT,500,9,509,API log
702.0,,0,ChatGPT,0,0,0,API log
703.0,,1,ChatGPT,600,9,609,API log
710.0,a,2,GPT-4,130,20,150,Conversation log
715.0,a,0,GPT-4,170,0,170,Conversation log
720.0,a,2,GPT-4,140,20,160,Conversation log
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *window, **more):
        (tmp_path / "trace").write_text(text)
        return read_trace(tmp_path / "trace", TraceWindow(*window), **more)

    return read


def times_s(trace):
    return [(row.timestamp_ms - trace.rows[0].timestamp_ms) / 1000 for row in trace.rows]


def bailian(*links):
    sizes = {"input_length": 20, "output_length": 3, "type": "text", "hash_ids": [0, 1]}
    return "\n".join(
        json.dumps({"chat_id": chat, "parent_chat_id": parent, "timestamp": time_s, **sizes})
        for chat, parent, time_s in links
    )


def test_bailian_has_seconds_small_blocks_and_sessions_by_parent(read):
    trace = read(
        bailian((5, 4, 2.5), (0, -1, 0.125), (1, -1, 1), (4, 0, 2.5), (6, 0, 3), (8, 7, 4))
    )
    assert (trace.block_tokens, times_s(trace)) == (16, [0, 0.875, 2.375, 2.375, 2.875, 3.875])
    assert [row.session_id for row in trace.rows] == list("010007")


def test_parents_in_a_cycle_are_one_session(read):
    rows = read(bailian((1, 2, 0), (2, 3, 1), (3, 1, 2))).rows
    assert len({row.session_id for row in rows}) == 1


@pytest.mark.parametrize(
    "times",
    [
        ("2023-12-31 23:59:59.7500000", "2024-01-01 00:00:01.0000000"),
        ("2024-03-09 10:00:00.750000+00:00", "2024-03-09 10:00:02+00:00"),
        ("2024-03-09T10:00:00.750Z", "2024-03-09T11:00:02+01:00"),
    ],
)
def test_azure_has_dates_and_shares_nothing(read, times):
    trace = read(AZURE + "{},900,0\n{},900,7".format(*times))
    first, second = trace.rows
    assert times_s(trace) == approx([0, 1.25])
    assert (first.input_tokens, first.output_tokens, second.output_tokens) == (900, 1, 7)
    assert first.hash_ids != second.hash_ids


def test_burstgpt_leaves_out_failures_and_extends_a_prompt_only_where_it_has_room(read):
    trace = read(BURST)
    assert times_s(trace) == [0, 1, 3, 10, 20]
    assert [row.hash_ids for row in trace.rows] == [[0], [1], [2], [0], [4]]
    assert [row.answer_s for row in trace.rows] == [3, 1, 1, 2, 2]
    assert trace.notes[-1] == "less 2 failed requests"


def test_burstgpts_first_files_have_no_sessions(read):
    trace = read("Timestamp,Model,Request tokens,Response tokens\n5,GPT-4,10,2\n65,GPT-4,90,2")
    assert (times_s(trace), [row.hash_ids for row in trace.rows]) == ([0, 60], [[0], [1]])


@pytest.mark.parametrize(
    "text",
    [
        BURST.replace(",", ";").replace(".0", ",0"),
        BURST.replace(",", "\t").replace("\n", "\t\t\r\n"),
        "My export\n,,,\n" + BURST + ",,,,,,,\n",
        BURST.replace("Request tokens", '" request_tokens"').replace("API log", '"API,\nlog"'),
        BURST.replace("710.0", BURST.splitlines()[0] + "\n710.0").replace(",500,", ",5E+02,"),
    ],
    ids=["semicolons", "tabs", "title", "quotes", "joined"],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, text):
    assert read(text) == read(BURST)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (AZURE + "03/04/2024 10:00,5,5", "line 2: TIMESTAMP is '03/04/2024 10:00', but should be"),
        (AZURE + "2024-03-04 10:00,1,500,5", "line 2: it has 4 cells, but the header has 3"),
        (AZURE + '2024-03-04 10:00,"1,500",5', "line 2: ContextTokens is '1,500'"),
        (AZURE, "holds no requests"),
        (AZURE + "2024-03-04 10:00,0,0", "no requests but failed ones"),
        ("TIMESTAMP,ContextTokens\n", "line 1: the header is like Azure's, but lacks Generated"),
        (AZURE.replace("\n", ",Timestamp\n"), "two columns are named TIMESTAMP"),
        (BURST.replace("API log", '"API log', 1), "stray quote"),
        ("a,b\n1,2", "no known format"),
        ("# mine\n" + bailian((1, -1, 0)), "line 2: what is above it is not valid JSON"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0", "`git lfs pull`"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(StartupError, match=cause):
        read(text)


def test_a_window_of_a_file_that_is_too_large_is_read_no_further_than_needed(read, monkeypatch):
    text = AZURE + "".join(f"2024-03-04 10:00:{s:02}.1,{s + 1},1\n" for s in range(60)) + "broken"
    monkeypatch.setattr(reader, "MAX_TRACE_BYTES", 500)
    monkeypatch.setattr(reader, "_ROWS_PAST_WINDOW", 5)
    assert [row.input_tokens for row in read(text, 30, 33).rows] == [31, 32, 33]
    for window in ((), (1,)):
        with pytest.raises(StartupError, match=r"too large .* --trace-end"):
            read(text, *window)
    monkeypatch.setattr(reader, "MAX_TABLE_ROWS", 2)
    with pytest.raises(StartupError, match="line 34: the rows up to here are over 2, too large"):
        read(text, 30, 33)


def test_a_window_needs_the_earliest_row_first(read):
    assert times_s(read(bailian((1, -1, 0), (2, -1, 9), (3, -1, 1)), 0, 5)) == [0, 1]
    with pytest.raises(StartupError, match="line 2: it is earlier than the first row"):
        read(bailian((1, -1, 9), (2, -1, 0)), 0, 5)
