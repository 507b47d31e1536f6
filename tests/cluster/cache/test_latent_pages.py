"""A latent page is stored, loaded and handed over once, whatever the number of ranks."""

import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from decode import prefill_peer
from kvstore.memory.host_pool import HEADER_BYTES, HostPool
from kvstore.storage.file.backend import FileStore
from kvstore.storage.mooncake import MooncakeStore
from kvstore.transfer import fan_out
from kvstore.transfer.agent import TransferAgent
from kvstore.transfer.base import CUDA_IPC, SHM, TCP, TransferError
from kvstore.transfer.cuda_ipc import IpcTransport
from kvstore.transfer.mooncake import MooncakeTransport
from kvstore.transfer.shm import ShmTransport
from tests.cluster.cache.test_store_faults import flip, page_file
from tests.cluster.like_a_gpu import act_like_a_gpu
from tests.models import random_prompt, save_tiny_model
from tests.observing import PATIENCE_S, wait_until

PROMPT = random_prompt(0, 100)


@pytest.fixture(autouse=True)
def small_slots(monkeypatch):
    """A page each, so that a hand-off has to use them again."""
    monkeypatch.setattr(fan_out, "SLOT_BYTES", 1)
    monkeypatch.setattr(fan_out, "SLOTS", 3)


@pytest.fixture
def moved(monkeypatch):
    """Over all ranks: the bytes that each transport reads, and other movements in pages."""
    counts, lock = Counter(), threading.Lock()

    def count(owner, method, name, amount):
        real = getattr(owner, method)

        def counting(self, *args):
            if threading.current_thread().name.startswith("trial"):
                return real(self, *args)
            with lock:
                counts[name] += amount(*args)
            return real(self, *args)

        monkeypatch.setattr(owner, method, counting)

    for store in (FileStore, MooncakeStore):
        for method in ("get", "put"):
            count(store, method, method, lambda names, _: len(names))
    transports = {SHM: ShmTransport, TCP: MooncakeTransport, CUDA_IPC: IpcTransport}
    for name, transport in transports.items():
        count(transport, "read", name, lambda _, segments: sum(s.size_bytes for s in segments))
    count(TransferAgent, "stage", "staged", lambda op: len(op.device_pages))
    return counts


def check_once(rig, moved, transport, staged=False):
    """The prompt has six whole pages and part of another."""
    page_bytes = rig.workers["decode-0"]._ranks.runner.model.layouts["full"].page_bytes
    handed_over = {transport: 7 * page_bytes} | ({"staged": 7} if staged else {})

    def check(hits, **in_store):
        moved.clear()
        reply = rig.checked(PROMPT, 3)
        rig.flush()
        assert (reply.hits, reply.kvrelay["transferred_tokens"]) == (hits, 100)
        assert moved == handed_over | in_store

    check({}, put=6)
    rig.flush("device", "host")
    check({"store": 96}, get=6)
    assert rig.metric("store_errors_total") == rig.metric("worker_fallback") == 0
    # The decode worker now loads its own pages, and is handed only the last.
    rig.flush("device")
    moved.clear()
    assert rig.checked(PROMPT, 3).hits == {"host": 96}
    assert moved == {name: amount // 7 for name, amount in handed_over.items()}
    rig.assert_drained()


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 1), (4, 1)])
def test_through_files_and_shared_memory(make_rig, files, moved, prefill_tp, decode_tp):
    rig = make_rig("deepseek-v3", prefill_tp=prefill_tp, decode_tp=decode_tp, **files)
    check_once(rig, moved, SHM)


def test_through_mooncake(services, make_rig, moved):
    rig = make_rig("deepseek-v3.2", decode_tp=4, transport="mooncake", **services.settings)
    check_once(rig, moved, TCP)


@pytest.mark.parametrize("transport", [SHM, CUDA_IPC])
def test_on_gpus(make_rig, files, moved, monkeypatch, transport):
    act_like_a_gpu(monkeypatch)
    monkeypatch.setattr(prefill_peer, "can_open", lambda *_: transport == CUDA_IPC)
    rig = make_rig("glm-5", prefill_tp=2, decode_tp=2, chunk_tokens=48, **files)
    check_once(rig, moved, transport, staged=transport == SHM)


def test_a_token_of_deepseek_v3_takes_576_values_a_layer(make_rig, files, tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    folder = save_tiny_model(tmp_path / "model", "deepseek-v3", **sizes)
    rig = make_rig(folder=folder, prefill=0, decode_tp=2, dtype="bfloat16", **files)
    rig.complete(PROMPT[:33], 1)
    rig.flush()
    records = [file.stat().st_size for file in Path(files["store_path"]).glob("*/*")]
    tokens, layers, value_bytes = 16, 2, 2
    assert records == [HEADER_BYTES + tokens * layers * 576 * value_bytes] * 2


def test_no_rank_loads_a_page_before_rank_0_has_copied_it(make_rig, monkeypatch, threads):
    rig = make_rig("deepseek-v3", prefill=0, decode_tp=2, write_policy="write-back")
    copied, back_up = threading.Event(), HostPool.back_up
    loads, load = [], HostPool.load
    monkeypatch.setattr(HostPool, "back_up", lambda *a: (copied.wait(PATIENCE_S), back_up(*a)))
    monkeypatch.setattr(HostPool, "load", lambda *a: (loads.append(copied.is_set()), load(*a)))
    worker = rig.workers["decode-0"]
    rig.checked(PROMPT, 1)
    worker.post(worker.scheduler.cache.tree.evict_device, 6)
    reply = threads.submit(rig.checked, PROMPT, 2)
    wait_until(lambda: worker.scheduler.cache._loads)
    time.sleep(0.1)  # in which rank 1 would load, if it had heard
    copied.set()
    assert (reply.result().hits, loads) == ({"host": 96}, [True, True])


def test_a_failure_in_mid_read_is_a_miss_on_every_rank(make_rig, files, monkeypatch):
    rig = make_rig("deepseek-v3", decode_tp=2, **files)
    rig.checked(PROMPT, 2)
    rig.flush("device", "host")
    flip(page_file(rig, files, PROMPT, 3, head=0), HEADER_BYTES + 5)
    assert rig.checked(PROMPT, 2).hits == {"store": 48}

    read, load = ShmTransport.read, HostPool.load

    def half_read(transport, endpoint, segments):
        read(transport, endpoint, [s._replace(size_bytes=s.size_bytes // 2) for s in segments])
        raise TransferError("the peer is gone")

    def lose_a_part(pool, host_pages, device_pages):
        if host_pages[0] in pool.fan_out_pages[-1:]:
            raise RuntimeError("the copy failed")
        load(pool, host_pages, device_pages)

    faults = [(ShmTransport, "read", half_read), (HostPool, "load", lose_a_part)]
    for seed, fault in enumerate(faults, 1):
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            reply = rig.complete(random_prompt(seed, 100), 3)
        rig.check(reply, recoveries=1)
    assert rig.checked(random_prompt(3, 100), 3).kvrelay["transferred_tokens"] == 100
    rig.assert_drained()
