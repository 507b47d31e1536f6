"""What `kvrelay bench` sends, as a server sees it."""

import asyncio
import json
import shlex
from itertools import takewhile

import pytest
import tokenizers

from bench.load.client import Target, connected
from bench.load.driver import LoadDriver, Pace
from bench.load.prompts import WORDS, Writer
from bench.load.workloads import BenchTraffic, BenchTurn, PromptPart
from bench.sim.source import Case
from bench.sim.workloads import WORKLOADS
from tests.bench.stand_in import whole_answer
from wire.settings import Settings

IDS = "--token-ids 1000-30000"


def prompts(server):
    return [body["prompt"] for body in server.bodies]


def shared_tokens(first, second):
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))


def write_trace(folder, *rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    file = folder / "trace.jsonl"
    file.write_text("\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows))
    return file


def test_conversations_take_turns_in_rotation_with_exact_lengths(server):
    flags = "--conversations 16 --turns 4 --input-tokens 256 --output-tokens 16 --concurrency 1"
    assert server.figures(f"--workload multi-turn {flags} {IDS} --seed 0")["completed"] == 64
    sent = prompts(server)
    assert list(map(len, sent)) == [256 + 272 * turn for turn in range(4) for _ in range(16)]
    assert all(later[: len(early)] == early for early, later in zip(sent, sent[16:], strict=False))
    assert len({prompt[0] for prompt in sent}) == 16
    assert all(1000 <= token <= 30000 for prompt in sent for token in prompt)
    assert {request.path for request in server.requests} == {"/v1/completions"}


@pytest.mark.parametrize("pace", ["--concurrency 4", "--rate 1000"])
def test_a_chat_repeats_the_servers_own_answers(server, pace):
    server.figures(f"--turns 3 --conversations 1 --input-tokens 5 --output-tokens 2 {pace}")
    first, second, third = (body["messages"] for body in server.bodies)
    assert (third[:1], third[:3]) == (first, second)
    assert [message["role"] for message in third] == ["user", "assistant"] * 2 + ["user"]
    assert [message["content"] for message in third[1::2]] == [" 0 0", " 1 1"]
    assert [len(message["content"].split()) for message in third[::2]] == [5] * 3


def test_prefixes_are_shared_and_nothing_else_is(server):
    flags = "--prefixes 2 --prefix-tokens 40 --input-tokens 8 --requests 4 --concurrency 1"
    server.figures(f"--workload shared-prefix {flags} {IDS} --seed 0")
    first, *others = prompts(server)
    assert len(first) == 48
    assert [shared_tokens(first, other) for other in others] == [0, 40, 0]


def test_only_the_same_seed_repeats_a_prompt(server):
    flags = "--requests 1 --endpoint completions"
    seed = server.figures(flags)["settings"]["seed"]
    server.figures(f"{flags} --seed {seed}")
    found = server.figures(f"{flags} --warmup 1 --concurrency 1,2")
    first, again, *others = prompts(server)
    assert first == again
    assert len({prompt[:60] for prompt in (first, *others)}) == 4
    assert [run["requests"] for run in found["runs"]] == [1, 1]


@pytest.mark.parametrize("flags", ["--requests 2", "--conversations 2 --turns 2 --requests 2"])
def test_a_warm_up_may_be_longer_than_the_run(server, flags):
    assert server.figures(f"{flags} --warmup 5 --endpoint completions")["requests"] == 2
    assert len({prompt[:60] for prompt in prompts(server)}) == len(server.bodies) == 7


def test_a_trace_keeps_its_lengths_and_shares_its_blocks(server, tmp_path):
    rows = [(0, 1100, 3, [1, 2, 3]), (1, 9000, 1, list(range(18))), (86_400_000, 600, 2, [1, 7])]
    trace = write_trace(tmp_path, *rows)
    found = server.figures(f"{IDS} --seed 0 --max-model-len 2000 --concurrency 1 --trace", trace)
    first, second = prompts(server)
    assert (len(first), len(second), shared_tokens(first, second)) == (1100, 600, 512)
    assert [body["max_tokens"] for body in server.bodies] == [3, 2]
    assert found["traffic"] == "trace.jsonl, less 1 longer requests"


def write_sessions(folder, *sessions):
    rows = (
        {"timestamp": n, "input_length": 40, "output_length": n + 1, "hash_ids": [1, 2, n + 3]}
        | {"session_id": session, "finish_reason": "tool_calls"}
        for n, session in enumerate(sessions)
    )
    (folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "trace.jsonl"


def test_a_session_has_one_cache_key_a_run_and_tool_calls_are_not_claimed(server, tmp_path):
    trace = write_sessions(tmp_path, "a", "b", "a", None)
    found = server.figures(f"{IDS} --seed 0 --concurrency 1,1 --trace", trace)
    a, b, a_again, none, a_next_run, *_ = (body.get("prompt_cache_key") for body in server.bodies)
    assert (a, none, len({a, b, a_next_run})) == (a_again, None, 3)
    assert shared_tokens(*prompts(server)[:2]) == 32
    assert "tool calls are not replayed" in found["warnings"][-1]


def test_a_closed_loop_holds_a_turn_until_its_own_last_answer(server, tmp_path):
    other_began, events = asyncio.Event(), []

    async def answer(request, number, body):
        events.append(("began", row := body["max_tokens"] - 1))
        if row == 0:
            await other_began.wait()
        elif row == 2:
            other_began.set()
        events.append(("answered", row))
        return await whole_answer(request, number, body)

    server.answer = answer
    server.figures("--closed-loop --load 0.05 --trace", write_sessions(tmp_path, "a", "a", "b"))
    assert events.index(("answered", 0)) < events.index(("began", 1))


def test_turns_a_minute_count_up_to_the_time_limit(server, tmp_path):
    flags = "--closed-loop --clients 1,2 --think-time 999 --duration 120 --trace"
    runs = server.figures(flags, write_sessions(tmp_path, "a", "a", "b", "b"))["runs"]
    assert [run["turns_per_min"] for run in runs] == [0.5, 1]


@pytest.mark.parametrize("workload", ["random", "shared-prefix", "multi-turn", "chat"])
def test_the_flags_that_are_shown_repeat_the_run(server, workload):
    flags = f"--workload {workload} --requests 2 --concurrency 1 {IDS} --extra"
    shown = server.bench(flags, '{"user": "it\'s"}').stdout.splitlines()[-1]
    assert server.bench("", *shlex.split(shown.removeprefix("With"))).exit_code == 0
    assert server.bodies[:2] == server.bodies[2:]


def test_a_trace_keeps_its_times_and_load_scales_them(server, tmp_path):
    trace = write_trace(tmp_path, (5000, 9, 1, [1]), (5200, 9, 1, [2]))
    runs = server.figures("--load 0.001,2 --duration 150 --trace", trace)["runs"]
    assert [run["requests"] for run in runs] == [1, 2]


def test_the_simulators_workloads_send_the_simulators_requests(server):
    server.figures(f"--workload chat --concurrency 1 --requests 20 --seed 3 {IDS}")
    traffic = WORKLOADS["chat"].traffic(Case(Settings("any", page_size=16), seed=3))
    turns = [next(iter(turns)) for turns in traffic.conversations][:20]
    sent = prompts(server)
    assert list(map(len, sent)) == [turn.prompt_tokens for turn in turns]
    pages = [shared_tokens(turns[0].keys, turn.keys) for turn in turns[1:]]
    assert [shared_tokens(sent[0], prompt) // 16 for prompt in sent[1:]] == pages
    assert any(pages)


@pytest.mark.parametrize(("pace", "in_flight"), [("--concurrency 3", 3), ("--rate 5000", 150)])
def test_so_many_are_in_flight_and_a_rate_waits_for_no_answer(server, pace, in_flight):
    all_there, depths = asyncio.Barrier(in_flight), [0]

    async def answer(request, number, body):
        depths.append(depths[-1] + 1)
        await all_there.wait()
        depths.append(depths[-1] - 1)
        return await whole_answer(request, number, body)

    server.answer = answer
    assert server.figures(f"--requests 150 --output-tokens 1 {pace}")["completed"] == 150
    assert max(depths) == in_flight


def test_a_turn_that_is_due_does_not_wait_behind_one_that_is_not(server):
    def conversation(think_s, output_tokens):
        return iter(
            [
                BenchTurn([PromptPart("a", 1)], 1),
                BenchTurn([PromptPart("b", 1)], output_tokens, think_s),
            ]
        )

    async def run():
        traffic = BenchTraffic([conversation(9999, 2), conversation(0, 3)], 4)
        async with connected(Target(f"{server.url}/v1", "only")) as client:
            driver = LoadDriver(
                client, Writer("", True, None), Pace(1, duration_s=999), lambda _: None
            )
            await driver.run(traffic, asyncio.Event())

    asyncio.run(run())
    assert [body["max_tokens"] for body in server.bodies] == [1, 1, 3]


def test_a_limit_on_requests_does_not_wait_for_turns_that_it_cuts(server):
    flags = "--conversations 3 --turns 2 --think-time 86400 --rate 1000 --requests 3"
    assert server.figures(flags)["completed"] == 3


def test_nothing_is_sent_after_the_duration(server):
    assert server.figures("--rate 0.001 --arrivals even --duration 999")["requests"] == 1
    assert server.figures("--turns 2 --think-time 999 --duration 998")["requests"] == 32


def test_extra_fields_are_added_and_taken_out(server):
    server.figures("--requests 1")
    server.figures("--requests 1 --extra", '{"ignore_eos": null, "top_k": 2}')
    plain, changed = server.bodies
    assert (plain["ignore_eos"], plain["model"]) == (True, "only")
    assert changed.keys() ^ plain.keys() == {"ignore_eos", "top_k"}


@pytest.mark.slow
def test_each_word_is_one_token(smollm):
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    assert len(set(tokenizer.encode("".join(WORDS)).ids)) == len(WORDS) == 256
