import pytest
import torch

from deploy.resources.devices import count_gpus, find_cards, with_dtype
from engine.model_loader.config_file import read_config
from kvstore.transfer import mooncake as mooncake_transport
from tests.deploy.made_up_gpus import make_up_gpus
from wire.errors import StartupError
from wire.settings import Settings


@pytest.mark.parametrize(
    ("build", "cause"), [(None, "without CUDA"), ("13.0", "no GPU is visible")]
)
def test_the_device_is_chosen_or_refused(monkeypatch, build, cause):
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [count_gpus(Settings("m", device=d)) for d in ("auto", "cuda", "cpu")] == [4, 4, 0]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert count_gpus(Settings("m")) == 0
    with pytest.raises(StartupError, match=f"{cause}.*--device cpu"):
        count_gpus(Settings("m", device="cuda"))


def test_a_float32_checkpoint_runs_in_16_bits_on_a_gpu_unless_asked(tiny_model):
    config = read_config(tiny_model("qwen3"))

    def dtype(asked, on_gpus):
        settings = with_dtype(Settings("m", dtype=asked), config, on_gpus)
        return config.dtype(settings)

    assert [dtype("auto", True), dtype("auto", False), dtype("float32", True)] == [
        "bfloat16",
        "float32",
        "float32",
    ]


def test_the_cpu_only_mooncake_is_refused_only_where_it_would_read_a_gpu(monkeypatch, tmp_path):
    wheel = tmp_path / "mooncake_transfer_engine_non_cuda-1.dist-info"
    wheel.mkdir()
    (wheel / "METADATA").write_text("Name: mooncake-transfer-engine-non-cuda\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(mooncake_transport, "has_rdma", lambda: False)
    mooncake_transport.check_reaches_gpus()
    monkeypatch.setattr(mooncake_transport, "has_rdma", lambda: True)
    with pytest.raises(StartupError, match="cuda12 or cuda13"):
        mooncake_transport.check_reaches_gpus()


def test_cards_are_read_in_cudas_order_and_old_ones_are_left_out(monkeypatch, tmp_path):
    def read():
        return [(c.name, c.used_bytes >> 20, c.device) for c in find_cards(Settings("m"))]

    make_up_gpus(monkeypatch, tmp_path, [("H100", 7), ("T4", 0), ("L4", 900)])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert read() == [("H100", 7, "0"), ("L4", 900, "2")]
    assert find_cards(Settings("m", device="cpu")) == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-ab,3, 1")
    monkeypatch.setenv("PATH", "")  # no nvidia-smi
    assert read() == [("H100", 0, "GPU-ab"), ("L4", 0, "1")]

    make_up_gpus(monkeypatch, tmp_path, [("T4", 0)])
    with pytest.raises(StartupError, match=r"T4 has compute capability 7\.5.*--device cpu"):
        read()
