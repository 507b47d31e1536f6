import pytest

from deploy.resources.node_memory import NodeMemory
from deploy.resources.placement import NodeResources, plan_placements
from engine.cuda.gpu import GpuMemory
from kvstore.memory.layout import LatentLayout, PageLayout, StateLayout
from kvstore.memory.page_ids import FULL, STATE, WINDOW
from tests.deploy.configs import config_of
from wire.errors import StartupError
from wire.settings import Settings

GIB = 2**30
PAGES_PER_GIB = 512  # of the whole model's pages
TOKENS_PER_GIB = 16 * PAGES_PER_GIB
CONFIG = config_of({FULL: PageLayout(8, 32, 16, 128, "bfloat16")})
HALF = PageLayout(8, 16, 16, 128, "bfloat16")  # 1 MiB a page
ALL_WINDOWS = config_of(
    {FULL: PageLayout(8, 0, 16, 128, "bfloat16"), WINDOW: CONFIG.page_layout()}, window=8
)
RECURRENT = config_of({FULL: HALF, STATE: StateLayout(16, 16, 2**17)}, state=1)  # 128 MiB a state


def sizes_gib(free_gib, store_gib=0, gpus_free_gib=(), config=CONFIG, **settings):
    """(pool, host tier) of the prefill and the decode worker, over all their ranks."""
    settings = Settings("m", gpu_memory_utilization=1.0, **settings)
    placements = plan_placements(
        settings, [NodeResources("a", "a", 99, 99)], on_gpus=bool(gpus_free_gib)
    )
    memory = NodeMemory(settings, config, placements, int(free_gib * GIB), store_gib * GIB)
    if gpus_free_gib:
        gpus = [GpuMemory(n, int(free * GIB), 80 * GIB) for n, free in enumerate(gpus_free_gib)]
        sizes = memory.on_gpus({placement.name: gpus[placement.gpu] for placement in placements})
    else:
        sizes = memory.on_cpus()
    return [tuple(pages / PAGES_PER_GIB for pages in sizes[w]) for w in ("prefill-0", "decode-0")]


def test_on_cpus_pools_take_half_of_what_is_left_and_host_tiers_a_quarter_of_the_rest():
    assert sizes_gib(18) == [(4, 1), (4, 1)]
    assert sizes_gib(20, store_gib=2) == [(4, 1), (4, 1)]
    assert sizes_gib(18, decode_cache_tokens=8 * TOKENS_PER_GIB + 15) == [(4, 0.5), (8, 0.5)]
    assert sizes_gib(18, host_cache_tokens=0) == [(4, 0), (4, 0)]
    assert sizes_gib(18, host_cache_tokens=6 * TOKENS_PER_GIB) == [(1, 6), (1, 6)]


def test_on_cpus_no_default_size_holds_over_256_contexts():
    short = config_of({FULL: CONFIG.page_layout()})
    short.max_positions = TOKENS_PER_GIB // 256
    assert sizes_gib(99, config=short) == [(1, 1), (1, 1)]
    stated = dict.fromkeys(["decode_cache_tokens", "host_cache_tokens"], 2 * TOKENS_PER_GIB)
    assert sizes_gib(99, config=short, **stated) == [(1, 2), (2, 2)]


def test_a_rank_pays_for_its_own_heads_and_weights():
    assert sizes_gib(26.5, decode_tp=2) == [(4, 1), (8, 2)]
    # Each of 8 heads is held twice, so 16 ranks have room for only 8 ranks' tokens.
    assert sizes_gib(9.5 + 68, decode_tp=16) == [(2, 0.5), (16, 4)]


def test_on_gpus_ranks_get_the_least_pool_and_twice_that_of_the_host_if_it_can_spare_it():
    gpus = {"gpus_free_gib": [10.5, 4.5, 6.5], "decode_tp": 2}
    assert sizes_gib(500, **gpus) == [(6, 12), (8, 16)]
    assert sizes_gib(30, store_gib=2, **gpus) == [(6, 6), (8, 8)]
    assert sizes_gib(30, host_cache_tokens=15 * TOKENS_PER_GIB, **gpus) == [(6, 15), (8, 15)]


def test_the_ranks_of_a_latent_model_pay_for_one_host_tier():
    latent = {"config": config_of({FULL: LatentLayout(128, 16, 512, 0, 0, "bfloat16")})}
    # 3.5 GiB for the model, and 0.25 for passing hand-offs on. Four ranks' shares make one tier.
    assert sizes_gib(3.75 + 40, decode_tp=4, **latent) == [(4, 1), (4, 4)]
    latent |= {"gpus_free_gib": [8.5] * 5, "decode_tp": 4}
    assert sizes_gib(64, **latent) == [(8, 16), (8, 16)]
    assert sizes_gib(32, **latent) == [(8, 8), (8, 8)]
    assert sizes_gib(32.25, host_cache_tokens=16 * TOKENS_PER_GIB, **latent) == [(8, 16), (8, 16)]
    with pytest.raises(StartupError, match="lower --host-cache-tokens"):
        sizes_gib(32.2, host_cache_tokens=16 * TOKENS_PER_GIB, **latent)


def test_a_model_with_no_full_attention_is_sized_by_its_windows():
    step_gib = 32 / PAGES_PER_GIB
    sizes = sizes_gib(18, config=ALL_WINDOWS, window_cache_ratio=0.25, store="none")
    assert sizes == [(4 * (4 - step_gib), 4 * 1)] * 2


def test_states_take_their_share_of_every_pool():
    """Half of the bytes are states, and full-attention pages are half as large."""
    assert sizes_gib(18, config=RECURRENT, store="none")[0] == pytest.approx((4, 1), abs=0.01)
    gpus = {"config": RECURRENT, "gpus_free_gib": [8.5, 8.5], "prefill_cache_tokens": 16384}
    assert sizes_gib(500, **gpus)[1] == (8, 16)


@pytest.mark.parametrize(
    ("free_gib", "settings", "cause"),
    [
        (1, {}, r"1\.0 GiB of memory is free.*need 2\.0 GiB.*fewer workers"),
        (9, {"store_gib": 8}, r"--store-size takes 8\.0 GiB"),
        (8, {"prefill_cache_tokens": 65536}, r"leaves 6\.0 GiB for pools of 8\.0 GiB; lower"),
        (8, {"host_cache_tokens": 32768}, r"leaves 6\.0 GiB for host tiers of 8\.0 GiB; lower"),
        (7, {"host_cache_tokens": 32768, "gpus_free_gib": [9, 9]}, "lower --host-cache-tokens"),
        (3.4, {"config": RECURRENT}, r"1\.5 GiB for pages on their way.*no room for KV"),
        (3.9, {"config": RECURRENT, "decode_cache_tokens": 32}, r"0\.4 GiB for pools of 0\.5 GiB"),
        (1, {"config": RECURRENT, "gpus_free_gib": [9, 9]}, "on their way.*--store none"),
        (7, {"gpus_free_gib": [9, 9]}, r"longest prompts need 8\.0 GiB.*--max-model-len"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_sizes(free_gib, settings, cause):
    with pytest.raises(StartupError, match=cause):
        sizes_gib(free_gib, **settings)
