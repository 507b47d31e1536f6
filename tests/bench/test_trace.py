import gzip
import json
import math

import pytest

from bench.sim.source import Case
from bench.sim.trace import replay
from bench.traces import reader
from bench.traces.reader import read_trace
from router.tenants.tenant import DEFAULT_TENANT, Tenant
from wire.errors import StartupError
from wire.settings import Settings


def row(timestamp=0, input_length=1200, output_length=5, hash_ids=(1, 2, 3), **more):
    lengths = {"input_length": input_length, "output_length": output_length}
    return json.dumps({"timestamp": timestamp, **lengths, "hash_ids": hash_ids, **more})


ROWS = [row(1000), row(1000, hash_ids=[1, 4, 5]), row(1000, output_length=700), row(3500)]
CLEAN = "\n".join(ROWS) + "\n"


@pytest.fixture
def turns_of(tmp_path):
    def read(content, page_size=512, load=1.0):
        file = tmp_path / "trace.jsonl"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        traffic = replay(read_trace(file), Case(Settings("m", page_size=page_size), load))
        turns = [turn for [turn] in traffic.conversations]
        assert len(turns) == traffic.requests
        return turns

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        "\n \t\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.rstrip(),
        "\n".join(reversed(ROWS)),
        CLEAN.replace("1200", "1200.0").replace("{", '{"note": "a\u2028b", '),
        CLEAN.replace("{", '{"chat_id": 1, "parent_chat_id": -1, '),
        CLEAN.replace("[1,", "[1.0,"),
        CLEAN.replace("[1,", '["1",').replace("1200", '"1200"').replace("3500", '"3500.0"'),
        CLEAN.replace(" ", "\xa0").replace("{", "\ufeff{"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("1000", "-1000").replace("3500", "1500"),
    ],
    ids=[
        "bom",
        "crlf",
        "blank lines",
        "no last newline",
        "reversed, with ties",
        "other fields",
        "converted from Qwen-Bailian",
        "float ids",
        "quoted",
        "odd spaces",
        "utf-16",
        "earlier origin",
    ],
)
def test_a_trace_as_people_save_it_reads_as_the_clean_one(turns_of, content):
    assert turns_of(content) == turns_of(CLEAN)


def test_times_count_from_the_first_request_and_shrink_with_the_load(turns_of):
    assert [turn.delay_s for turn in turns_of(CLEAN)] == [0, 0, 0, 2.5]
    assert [turn.delay_s for turn in turns_of(CLEAN, load=2)] == [0, 0, 0, 1.25]


