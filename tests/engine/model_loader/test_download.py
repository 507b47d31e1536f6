"""Which files come from the hub, and whether two copies of a model count as the same."""

import json
import shutil
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

from deploy.serve.startup import FoundModel, _as_running, _with_weights, read_model
from engine.model_loader.checkpoint import Checkpoint
from engine.model_loader.config_file import read_config
from engine.model_loader.download import commit_of, find_model
from engine.model_loader.loader import CPU
from engine.model_loader.model_copy import RoutersCopy, describe_copy
from tests.hub import NAME, running_hub
from wire import relay_pb2 as pb
from wire.errors import StartupError
from wire.settings import Settings

INDEX = "model.safetensors.index.json"
LLAMA = json.dumps({"model_type": "llama"})
BITSANDBYTES = json.dumps(
    {"model_type": "llama", "quantization_config": {"quant_method": "bitsandbytes"}}
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield hub


@pytest.fixture
def folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(tiny_model("qwen3"), tmp_path / "model")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text)
    return folder


def names(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("changes", "weights"),
    [
        ({}, "part[1].safetensors"),
        ({"model.safetensors": ""}, "model.safetensors"),
        ({"config.json": '{"transformers_weights": "ema/a.safetensors"}'}, "ema/a.safetensors"),
    ],
)
def test_only_what_transformers_reads_is_downloaded(hub, tmp_path, changes, weights):
    small = {
        "config.json": "{}",
        INDEX: json.dumps({"weight_map": {"w": "part[1].safetensors"}}),
        "additional_chat_templates/tool_use.jinja": "",
    }
    others = ["part[1].safetensors", "ema/a.safetensors", "model-old.safetensors", "a/config.json"]
    hub.push(write(tmp_path / "repo", small | dict.fromkeys(others, "") | changes))
    assert names(find_model(NAME, with_weights=False)) == small.keys()
    assert names(find_model(NAME, with_weights=True)) == {*small, weights}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"adapter_config.json": "{}"}, "PEFT adapter.*merge_and_unload"),
        ({"adapter_config.json": "{}", "config.json": LLAMA}, "PEFT adapter.*merge_and_unload"),
        ({"model.gguf": ""}, "if the model is in GGUF, use a checkpoint of it in 16 or 32 bits"),
        ({"hf_quant_config.json": "{}", "config.json": LLAMA}, "has hf_quant_config.json.*FP8"),
        ({"config.json": BITSANDBYTES}, 'quant_method "bitsandbytes" is not supported.*AWQ'),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_weights_come(hub, tmp_path, files, message):
    weights = dict.fromkeys(["model.safetensors", "adapter_model.safetensors"], "")
    hub.push(write(tmp_path / "repo", files | weights))
    with pytest.raises(StartupError, match=message):
        read_model(Settings(NAME, store="none"), Mock())
    assert {file.suffix for file in (tmp_path / "hub").rglob("snapshots/*/*")} <= {".json"}


def test_revisions_are_found_online_and_then_offline(hub, tmp_path, monkeypatch):
    repo = write(tmp_path / "repo", {"config.json": "{}", "model.safetensors": ""})
    old, new = hub.push(repo, "v1"), hub.push(repo)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for revision, commit in {None: new, "v1": old, old: old}.items():
            assert commit_of(find_model(NAME, revision, with_weights=True)) == commit


def test_a_push_during_the_start_or_between_controllers_changes_nothing(hub, folder):
    def read():
        found = find_model(NAME, with_weights=False)
        return FoundModel(found, read_config(found), [])

    hub.push(folder)
    first = read()
    config = json.loads((folder / "config.json").read_text())
    hub.push(write(folder, {"config.json": json.dumps(config | {"rms_norm_eps": 0.5})}))
    assert _with_weights(Settings(NAME), first, Mock()).model == str(first.folder)
    assert read() != first
    assert _as_running(Settings(NAME), read(), [str(first.folder)]) == first


def test_what_cannot_be_found_is_explained(hub, tmp_path):
    hub.push(write(tmp_path / "repo", {"config.json": "{}", "pytorch_model.bin": ""}))
    for model, revision, cause in [
        ("me/private", None, "if it is private.*HF_TOKEN"),
        (NAME, "v9", "no revision 'v9'"),
        (str(tmp_path), "v1", "--revision needs a name on the hub"),
        (NAME, None, r"pytorch_model\.bin.*save_pretrained"),
    ]:
        with pytest.raises(StartupError, match=cause):
            find_model(model, revision, with_weights=True)


def difference(routers, workers):
    theirs = describe_copy(workers, Checkpoint(workers, CPU).digest())
    return RoutersCopy(routers).difference(theirs)


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.json",
        "tokenizer_config.json",
        "added_tokens.json",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "config.json",
    ],
)
def test_a_copy_differs_in_each_file_that_makes_prompts(folder, tiny_model, name):
    write(folder, {name: "{}"})
    assert f"differ in {name};" in difference(folder, tiny_model("qwen3"))
    assert f"differ in {name};" in difference(tiny_model("qwen3"), folder)


def test_a_routers_copy_may_lack_the_weights_but_not_have_others(folder, tiny_model):
    assert difference(folder, tiny_model("qwen3")) == ""
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    assert "differ in weights;" in difference(folder, tiny_model("qwen3"))
    for file in folder.glob("model*"):
        file.unlink()
    assert difference(folder, tiny_model("qwen3")) == ""


def test_commits_differ_even_if_the_router_has_no_weights(hub, folder):
    commits = hub.push(folder), hub.push(folder)
    routers = find_model(NAME, commits[0], with_weights=False)
    assert "differ in revision;" in difference(routers, find_model(NAME, with_weights=True))


def test_a_worker_of_a_release_that_shows_nothing_still_pairs(folder):
    assert RoutersCopy(folder).difference(pb.ModelCopy()) == ""
