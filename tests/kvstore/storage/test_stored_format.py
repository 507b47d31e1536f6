"""Version 1 of the stored format. Users' stores depend on these values: never change them."""

import json

import pytest
import torch

from engine.model_loader.config_file import read_config
from engine.models.latent.config import IndexerConfig, LatentConfig
from kvstore.memory.host_pool import HostPool
from kvstore.memory.layout import PageLayout, Shard, StateLayout
from kvstore.memory.page_ids import FULL, STATE, WINDOW, page_ids
from kvstore.storage.base import StoreError
from kvstore.storage.file.backend import FileStore
from kvstore.storage.records import PageStorage
from kvstore.tiering.ops import StoredPage, stored_pages
from wire.keys import chain_seed, page_keys, root_key

CONFIG = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 4,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "torch_dtype": "float16",
}
LAYOUT = PageLayout(kv_heads=2, layers=1, page_size=1, head_dim=2, dtype="float16")
KV = torch.arange(16, dtype=torch.float16).view(2, *LAYOUT.page_shape)
FILES = {
    "40/6210a4ec08fa4db3-40c202fdab126380abef1a4ff5dcbbd8-0000000000000000-full-0.kv": (
        "6b7672656c617900010000000000000040c202fdab126380abef1a4ff5dcbbd8"
        "66756c6c00000000000000000000000008000000000000009227bbe900000000"
        "0000003c00400042"
    ),
    "40/6210a4ec08fa4db3-40c202fdab126380abef1a4ff5dcbbd8-0000000000000000-full-1.kv": (
        "6b7672656c617900010000000100000040c202fdab126380abef1a4ff5dcbbd8"
        "66756c6c00000000000000000000000008000000000000007b7cdad900000000"
        "0044004500460047"
    ),
    "9b/6210a4ec08fa4db3-9b3eed2147af739c33841c2b60c3a75c-40c202fdab126380-full-0.kv": (
        "6b7672656c61790001000000000000009b3eed2147af739c33841c2b60c3a75c"
        "66756c6c000000000000000000000000080000000000000017343d2f00000000"
        "0048804800498049"
    ),
    "9b/6210a4ec08fa4db3-9b3eed2147af739c33841c2b60c3a75c-40c202fdab126380-full-1.kv": (
        "6b7672656c61790001000000010000009b3eed2147af739c33841c2b60c3a75c"
        "66756c6c00000000000000000000000008000000000000001cc3e82f00000000"
        "004a804a004b804b"
    ),
}
# No layer has full attention, so that component's record is a header alone.
HYBRID_LAYOUTS = {
    FULL: PageLayout(kv_heads=1, layers=0, page_size=1, head_dim=2, dtype="float16"),
    WINDOW: PageLayout(kv_heads=1, layers=1, page_size=1, head_dim=2, dtype="float16"),
    STATE: StateLayout(kv_heads=1, layers=1, floats=2),
}
HYBRID_POOLS = {
    FULL: torch.empty(1, 1, 0, 2, 1, 2, dtype=torch.float16),
    WINDOW: KV[:1, :1],
    STATE: torch.tensor([[[[1.0, -2.0]]]]),
}
HYBRID_FILES = {
    "40/6210a4ec08fa4db3-40c202fdab126380abef1a4ff5dcbbd8-0000000000000000-full-0.kv": (
        "6b7672656c617900010000000000000040c202fdab126380abef1a4ff5dcbbd8"
        "66756c6c00000000000000000000000000000000000000000000000000000000"
    ),
    "40/6210a4ec08fa4db3-40c202fdab126380abef1a4ff5dcbbd8-0000000000000000-window-0.kv": (
        "6b7672656c617900010000000000000040c202fdab126380abef1a4ff5dcbbd8"
        "77696e646f770000000000000000000008000000000000009227bbe900000000"
        "0000003c00400042"
    ),
    "40/6210a4ec08fa4db3-40c202fdab126380abef1a4ff5dcbbd8-0000000000000000-state-0.kv": (
        "6b7672656c617900010000000000000040c202fdab126380abef1a4ff5dcbbd8"
        "737461746500000000000000000000000800000000000000562687c300000000"
        "0000803f000000c0"
    ),
}
LATENT_FILES = {
    "40/6210a4ec08fa4db3-40c202fdab126380abef1a4ff5dcbbd8-0000000000000000-full-0.kv": (
        "6b7672656c617900010000000000000040c202fdab126380abef1a4ff5dcbbd8"
        "66756c6c00000000000000000000000020000000000000004e6458fa00000000"
        "0000003c0040004200440045004600470048804800498049004a804a004b804b"
    ),
}


