"""GPT-OSS checkpoints in the form that OpenAI publishes."""

import json
import math
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

QUANTIZATION_CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def save_mxfp4_pair(source, parent):
    """Two copies of a saved GPT-OSS under `parent`: one in MXFP4, and the same model unquantised.

    The experts' matrices are drawn anew, about as large as those in `source`, and transformers'
    dequantiser fills in the second copy. The hidden and inner sizes must be multiples of 32.
    """
    generator = torch.Generator().manual_seed(0)
    quantised, dequantised = {}, {}
    for file in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                blocks, scales = _draw_like(tensor, generator)
                quantised |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                dequantised[name] = convert_moe_packed_tensors(blocks, scales).to(tensor.dtype)
            else:
                quantised[name] = dequantised[name] = tensor
    return (
        save_copy(
            source, parent / "mxfp4", quantised, {"quantization_config": QUANTIZATION_CONFIG}
        ),
        save_copy(source, parent / "dequantised", dequantised, {}),
    )


def _draw_like(matrices, generator):
    experts, in_size, out_size = matrices.shape
    assert in_size % 32 == 0, f"rows of {in_size} weights do not divide into blocks"
    shape = (experts, out_size, in_size // 32)
    # Random codes have a deviation of about 3.
    scale = 127 + round(math.log2(matrices.std().item() / 3))
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(scale - 1, scale + 2, shape, dtype=torch.uint8, generator=generator)
    return blocks, scales


def save_copy(source, folder, tensors, config_changes):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder
