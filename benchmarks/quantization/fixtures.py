"""Writes the small matrices by which the tests pin each format's layout.

python -m benchmarks.quantization.fixtures tests/engine/quantization/packed.safetensors
"""

import argparse
import json

import torch
from safetensors.torch import save_file

from benchmarks.quantization.libraries import formats

SHAPE = (32, 96)
GROUP_SIZE, WIDE_SIZE = 16, 64
# Every output's place in a word, and both sides of each block's edge.
KEPT_ROWS = [0, 5, 9, 15, 16, 18, 20, 27, 30]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    weight = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16()
    # Some groups have no negative weight, which gives them the zero that GPTQ v1 cannot store.
    weight[[0, 18]] = weight[[0, 18]].abs()
    tensors, configs = {"rows": torch.tensor(KEPT_ROWS)}, {}
    for name, quantize in formats(GROUP_SIZE, WIDE_SIZE).items():
        configs[name], packed, dequantized = quantize(weight)
        for tensor, value in (packed | {"dequantized": dequantized[KEPT_ROWS]}).items():
            tensors[f"{name}.{tensor}"] = value.contiguous()
    save_file(tensors, parser.parse_args().file, {"configs": json.dumps(configs)})


if __name__ == "__main__":
    main()
