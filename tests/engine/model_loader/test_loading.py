import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.kernels.plain import PlainKernels
from engine.model_loader.config_file import read_config
from engine.model_loader.loader import LoadedModel
from wire.errors import StartupError
from wire.settings import Settings


@pytest.fixture
def folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(tiny_model("llama3"), tmp_path / "model")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_first_shard(folder, edit):
    shard = min(folder.glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    edit(tensors)
    before = shard.stat()
    save_file(tensors, shard, metadata={"format": "pt"})
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def load(folder, **settings):
    return LoadedModel(folder, Settings("tiny", **settings), PlainKernels())


MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
QWEN3_NEXT = {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
GPT_OSS = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
GEMMA3 = {"model_type": "gemma3_text", "architectures": None, "rope_parameters": None}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "gpt2.*leave.*qwen3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        (
            {"quantization_config": {"quant_method": "mxfp4"}},
            '"mxfp4" is not.*"gptq" is, for llama',
        ),
        (GPT_OSS | {"quantization_config": {"quant_method": "fp8"}}, '"fp8".*only "mxfp4" is'),
        (GPT_OSS | {"hidden_act": "gelu"}, "hidden_act 'gelu'.*silu"),
        (QWEN3_NEXT | {"hidden_act": "gelu"}, "hidden_act 'gelu'.*silu"),
        (MISTRAL | {"sliding_window": 0}, "sliding_window 0"),
        (QWEN2 | {"layer_types": ["sliding_attention"] * 2}, "sliding_window None"),
        ({"layer_types": ["sliding_attention"] * 2}, "'sliding_attention'.*are: full_attention$"),
        (QWEN3_NEXT | {"layer_types": ["sliding_attention"] * 2}, "'sliding.*linear_attention$"),
        (QWEN3_NEXT | {"partial_rotary_factor": 0.2}, "partial_rotary_factor 0.2 of head_dim 16"),
        (QWEN3_NEXT | {"decoder_sparse_step": 0}, "decoder_sparse_step 0"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        (GEMMA3 | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0.*only null"),
        (GEMMA3 | {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        (GEMMA3 | {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar 0"),
        (GEMMA3 | {"hidden_activation": "gelu"}, "hidden_activation 'gelu'.*gelu_pytorch_tanh"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"hidden_size": "wide"}, "cannot read.*hidden_size"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \(88, 64\)"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(StartupError, match=cause):
        load(folder, model_impl="native")


@pytest.mark.parametrize("damage", [os.unlink, lambda shard: os.truncate(shard, 500)])
def test_a_missing_or_cut_shard_is_refused(folder, damage):
    assert len(list(folder.glob("*.safetensors"))) > 1
    damage(max(folder.glob("*.safetensors")))
    with pytest.raises(StartupError, match="cannot read safetensors weights"):
        load(folder)


@pytest.mark.parametrize(("dtype", "name"), [(torch.int8, "I8"), (torch.float8_e4m3fn, "F8_E4M3")])
def test_quantised_tensors_are_refused_even_if_the_config_is_silent(folder, dtype, name):
    edit_first_shard(folder, lambda held: held.update({n: t.to(dtype) for n, t in held.items()}))
    with pytest.raises(StartupError, match=f"type {name}.*BF16, F16, F32"):
        load(folder)


def test_a_window_counts_if_only_the_scaled_context_is_longer(folder):
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
    edit_config(folder, **MISTRAL, sliding_window=32, max_position_embeddings=32)
    edit_config(folder, rope_parameters={"rope_type": "default", "rope_theta": 5000.0})
    assert read_config(folder).arch.window_tokens is None
    edit_config(folder, rope_parameters={"rope_theta": 5000.0, **yarn})
    assert read_config(folder).arch.window_tokens == 32


def test_rope_scaling_as_published_checkpoints_spell_it(folder):
    expected = read_config(folder).ropes
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config))
    assert read_config(folder).ropes == expected


def test_the_chain_seed_follows_the_content_and_not_the_name(folder, tiny_model):
    seeds = [load(folder).chain_seed]
    assert load(tiny_model("llama3")).chain_seed == seeds[0]
    seeds += [load(folder, dtype=dtype).chain_seed for dtype in ("bfloat16", "float16")]
    seeds.append(load(folder, page_size=8).chain_seed)
    edit_first_shard(folder, lambda tensors: torch.neg_(next(iter(tensors.values()))))
    seeds.append(load(folder).chain_seed)
    edit_config(folder, rope_parameters={"rope_type": "default", "rope_theta": 5000.0})
    seeds.append(load(folder).chain_seed)
    assert len(set(seeds)) == len(seeds)


def test_yarn_lengthens_a_context_that_the_config_states_unscaled(folder):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    edit_config(folder, rope_parameters={**yarn, "rope_theta": 1e6})
    assert read_config(folder).max_positions == 4096


def test_a_known_config_is_taken_only_for_an_equal_file(folder, tiny_model):
    known = read_config(tiny_model("llama3"))
    assert read_config(folder, known=known) is known
    edit_config(folder, rms_norm_eps=0.5)
    assert read_config(folder, known=known).norm_eps == 0.5