@pytest.mark.parametrize("page_size", [16, 100, 512, 1024])
@pytest.mark.parametrize(
    ("hash_ids", "shared_tokens"),
    [([1, 2, 3], 1200), ([1, 2, 9], 1024), ([1, 9, 3], 512), ([9, 2, 3], 0)],
)
def test_requests_share_the_pages_of_their_common_blocks_alone(
    turns_of, page_size, hash_ids, shared_tokens
):
    rows = row(0, output_length=900), row(1, output_length=900, hash_ids=hash_ids)
    first, second = turns_of("\n".join(rows), page_size)
    assert len(set(first.keys)) == len(set(second.keys)) == 2100 // page_size
    assert set(first.keys) & set(second.keys) == set(first.keys[: shared_tokens // page_size])


def test_prompts_have_one_tail_only_if_their_last_blocks_are_equal(turns_of):
    first, again, other, _ = turns_of(CLEAN)
    assert first.tail_id == again.tail_id != other.tail_id


def test_a_row_names_its_session_and_how_its_answer_ended(turns_of):
    written = [("a", "tool_calls"), (7, "tool_use"), (None, "max_tokens"), ("", "end_turn")]
    written += [(math.nan, math.nan), ("a", {"type": "length", "length": 5})]
    rows = [row(n, session_id=s, finish_reason=f) for n, (s, f) in enumerate(written)]
    assert [(turn.session_id, turn.finish_reason) for turn in turns_of("\n".join(rows))] == [
        ("a", "tool_calls"),
        ("7", "tool_calls"),
        ("", "length"),
        ("", "stop"),
        ("", "stop"),
        ("a", "length"),
    ]


@pytest.mark.parametrize("page_size", [16, 48, 256])
@pytest.mark.parametrize("block_tokens", [16, 64, 100, 1024])
@pytest.mark.parametrize("names_partial", [True, False])
def test_the_size_of_a_block_is_found_from_the_rows(
    turns_of, page_size, block_tokens, names_partial
):
    own = [list(range(start, start + 199 + names_partial)) for start in (1000, 2000)]
    # The last ids are equal, as where an id names a block's own text.
    rows = [row(0, 204 * block_tokens + 7, 1, [1, 2, 3, 4, *ids, 5]) for ids in own]
    first, second = turns_of("\n".join(rows), page_size)
    shared_pages = 4 * block_tokens // page_size
    assert set(first.keys) & set(second.keys) == set(first.keys[:shared_pages])
    assert first.tail_id != second.tail_id


def test_a_size_that_the_rows_leave_open_must_be_stated(tmp_path):
    file = tmp_path / "trace.jsonl"
    file.write_text(row(input_length=200, hash_ids=[1, 2, 3]) + "\n" + row(1, 190, 1, [1, 2, 3]))
    with pytest.raises(StartupError, match=r"fit blocks of 67 .* pass --trace-block-size"):
        read_trace(file)
    assert read_trace(file, block_tokens=80).block_tokens == 80
    with pytest.raises(StartupError, match=r"line 1: .* needs 13, one for each block of 16"):
        read_trace(file, block_tokens=16)


def test_an_empty_answer_still_takes_a_token(turns_of):
    assert turns_of(row(output_length=0))[0].output_tokens == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (row()[:-5], "not valid JSON"),
        ("[", "not valid JSON .it opens an array"),
        ("```json", "not valid JSON .it is a Markdown fence"),
        ("[1, 2]", "not a JSON object"),
        ('{"timestamp": 1, "input_length": 2}', "missing output_length, hash_ids"),
        (row(timestamp="noon"), "timestamp is 'noon'"),
        (row(timestamp=float("nan")), "timestamp is nan"),
        (row(timestamp=1_700_000_000_000), "timestamp is over 366 days after that of line 1"),
        (row(input_length=0), "input_length is 0"),
        (row(input_length=True), "input_length is True"),
        (row(input_length=1.2), "input_length is 1.2, but should be a whole number"),
        (row(output_length=10**9), "output_length is 1000000000, .* to 1,000,000"),
        (row(hash_ids=[1, None, 3]), "hash_ids is .* a list of integers"),
        (row(hash_ids=[1, 2.5, 3]), "hash_ids is .* a list of integers"),
        (row(hash_ids=[1, 2.0**60, 3]), "hash_ids has .* lost digits"),
        (row(input_length="1.200"), "input_length is '1.200'"),
        (row(session_id=["a"]), "session_id is"),
        (row(hash_ids=[1, 2]), "hash_ids has 2 ids, but an input_length of 1200 needs 3"),
        pytest.param("[" * 100_000, "its JSON is nested too deeply", id="deep"),
        (row(note="é").replace("\\u00e9", "é"), "not UTF-8"),
    ],
)
def test_a_broken_row_is_refused_with_its_line_and_the_cause(turns_of, line, cause):
    with pytest.raises(StartupError, match=f"trace.jsonl, line 3: {cause}"):
        turns_of(f"{row()}\r\n\r\n{line}\r\n{row()}".encode("latin-1"))


def test_a_file_that_is_no_trace_is_refused(turns_of, tmp_path, monkeypatch):
    with pytest.raises(StartupError, match="holds no requests"):
        turns_of("\n\n")
    with pytest.raises(StartupError, match="unpack the file"):
        turns_of(gzip.compress(CLEAN.encode()))
    with pytest.raises(StartupError, match=r"cannot read .*No such file"):
        read_trace(tmp_path / "absent")
    monkeypatch.setattr(reader, "MAX_TRACE_BYTES", len(CLEAN) - 1)
    with pytest.raises(StartupError, match="too large for a trace"):
        turns_of(CLEAN)


def test_a_rows_tenant_has_its_weight_from_the_tenants_file(tmp_path):
    file = tmp_path / "trace.jsonl"
    written = ["red ", 7, 7.0, "7", None, ""]
    file.write_text("\n".join(row(time, tenant=name) for time, name in enumerate(written)))
    traffic = replay(read_trace(file), Case(Settings("m"), tenants=(Tenant("red", 3),)))
    tenants = [turn.tenant for [turn] in traffic.conversations]
    assert tenants == [Tenant("red", 3), *[Tenant("7")] * 3, *[DEFAULT_TENANT] * 2]


@pytest.mark.parametrize("tenant", [["a"], True, 1.5, "a\x1b[2J", "a" * 300])
def test_a_tenant_that_is_no_name_is_refused_with_its_line(turns_of, tenant):
    with pytest.raises(StartupError, match="line 2: tenant is"):
        turns_of(f"{row()}\n{row(tenant=tenant)}")