def open_store(tmp_path, pool):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    seed = chain_seed("digest", read_config(tmp_path).identity(), "float16", 1)
    host = HostPool({FULL: LAYOUT}, {FULL: 2}, {FULL: pool}, None)
    store = FileStore(tmp_path / "pages", 1 << 20, host.memory, host.record_bytes, 0)
    pages = stored_pages(page_keys(root_key(seed, "salt"), [7, 299], 1), b"")
    return host, PageStorage(store, host, seed, Shard(), {FULL: 2}), pages


def test_it_is_written(tmp_path):
    host, records, pages = open_store(tmp_path, KV)
    host.back_up([0, 1], [1, 0])
    assert list(records.write(pages, [1, 0])) == [2]
    folder = tmp_path / "pages"
    written = {str(f.relative_to(folder)): f.read_bytes().hex() for f in folder.glob("*/*")}
    assert written == FILES


def test_it_is_read(tmp_path):
    for name, content in FILES.items():
        file = tmp_path / "pages" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes.fromhex(content))
    pool = torch.zeros_like(KV)
    host, records, pages = open_store(tmp_path, pool)
    assert list(records.look_up(pages))[-1] == 2
    assert list(records.read(pages, [0, 1])) == [2]
    host.load([0, 1], [0, 1])
    assert pool.equal(KV)


def test_a_latent_record_has_each_layers_latents_and_then_the_indexers_keys(tmp_path):
    indexer = IndexerConfig(heads=1, head_dim=2, top_k=1, layers=(1,), interleaved_rope=False)
    config = LatentConfig(None, 1, 2, 1, 1, 1.0, False, indexer)
    layout = config.layout(layers=2, page_size=2, dtype="float16")
    pool = torch.zeros(1, *layout.page_shape, dtype=torch.float16)
    (first, _), (second, keys) = (config.caches(pool, 2, layer) for layer in range(2))
    first[0] = torch.tensor([[0, 1, 2], [3, 4, 5]])
    second[0] = torch.tensor([[6, 7, 8], [9, 10, 11]])
    keys[0] = torch.tensor([[12, 13], [14, 15]])

    host = HostPool({FULL: layout}, {FULL: 2}, {FULL: pool}, None)
    store = FileStore(tmp_path, 1 << 20, host.memory, host.record_bytes, 0)
    records = PageStorage(store, host, bytes.fromhex("6210a4ec08fa4db3"), Shard(0, 4), {FULL: 1})
    pages = [StoredPage(bytes.fromhex("40c202fdab126380abef1a4ff5dcbbd8"), b"")]
    host.back_up([0], [0])
    assert list(records.write(pages, [0])) == [1]
    written = {str(f.relative_to(tmp_path)): f.read_bytes().hex() for f in tmp_path.glob("*/*")}
    assert written == LATENT_FILES
    pool.zero_()
    assert list(records.read(pages, [1])) == [1]
    host.load([1], [0])
    assert pool.flatten().tolist() == list(range(16))


def test_only_records_that_fail_their_checksum_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("kvstore.storage.records._BATCH_RECORDS", 2)
    host, records, pages = open_store(tmp_path, KV)
    host.back_up([0, 1], [0, 1])
    list(records.write(pages, [0, 1]))
    for file in tmp_path.glob("pages/*/*-0.kv"):
        file.write_bytes(file.read_bytes()[:-1] + b"!")
    with pytest.raises(StoreError, match="damaged"):
        list(records.read(pages, [0, 1]))
    assert [file.name[-5:] for file in tmp_path.glob("pages/*/*")] == ["-1.kv"] * 2


def test_windows_and_states_are_written_and_read(tmp_path):
    def open_records(pools):
        ones = dict.fromkeys(pools, 1)
        host = HostPool(HYBRID_LAYOUTS, ones, pools, None)
        store = FileStore(tmp_path, 1 << 20, host.memory, host.record_bytes, 0)
        return host, PageStorage(store, host, bytes.fromhex("6210a4ec08fa4db3"), Shard(), ones)

    key = bytes.fromhex("40c202fdab126380abef1a4ff5dcbbd8")
    pages = [StoredPage(key, b"", component) for component in HYBRID_POOLS]
    ids = [page for component in HYBRID_POOLS for page in page_ids(component, [0])]
    host, records = open_records(HYBRID_POOLS)
    host.back_up(ids, ids)
    assert list(records.write(pages, ids)) == [3]
    written = {str(f.relative_to(tmp_path)): f.read_bytes().hex() for f in tmp_path.glob("*/*")}
    assert written == HYBRID_FILES

    pools = {component: torch.zeros_like(pool) for component, pool in HYBRID_POOLS.items()}
    host, records = open_records(pools)
    assert list(records.read(pages, ids)) == [3]
    host.load(ids, ids)
    assert all(pool.equal(HYBRID_POOLS[component]) for component, pool in pools.items())
