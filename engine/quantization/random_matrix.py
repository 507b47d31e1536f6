"""Makes up a quantised matrix, for --load-format dummy."""

import math

import torch
from torch import Tensor

from engine.kernels.weight import INT4_MIDDLE
from engine.model_loader.checkpoint import RandomCheckpoint
from engine.quantization.scheme import Scheme
from engine.quantization.stored_matrix import StoredMatrix

# They make the weights about as large as made-up floats. Each is in its kind's usual type.
_SCALES = {
    "fp8": (2**-5, torch.float32),
    "int4": (2**-8, torch.float16),
    "mxfp4": (2**-7, torch.bfloat16),
}
_FP8_BELOW_TWO = 0b10111111


def random_matrix(
    checkpoint: RandomCheckpoint, name: str, shape: tuple[int, int], scheme: Scheme
) -> StoredMatrix:
    (outputs, inputs), is_fp8 = shape, scheme.kind == "fp8"
    per_byte = 1 if is_fp8 else 2

    def read_codes(rows: slice, columns: slice) -> Tensor:
        whole = checkpoint.take_bytes(name, (outputs, inputs // per_byte))
        codes = whole[rows, columns.start // per_byte : columns.stop // per_byte]
        return codes & _FP8_BELOW_TWO if is_fp8 else codes.clone()

    grid, device = (outputs, math.ceil(inputs / (scheme.group_size or inputs))), checkpoint.device
    scale, dtype = _SCALES[scheme.kind]
    zeros = torch.full(grid, INT4_MIDDLE, dtype=torch.uint8, device=device)
    in_order = torch.arange(inputs, device=device) // (scheme.group_size or inputs)
    return StoredMatrix(
        name,
        shape,
        scheme,
        read_codes,
        torch.full(grid, scale, dtype=dtype, device=device),
        zeros if scheme.has_zeros else None,
        1.0 if scheme.static_inputs else None,
        groups=in_order.flip(0) if scheme.act_order else None,
    )
