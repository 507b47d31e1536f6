"""Has each format's own library quantise a matrix, pack it and dequantise it again.

Weights are rounded to the nearest code, since calibration changes the codes and not their layout.
A library dequantises in its scales' type, so it is given them in float32, which rounds nothing.
"""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import compressed_tensors as ct
import torch
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.quantization.utils import calculate_qparams
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.quantizer import Quantizer
from gptqmodel.utils import model as gptq_versions
from torch import Tensor, nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

_INPUT_SCALE = 0.25


class PackedModule(NamedTuple):
    quantization_config: dict[str, Any]
    tensors: dict[str, Tensor]  # by their names within the module
    dequantized: Tensor


def transformers_fp8(weight: Tensor, **options: Any) -> PackedModule:
    config = FineGrainedFP8Config(**options)
    quantizer = SimpleNamespace(quantization_config=config)
    packed = Fp8Quantize(quantizer).convert({"proj.weight": weight})  # type: ignore[arg-type]
    tensors = {name.removeprefix("proj."): tensor for name, tensor in packed.items()}
    inputs: dict[str, Any] = {name: [tensor.float()] for name, tensor in tensors.items()}
    dequantized = Fp8Dequantize(quantizer).convert(inputs)["weight"]
    assert isinstance(dequantized, Tensor)
    if config.activation_scheme == "static":
        tensors["activation_scale"] = torch.tensor(_INPUT_SCALE)
    return PackedModule(config.to_dict(), tensors, dequantized)


def compressed_tensors(weight: Tensor, preset: str, **changes: Any) -> PackedModule:
    scheme = ct.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    model = nn.ModuleDict({"proj": (module := _linear(weight)), "lm_head": nn.Linear(1, 1)})
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    ct.quantization.apply_quantization_config(model, config, show_progress=False)

    rows, inputs = args.block_structure or (1, args.group_size or weight.shape[1])
    rows = len(weight) if args.strategy == "tensor" else rows
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % inputs, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, inputs)).unflatten(0, (-1, rows))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    found = {"weight_scale": scales, "weight_zero_point": zeros}
    for name, value in (found | {"input_scale": torch.tensor([_INPUT_SCALE])}).items():
        if (parameter := getattr(module, name, None)) is not None:
            parameter.data = value.view_as(parameter).to(parameter.dtype)

    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        stated = json.loads((Path(folder) / "config.json").read_text())["quantization_config"]
    if (stored := module.get_parameter("weight_scale")).is_floating_point():
        stored.data = stored.float()
    compressor.decompress_model(model)
    return PackedModule(stated, tensors, module.weight.data.float())


def autoawq(weight: Tensor, group_size: int) -> PackedModule:
    options = SimpleNamespace(w_bit=4, group_size=group_size, zero_point=True)
    rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, weight.float())
    module = WQLinear_GEMM.from_linear(
        _linear(rounded), 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    floats = dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, group_size)
    config = AwqConfig(q_group_size=group_size).to_transformers_dict()
    return PackedModule(config, module.state_dict(), floats.T)


def gptqmodel(weight: Tensor, group_size: int, **options: Any) -> PackedModule:
    config = QuantizeConfig(bits=4, group_size=group_size, offload_to_disk=False, **options)
    outputs, inputs = weight.shape
    # Calibration gives matrices with the same inputs the same order, and so does this.
    scattered = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    places = scattered if config.desc_act else torch.arange(inputs)
    groups = places // (inputs if group_size == -1 else group_size)
    quantizer, scales, zeros = Quantizer(config), [], []
    quantizer.configure(perchannel=True)
    for group in groups.unique():
        quantizer.find_params(weight[:, groups == group].float(), weight=True)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)

    module = TorchLinear(4, group_size, config.sym, config.desc_act, inputs, outputs)
    module.pack_original(_linear(weight), torch.cat(scales, 1), torch.cat(zeros, 1), groups.int())
    if is_v1 := config.format == "gptq":
        gptq_versions.convert_gptq_v2_to_v1_format_module(module, config)
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if is_v1:
        gptq_versions.convert_gptq_v1_to_v2_format_module(module, 4, torch.int32)
    module.scales = module.scales.float()
    stated = {name: value for name, value in config.to_dict().items() if name != "meta"}
    return PackedModule(stated, tensors, module.dequantize_weight().T)


def _linear(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
    return linear


def formats(group_size: int, wide_size: int) -> dict[str, Callable[[Tensor], PackedModule]]:
    """`group_size` must divide the matrices. `wide_size` is for where it need not."""
    block = [group_size, group_size]
    return {
        "fp8-tensor": partial(transformers_fp8, weight_block_size=None, activation_scheme="static"),
        "fp8-block": partial(transformers_fp8, weight_block_size=block),
        "fp8-block-ue8m0": partial(transformers_fp8, weight_block_size=block, scale_fmt="ue8m0"),
        "ct-fp8-tensor": partial(compressed_tensors, preset="FP8"),
        "ct-fp8-channel": partial(compressed_tensors, preset="FP8_DYNAMIC"),
        "ct-fp8-block": partial(
            compressed_tensors, preset="FP8_BLOCK", block_structure=[wide_size] * 2
        ),
        "ct-int4": partial(compressed_tensors, preset="W4A16", group_size=group_size),
        "ct-int4-zeros": partial(compressed_tensors, preset="W4A16_ASYM", group_size=group_size),
        "ct-mxfp4": partial(compressed_tensors, preset="MXFP4A16"),
        "awq": partial(autoawq, group_size=group_size),
        "gptq": partial(gptqmodel, group_size=wide_size, sym=True, desc_act=False),
        "gptq-zeros-desc-act": partial(gptqmodel, group_size=wide_size, sym=False, desc_act=True),
        "gptq-v2-channel": partial(gptqmodel, group_size=-1, sym=False, format="gptq_v2"),
    }
