"""Tiny checkpoints in every quantised format, each with a dequantised copy for transformers.

test_layouts.py holds the readers to what the formats' own libraries wrote.
"""

import functools
import re
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import pad

from tests.mxfp4 import save_copy, save_mxfp4_pair

_LAYERS = r"(?!.*(embed|\.gate$|expert_gate$|router)).*layers\.|.*per_layer_model"


def _grid(weight, rows, groups):
    """The largest magnitude in each block of rows and group of inputs."""
    by_group = [weight[:, groups == group].abs().amax(1) for group in groups.unique()]
    return torch.stack([block.amax(0) for block in torch.stack(by_group, 1).split(rows)])


def _words(nibbles, places=range(8)):
    eights = pad(nibbles.long(), (0, -nibbles.shape[1] % 8)).unflatten(1, (-1, 8))
    return (eights[..., list(places)] << 4 * torch.arange(8)).sum(2).int()


def fp8(weight, rows=None, size=None, scale_name="weight_scale", input_name=None):
    rows, groups = rows or len(weight), torch.arange(weight.shape[1]) // (size or weight.shape[1])
    scales = _grid(weight, rows, groups) / 448
    by_weight = scales.repeat_interleave(rows, 0)[: len(weight), groups]
    codes = (weight / by_weight).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, scale_name: scales if size or rows == 1 else scales.squeeze()}
    return tensors | (
        {input_name: torch.tensor(0.05)} if input_name else {}
    ), codes.float() * by_weight


def int4(weight, layout, size=None, symmetric=False, scattered=False):
    inputs, generator = weight.shape[1], torch.Generator().manual_seed(weight.shape[1])
    places = torch.randperm(inputs, generator=generator) if scattered else torch.arange(inputs)
    groups = places // (size or inputs)
    scales = (_grid(weight, 1, groups) / 5).half()
    zeros = torch.randint(*((8, 9) if symmetric else (5, 11)), scales.shape, generator=generator)
    codes = (weight / scales[:, groups]).round() + zeros[:, groups]
    if layout == "awq":
        places = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": _words(codes.T, places), "qzeros": _words(zeros.T, places)}
        tensors["scales"] = scales.T
    elif layout == "pack-quantized":
        tensors = {"weight_packed": _words(codes), "weight_shape": torch.tensor(weight.shape)}
        tensors["weight_scale"] = scales
        tensors |= {} if symmetric else {"weight_zero_point": _words(zeros.T).T}
        tensors |= {"weight_g_idx": groups.int()} if scattered else {}
    else:
        tensors = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - int(layout == "gptq"))}
        tensors |= {"scales": scales.T, "g_idx": groups.int()}
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].float()


class Format(NamedTuple):
    config: dict
    # By a pattern for modules' names, of which the first holds. None for floats.
    packers: dict


def group(targets, weights, inputs=None):
    stored_as = "float-quantized" if weights["type"] == "float" else "pack-quantized"
    return {
        "targets": targets,
        "format": stored_as,
        "weights": weights,
        "input_activations": inputs,
    }


def compressed(*groups, ignore=("lm_head",), **others):
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": each for number, each in enumerate(groups)},
        "ignore": list(ignore),
    } | others


FP8 = {"type": "float", "num_bits": 8}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}
_packed = functools.partial(int4, layout="pack-quantized", size=16)
_gptq = functools.partial(int4, layout="gptq", size=16)
_by_channel = functools.partial(fp8, rows=1)
FORMATS = {
    "fp8-tensor": Format(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        {_LAYERS: functools.partial(fp8, input_name="input_scale")},
    ),
    "fp8-block": Format(
        {
            "quant_method": "fp8",
            "weight_block_size": [24, 32],
            "modules_to_not_convert": ["in_proj_a", "linear_attn.in_proj_b", "*.in_proj_ba"],
        },
        {
            r".*in_proj_(a|b|ba)$": None,
            _LAYERS: functools.partial(fp8, rows=24, size=32, scale_name="weight_scale_inv"),
        },
    ),
    "fp8-channel": Format(
        compressed(group(["Linear"], FP8 | {"strategy": "channel"}, FP8), ignore=[]),
        {f"lm_head|{_LAYERS}": _by_channel},
    ),
    "awq": Format(
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
        {_LAYERS: functools.partial(int4, layout="awq", size=32)},
    ),
    "gptq": Format(GPTQ, {_LAYERS: functools.partial(_gptq, symmetric=True)}),
    "gptq-desc-act": Format(
        GPTQ | {"sym": False, "desc_act": True},
        {_LAYERS: functools.partial(_gptq, scattered=True)},
    ),
    "gptq-v2": Format(
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2", "group_size": -1, "lm_head": True},
        {f"lm_head|{_LAYERS}": functools.partial(int4, layout="gptq_v2")},
    ),
    "gptq-dynamic": Format(
        GPTQ | {"sym": False, "dynamic": {"-:.*attn.*": {}, "+:.*up_proj": {"group_size": 32}}},
        {".*attn": None, ".*up_proj": functools.partial(_gptq, size=32), _LAYERS: _gptq},
    ),
    "int4": Format(compressed(group(["Linear"], INT4 | {"symmetric": False})), {_LAYERS: _packed}),
    "int4-actorder": Format(
        compressed(group(["Linear"], INT4 | {"actorder": "group"})),
        {_LAYERS: functools.partial(_packed, symmetric=True, scattered=True)},
    ),
    # Each fused projection has parts that differ.
    "mixed": Format(
        compressed(
            group(["Linear"], INT4),
            group(["re:.*gate_proj"], INT4 | {"symmetric": False, "group_size": 32}),
            group(["re:.*(down_proj|k_proj|in_proj_z)$"], FP8 | {"strategy": "channel"}),
            ignore=["lm_head", "model.layers.1.self_attn.v_proj"],
        ),
        {
            r".*\.1\.self_attn\.v_proj": None,
            ".*gate_proj": functools.partial(_packed, size=32),
            ".*(down_proj|k_proj|in_proj_z)$": _by_channel,
            _LAYERS: functools.partial(_packed, symmetric=True),
        },
    ),
}


def tensors_of(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def save_pair(source, parent, form):
    """Two copies of a saved model under `parent`: quantised, and dequantised again."""
    quantised, dequantised = {}, tensors_of(source)
    for name, tensor in dequantised.items():
        module, is_stack = (
            name.removesuffix(".weight"),
            bool(re.search(r"experts\.\w+_proj$", name)),
        )
        pack = next((pack for key, pack in form.packers.items() if re.match(key, module)), None)
        if not pack or tensor.ndim != 2 + is_stack:
            quantised[name] = tensor
        elif is_stack:
            parts, floats = zip(*map(pack, tensor), strict=True)
            dequantised[name] = torch.stack(floats)
            for key in parts[0]:
                stacked = torch.stack([part[key] for part in parts])
                quantised[name + f"_{key}".removeprefix("_weight")] = stacked
        else:
            parts, dequantised[name] = pack(tensor)
            quantised |= {f"{module}.{key}": part.contiguous() for key, part in parts.items()}
    return (
        save_copy(source, parent / "quantised", quantised, {"quantization_config": form.config}),
        save_copy(source, parent / "dequantised", dequantised, {}),
    )


@pytest.fixture(scope="session")
def quantised_model(tiny_model, tmp_path_factory):
    """The two folders of a family's tiny model in a format."""

    @functools.cache
    def save(family, name):
        source, parent = tiny_model(family), tmp_path_factory.mktemp(name)
        if name == "mxfp4":
            return save_mxfp4_pair(source, parent)
        return save_pair(source, parent, FORMATS[name])

    return save
