"""What is decided from a quantization_config alone, before any weights are downloaded."""

import json

import pytest

from deploy.config.validation import check_against_model
from engine.model_loader.config_file import read_config
from engine.models.parallel import Split
from kvstore.memory.layout import Shard
from tests.deploy.published import PUBLISHED
from tests.engine.quantization.checkpoints import FP8, GPTQ, INT4, compressed, group
from wire.errors import StartupError
from wire.settings import Settings

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
W4A16 = group(["Linear"], INT4)


@pytest.fixture
def config(tmp_path):
    def read(stated, model="Llama-3.1-8B", key="quantization_config"):
        (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[model] | {key: stated}))
        return read_config(tmp_path)

    return read


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method "bitsandbytes" is not.*only "fp8" or'),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 'quant_method "modelopt"'),
        ({"bits": 4, "group_size": 64}, "quant_method null"),
        (FP8_BLOCKS | {"fmt": "e5m2"}, 'fmt "e5m2" is not supported; only "e4m3"'),
        (FP8_BLOCKS | {"activation_scheme": "batch"}, 'activation_scheme "batch"'),
        (FP8_BLOCKS | {"expert_dtype": "fp4"}, 'expert_dtype "fp4"'),
        (FP8_BLOCKS | {"weight_block_size": [128]}, r"weight_block_size \[128\]"),
        (FP8_BLOCKS | {"ignored_layers": "lm_head"}, "ignored_layers.*a list of names"),
        (AWQ | {"version": "gemv"}, 'version "gemv" is not supported; only "gemm"'),
        (AWQ | {"zero_point": False}, "zero_point false"),
        (AWQ | {"backend": "llm-awq"}, 'backend "llm-awq"'),
        (AWQ | {"group_size": 12}, "group_size 12 is not supported; only -1 or a multiple of 8"),
        (GPTQ | {"bits": 8}, "bits 8 is not supported; only 4"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "bits 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format "marlin"'),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype "int16"'),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter .*lora"),
        (compressed(group(["Linear"], INT8)), "group_0.weights.num_bits 8"),
        (compressed(W4A16 | {"format": "int-quantized"}), 'group_0.format "int-quantized"'),
        (compressed(W4A16, W4A16 | {"format": "nvfp4-pack-quantized"}), 'group_1.format "nvfp4'),
        (compressed(group(["Linear"], INT4, INT8)), "group_0.input_activations"),
        (compressed(group(["Linear"], FP8, INT8)), 'input_activations.type "int"'),
        (compressed(W4A16, transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed(W4A16, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed(W4A16, quantization_status="calibration"), "quantization_status"),
    ],
)
def test_a_refusal_names_the_option_and_what_would_work(config, stated, message):
    with pytest.raises(StartupError, match=f"{message}.*use a checkpoint of it in 16 or 32 bits"):
        config(stated)


@pytest.mark.parametrize(
    "stated", [compressed(W4A16, ignore=["re:("]), compressed(["Linear"]), GPTQ | {"dynamic": [1]}]
)
def test_a_malformed_config_is_refused(config, stated):
    with pytest.raises(StartupError, match="quantization_config is not as"):
        config(stated)


@pytest.mark.parametrize(
    ("model", "stated", "gigabytes"),
    [
        ("Llama-3.1-8B", AWQ, 5.75),
        ("Llama-3.1-8B", compressed(group(["Linear"], FP8 | {"strategy": "channel"})), 9.08),
        ("Llama-3.3-70B", GPTQ | {"group_size": 128}, 39.5),
        ("Qwen3-30B-A3B", FP8_BLOCKS, 32.1),
        ("Qwen3-30B-A3B", FP8_BLOCKS | {"fmt": "float8_e4m3fn"}, 32.1),  # as MiniMax spells it
        ("Llama-3.1-8B", compressed(kv_cache_scheme=FP8, format="dense"), 16.06),
    ],
)
def test_the_weights_of_published_models(config, model, stated, gigabytes):
    assert config(stated, model).weight_bytes("bfloat16") == pytest.approx(gigabytes * 1e9, 0.002)


@pytest.mark.parametrize(
    ("holder", "matrices"),
    [("block_sparse_moe", ["w1", "w2", "w3"]), ("mlp", ["gate_proj", "up_proj", "down_proj"])],
)
def test_experts_are_listed_under_their_stored_names(config, holder, matrices):
    listed = [[f"{holder}.experts.0.{matrix}" for matrix in matrices]]
    scheme_of = config(GPTQ | {"modules_in_block_to_quantize": listed}).quantization.scheme_of
    modules = ["mlp.experts.0.gate_up_proj", "mlp.experts.0.down_proj", "self_attn.o_proj"]
    assert [bool(scheme_of(f"model.layers.3.{m}")) for m in modules] == [True, True, False]


def test_the_key_that_compressed_tensors_once_wrote(config):
    assert config(compressed(W4A16), key="compression_config").quantization.rules


def test_a_name_in_an_ignore_list_is_not_a_part_of_a_word(config):
    ignored = ["gate", "layers.1", "model.layers.*.self_attn"]
    scheme_of = config(AWQ | {"modules_to_not_convert": ignored}).quantization.scheme_of
    modules = ["0.mlp.gate_proj", "10.mlp.up_proj", "1.mlp.up_proj", "7.self_attn.o_proj"]
    assert [bool(scheme_of(f"model.layers.{m}")) for m in modules] == [True, True, False, False]


@pytest.mark.parametrize(
    ("size", "ranks", "parts"),
    [(11008, 4, {2688, 2816}), (29568, 8, {3584, 3712}), (768, 4, {192}), (768, 8, {96})],
)
def test_ranks_hold_whole_groups_unless_that_is_too_unequal(config, size, ranks, parts):
    unit = config(AWQ).quantization.split_unit(size, ranks)
    assert {Split.evenly(size, Shard(r, ranks), unit).held_size for r in range(ranks)} == parts


def test_scattered_groups_are_refused_on_several_ranks(config):
    with pytest.raises(StartupError, match=r"-tp 2 does not suit.*desc_act.*it can take 1$"):
        check_against_model(Settings("m", decode_tp=2), config(GPTQ | {"desc_act": True}))
