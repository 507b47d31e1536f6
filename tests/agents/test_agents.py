"""Claude Code, Codex and opencode, unmodified, against a real cluster."""

import itertools
import random
import secrets
import textwrap
from pathlib import Path

import pytest

from router.admission.client import KEEPALIVE_INTERVAL_S
from tests.agents.model import THOUGHT, WRITERS
from tests.agents.programs import Opencode
from wire.metrics import WARMING_OUTCOMES

PICTURE = Path(__file__).parents[2] / "docs/dashboard.png"
PAGE_TOKENS = 16
WORDS = ["page", "cache", "token", "model", "route", "batch", "queue", "layer"]

on_one_template = pytest.mark.parametrize("cluster", ["qwen3_8"], indirect=True)


def finish(agent, cluster, script, resume=False):
    """Runs a task to the script's answer "Done.". Returns the router's records of its turns."""
    cluster.follow(script)
    answer = agent.run("Go on." if resume else "Keep a note.", resume)
    cluster.check_script()
    assert (agent.status, answer) == (0, "Done.")
    return list(map(cluster.record_of, cluster.turns))


def refusals(cluster):
    ended = cluster.ended_requests()
    return [record["code"] or record["message"] for record in ended if record["status"] != 200]


@pytest.mark.parametrize("cluster", WRITERS, indirect=True)
def test_each_turn_of_a_task_hits_the_cache(agent, cluster, record_property):
    note, given = f'say "{secrets.token_hex(4)}"\n  twice', secrets.token_hex(4)
    (agent.work / "given.txt").write_text(given)

    def task():
        yield
        yield agent.write("note.txt", note)
        turn = yield agent.read("given.txt")
        assert given in turn.last_result
        assert given in turn.prompt
        assert turn.prompt.count(THOUGHT) == 2 * cluster.last_reply.count(THOUGHT)
        yield "Done."

    def follow_up():
        turn = yield
        assert given in turn.prompt
        # An agent may decline to read a file again, if it has not changed.
        (agent.work / "note.txt").rename(agent.work / "kept.txt")
        turn = yield agent.read("kept.txt")
        assert all(line in turn.last_result for line in note.splitlines())
        yield "Done."

    def counters():
        changed = cluster.metric("missed_tokens_total", reason="prompt_changed")
        return changed, *(
            cluster.metric("warmed_tokens_total", outcome=o) for o in WARMING_OUTCOMES
        )

    before = counters()
    records = finish(agent, cluster, task())
    # Neither another agent's conversation nor a request for a title counts as a change.
    assert counters()[0] == before[0]
    assert (agent.work / "note.txt").read_text() == note
    assert agent.cached_tokens == sum(record["cached_tokens"] for record in records)
    assert refusals(cluster) == []
    records += finish(agent, cluster, follow_up(), resume=True)
    assert refusals(cluster) == []
    assert len(records) == 5

    hits = [(r["cached_tokens"], last["prompt_tokens"]) for last, r in itertools.pairwise(records)]
    figures = ", ".join(f"{cached}/{prompt} ({cached / prompt:.1%})" for cached, prompt in hits)
    _, used, wasted = (now - then for now, then in zip(counters(), before, strict=True))
    figures += f"; warmed tokens: {used:.0f} used, {wasted:.0f} wasted"
    title = f"{type(agent).__name__}, {cluster.template}: cached tokens / previous prompt"
    record_property("agent_figures", f"{title}: {figures}")
    assert all(cached >= 0.95 * prompt for cached, prompt in hits)
    # The instructions alone would nearly reach that share. Only at the user's next message may a
    # template rewrite earlier turns, by dropping their reasoning.
    assert all(prompt - cached <= PAGE_TOKENS for cached, prompt in hits[:2] + hits[3:])
    assert used
    assert all(record["prefill_worker"] and not record["recoveries"] for record in records)


@on_one_template
def test_an_image_in_a_tool_result_becomes_a_note(agent, cluster):
    (agent.work / "picture.png").write_bytes(PICTURE.read_bytes())
    # opencode sends no image to a model that is not declared to read them.
    note = "does not support image" if isinstance(agent, Opencode) else "model reads text only"

    def task():
        yield
        turn = yield agent.view("picture.png")
        assert note in turn.prompt
        yield "Done."

    finish(agent, cluster, task())
    assert refusals(cluster) == []


@on_one_template
def test_keep_alives_hold_off_the_agents_timeout(agent, cluster):
    """The wait spans several, since Codex's timer only starts with the first."""
    agent.timeout_ms = round(1500 * KEEPALIVE_INTERVAL_S)
    wait_s = 3 * KEEPALIVE_INTERVAL_S

    def task():
        yield
        yield agent.write("note.txt", "early")
        cluster.pause_prefill(wait_s)
        yield agent.read("note.txt")
        yield "Done."

    records = finish(agent, cluster, task())
    assert len(records) == 3
    assert records[1]["duration_ms"] > 1000 * wait_s
    assert refusals(cluster) == []


def read_until_compacted(agent):
    """A script. After the summary, it writes a note."""
    yield
    for number in itertools.count():
        assert number < 40, "the agent never asked for a summary"
        words = random.Random(number).choices(WORDS, k=5000)
        (agent.work / f"{number}.txt").write_text(textwrap.fill(" ".join(words), 200))
        turn = yield agent.read(f"{number}.txt")
        last = [message for message in turn.chat.messages if message.role != "system"][-1]
        if last.role == "user" and "summar" in last.content.lower():
            break
    summary = f"All {number} files have been read."
    turn = yield f"<summary>{summary}</summary>"
    assert summary in turn.prompt
    assert len(turn.chat.messages) < 2 * number
    yield agent.write("note.txt", "after")
    yield "Done."


@on_one_template
def test_an_agent_that_knows_the_context_length_compacts_in_time(agent, cluster):
    finish(agent, cluster, read_until_compacted(agent))
    assert (agent.work / "note.txt").read_text() == "after"
    assert refusals(cluster) == []


@on_one_template
@pytest.mark.parametrize("agent", ["claude", "opencode"], indirect=True)
def test_an_overlong_prompt_makes_an_agent_compact(agent, cluster):
    agent.context_tokens *= 4
    cluster.follow(read_until_compacted(agent))
    answer = agent.run("Read the files.")  # opencode exits with 1 after any error
    cluster.check_script()
    assert answer == "Done."
    assert (agent.work / "note.txt").read_text() == "after"
    assert set(refusals(cluster)) == {"context_length_exceeded"}


@on_one_template
@pytest.mark.parametrize("agent", ["codex"], indirect=True)
def test_codex_recognises_an_overlong_prompt(agent, cluster):
    """It answers the error by ending the turn: only its own count makes it compact."""
    agent.context_tokens *= 4
    cluster.follow(read_until_compacted(agent))
    agent.run("Read the files.")
    cluster.check_script()
    assert "ran out of room" in agent.error
    assert refusals(cluster) == ["context_length_exceeded"]
