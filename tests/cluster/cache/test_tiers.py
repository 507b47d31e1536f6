"""Hits in each tier give transformers' answers, and a counter proves each."""

import contextlib
import shutil
import threading

import pytest

from deploy.store.services import running_store
from engine.scheduler.base import Scheduler
from kvstore.memory.buffers import private_memory
from kvstore.storage.base import RecordName, StoreError
from kvstore.storage.file.backend import FileStore
from kvstore.storage.mooncake import MooncakeStore
from tests.models import random_prompt, save_tiny_model
from tests.observing import wait_until

PROMPT = random_prompt(0, 100)


@pytest.mark.usefixtures("either_device")
@pytest.mark.parametrize("prefill", [0, 1])
def test_a_hit_in_each_tier_and_in_all_at_once(either_store, make_rig, prefill):
    rig = make_rig(prefill=prefill, **either_store)
    assert rig.checked(PROMPT, 4).hits == {}
    for dropped, tier in [([], "device"), (["device"], "host"), (["device", "host"], "store")]:
        rig.flush(*dropped)
        assert rig.checked(PROMPT, 4).hits == {tier: 96}
    for shared in (47, 48, 49):
        rig.flush("device", "host")
        fork = [*PROMPT[:shared], *[shared - 46] * 20]
        assert rig.checked(fork, 2).hits == {"store": shared // 16 * 16}
    rig.flush("device")
    rig.checked(PROMPT[:17], 1)
    assert rig.checked(PROMPT, 4).hits == {"device": 16, "host": 32, "store": 48}
    assert rig.series("cached_tokens_total") == [96 + 16, 96 + 16 + 32, 96 + 128 + 48]

    rig.flush("device", "host", "store")
    assert rig.metric("kv_pages", state="cached") == 0
    assert rig.checked(PROMPT, 4).hits == {}
    assert rig.metric("store_errors_total") == rig.metric("event_collectives_total") == 0
    rig.assert_drained()


def test_fp8_pages_pass_through_mooncake_and_serve_no_other_type(services, make_rig):
    rig = make_rig(kv_cache_dtype="fp8", transport="mooncake", **services.settings)
    cold = rig.complete(PROMPT, 4)
    rig.flush("device", "host")
    warm = rig.complete(PROMPT, 4)
    assert (cold.hits, warm.hits) == ({}, {"store": 96})
    assert warm.kvrelay["transferred_tokens"] > 0
    assert warm.logprobs == cold.logprobs
    usual = make_rig(prefill=0, **services.settings).checked(PROMPT, 4)
    assert usual.hits == {}
    assert usual.logprobs != cold.logprobs


def test_a_prefix_outlives_every_worker_and_serves_any_other(either_store, make_rig):
    first = make_rig(**either_store)
    first.checked(PROMPT, 4)
    first.flush()
    first.stop()
    rig = make_rig(prefill=2, route_policy="round-robin", **either_store)
    replies = [rig.checked(PROMPT, 4) for _ in range(2)]
    assert [reply.hits for reply in replies] == [{"store": 96}] * 2
    assert replies[0].kvrelay["prefill_worker"] != replies[1].kvrelay["prefill_worker"]


@pytest.mark.usefixtures("either_device")
def test_the_next_turn_does_not_compute_the_answer_again(either_store, make_rig, monkeypatch):
    monkeypatch.setattr("decode.worker.LAST_WRITE_WAIT_S", 60)
    rig, history = make_rig(**either_store), PROMPT[:96]
    # Each answer fills its last page in its last step, and the next turn follows at once.
    reply = rig.checked(history, 49)
    for _ in range(3):
        before, history = len(history), [*history, *reply.token_ids, *PROMPT[:15]]
        reply = rig.checked(history, 49)
        assert reply.hits == {"device": before, "store": 48}


@pytest.mark.usefixtures("either_device")
@pytest.mark.parametrize(
    ("policy", "uses", "hits"),
    [
        ("write-through", 1, {"host": 96}),
        ("write-through-selective", 1, {}),
        ("write-through-selective", 2, {"host": 96}),
        ("write-back", 1, {"host": 96}),
    ],
)
def test_write_policies(make_rig, files, policy, uses, hits):
    rig = make_rig(write_policy=policy, prefill_cache_tokens=128, decode_cache_tokens=128, **files)
    for _ in range(uses):
        rig.checked(PROMPT, 2)
    rig.flush()
    written_early = bool(hits) and policy != "write-back"
    assert rig.metric("kv_pages", tier="host", state="cached") == 12 * written_early
    rig.checked(random_prompt(1, 127), 1)
    reply = rig.checked(PROMPT, 2)
    assert reply.hits == hits
    assert reply.kvrelay["transferred_tokens"] == (4 if hits else 100)
    if hits:
        rig.flush("device", "host")
        assert rig.checked(PROMPT, 2).hits == {"store": 96}


@pytest.mark.parametrize("host_tokens", [0, 32])
def test_a_prompt_passes_through_a_host_tier_too_small_to_keep_it(
    make_rig, files, threads, host_tokens
):
    rig = make_rig(host_cache_tokens=host_tokens, **files)
    prompts = [random_prompt(seed, 600) for seed in range(3)]
    for prompt in prompts:
        rig.checked(prompt, 2)
    rig.flush()
    assert rig.series("kv_pages", tier="host", state="cached") == [host_tokens // 16] * 2
    rig.flush("device", "host")
    for reply in rig.together(threads, prompts, 2):
        rig.check(reply)
        assert reply.hits == {"store": 592}
    assert rig.metric("store_errors_total") == 0
    rig.assert_drained()


@pytest.mark.usefixtures("either_device")
@pytest.mark.parametrize("policy", ["write-through", "write-back"])
def test_a_retracted_request_resumes_from_the_host_tier(make_rig, threads, monkeypatch, policy):
    lengths, record = [], Scheduler.record

    def note_length(scheduler, scheduled):
        lengths.append(scheduled.end_token - scheduled.start_token)
        record(scheduler, scheduled)

    monkeypatch.setattr(Scheduler, "record", note_length)
    # With no hand-off the two keep step, so the retracted one has just filled its last page.
    monkeypatch.setattr("decode.scheduler.HEADROOM_TOKENS", 0)
    rig = make_rig(prefill=0, decode_cache_tokens=288, host_cache_tokens=160, write_policy=policy)
    for reply in rig.together(threads, [random_prompt(seed, 8) for seed in range(2)], 270):
        rig.check(reply)
        assert reply.hits == {}
    assert rig.metric("retractions_total") > 0
    assert max(lengths) <= 16  # nothing but a partly filled page is computed again
    rig.assert_drained()


def test_mooncake_keeps_the_whole_of_a_prefix_that_only_the_device_serves(
    make_rig, tmp_path, monkeypatch
):
    monkeypatch.setattr("kvstore.tiering.store_verifier.RENEWAL_S", 0, raising=False)
    hot = random_prompt(0, 513)
    with running_store("127.0.0.1", 16 << 20, tmp_path) as address:
        rig = make_rig(prefill=0, store="mooncake", store_address=address)
        memory = private_memory(256 << 10)
        others = MooncakeStore(address, "127.0.0.1", memory, {"full": len(memory)})
        cold = [RecordName(bytes(8), n.to_bytes(16), bytes(8), "full", 0) for n in range(160)]
        with contextlib.closing(others):
            for start in range(0, len(cold), 16):
                rig.complete(hot, 1)
                rig.flush()
                with contextlib.suppress(StoreError):  # eviction may lag
                    others.put(cold[start : start + 16], [0] * 16)
            assert not all(others.exists(cold[:16]))
        rig.flush("device", "host")
        assert rig.checked(hot, 1).hits == {"store": 512}
        rig.stop()


def test_no_store_call_runs_on_the_schedulers_thread(either_store, make_rig, monkeypatch):
    callers = set()
    for store in (FileStore, MooncakeStore):
        for name in ("exists", "get", "put", "clear"):

            def call(*args, real=getattr(store, name), name=name):  # noqa: B008
                callers.add((name, threading.current_thread().name.partition("_")[0]))
                return real(*args)

            monkeypatch.setattr(store, name, call)
    rig = make_rig(**either_store)
    for tiers in (["device", "host"], ["store"]):
        rig.checked(PROMPT, 2)
        rig.flush(*tiers)
    assert callers == {("exists", "lookup"), ("get", "read"), ("put", "write"), ("clear", "clear")}


def test_the_store_is_cleared_only_after_every_workers_writes(
    make_rig, files, threads, monkeypatch
):
    calls, go, put, clear = [], threading.Event(), FileStore.put, FileStore.clear
    monkeypatch.setattr(FileStore, "put", lambda *a: (go.wait(), put(*a), calls.append("put")))
    monkeypatch.setattr(FileStore, "clear", lambda *a: (calls.append("clear"), clear(*a)))
    monkeypatch.setattr("kvstore.tiering.inflight.STALL_S", 600)
    rig = make_rig(**files)
    rig.checked(PROMPT, 1)  # decode has nothing to write
    threading.Timer(0.5, go.set).start()
    rig.flush("store")
    assert calls == ["put", "clear", "clear"]


def test_a_flush_spares_running_requests_and_other_models(make_rig, files, threads):
    other, rig = make_rig("qwen3", **files), make_rig(**files)
    other.checked(PROMPT, 2)
    other.flush("device", "host")
    running = threads.submit(rig.checked, PROMPT, 500)
    wait_until(lambda: rig.metric("queued_requests", worker="decode-0", queue="running"))
    while not running.done():
        rig.flush("device", "host", "store")
    running.result()
    assert other.checked(PROMPT, 2).hits == {"store": 96}
    rig.assert_drained()


@pytest.mark.parametrize(
    "body", ["", "{}", "[]", "{", '{"tiers": "host"}', '{"tiers": ["disk"]}', '{"tiers": [[]]}']
)
def test_a_bad_flush_is_refused_and_drops_nothing(make_rig, body):
    rig = make_rig(prefill=0)
    rig.checked(PROMPT, 1)
    assert rig.http.post("/admin/flush", content=body).status_code == 400
    assert rig.checked(PROMPT, 1).hits == {"device": 96}


def test_nothing_but_the_same_model_and_tenant_finds_a_stored_page(make_rig, files, tmp_path):
    folder = tmp_path / "model"

    def hits(model=None, salt="", **settings):
        shutil.rmtree(folder, ignore_errors=True)
        save_tiny_model(folder, "llama3", **model or {})
        rig = make_rig(folder=folder, prefill=0, **files | settings)
        reply = rig.complete(PROMPT, 4, cache_salt=salt)
        rig.flush()
        rig.stop()
        if "dtype" not in settings:  # the reference is float32, and is remembered by its folder
            rig.folder = shutil.copytree(folder, tmp_path / f"reference-{rig.url[-5:]}")
            rig.check(reply)
        return reply.hits

    assert hits() == {}
    assert hits({"seed": 1}) == {}
    assert hits({"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}) == {}
    assert hits(dtype="float16") == hits(dtype="bfloat16") == {}
    assert hits(page_size=8) == {}
    assert hits(salt="another tenant") == {}
    assert hits() == hits(decode_tp=2) == hits(dtype="float16") == {"store": 96}
