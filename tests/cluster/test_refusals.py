"""What stops a command: one line, and a non-zero exit."""

import json
import shutil
import socket

import pytest

from tests.cluster.process import run_kvrelay


def assert_refused(result, *words):
    lines = [line for line in result.stderr.splitlines() if not line.startswith("[")]
    assert result.returncode == 1
    assert len(lines) == 1, result.stderr
    assert lines[0].startswith("kvrelay: error: ")
    assert all(word in lines[0] for word in words), lines[0]


def serve(model, *flags, env=None):
    return run_kvrelay("serve", "--model", model, "--port", 0, *flags, env=env)


def edited(folder, tmp_path, **changes):
    file = shutil.copytree(folder, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return file.parent


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(serve("any", "--port", port), f"127.0.0.1:{port}", "in use", "--port")


@pytest.mark.parametrize("command", ["chat", "status"])
def test_no_router(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert_refused(run_kvrelay(command, "--url", url), url)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["nobody/no-such-model", "/no/such/folder"])
def test_an_unknown_model(model):
    assert_refused(serve(model, env={"HF_HUB_OFFLINE": "1"}), model, "folder")


@pytest.mark.slow
def test_cuda_with_no_gpu():
    assert_refused(
        serve("any", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}), "--device cpu"
    )


@pytest.mark.slow
def test_a_context_longer_than_the_models(tiny_model):
    assert_refused(serve(tiny_model("qwen3"), "--max-model-len", 1025), "1025", "1024")


@pytest.mark.slow
def test_an_unsupported_architecture(tiny_model, tmp_path):
    folder = edited(tiny_model("qwen3"), tmp_path, model_type="t5", architectures=["T5Model"])
    assert_refused(serve(folder), "T5Model", "LlamaForCausalLM")


@pytest.mark.slow
def test_a_fault_that_only_a_worker_finds(tiny_model, tmp_path):
    folder = edited(tiny_model("llama3"), tmp_path, num_hidden_layers=3)
    assert_refused(serve(folder), "lacks the tensor model.layers.2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "error", "words"),
    [
        ("mooncake", "ImportError('libibverbs.so.1: cannot open')", ["libibverbs1"]),
        ("mooncake", "ModuleNotFoundError('mooncake')", ["extras cpu"]),
        ("ray", "ModuleNotFoundError('No module named ray')", ["missing", "ray"]),
    ],
)
def test_a_missing_library(tiny_model, tmp_path, package, error, words):
    (tmp_path / f"{package}.py").write_text(f"raise {error}")
    env = {"PYTHONPATH": str(tmp_path)}
    assert_refused(serve(tiny_model("qwen3"), "--transport", "mooncake", env=env), *words)
