"""The ways in which published checkpoints are quantised, and random weights in each."""

from typing import Literal, NamedTuple

import torch

from engine.kernels.weight import QuantizedWeight

# The root mean square of random codes' values.
_CODE_SIZES = {"fp8": 100.0, "int4": 5.0, "mxfp4": 3.0}


class WeightScheme(NamedTuple):
    kind: Literal["fp8", "int4", "mxfp4"]
    group_size: int | None  # None for a whole row
    scale_dtype: torch.dtype
    has_zeros: bool = False
    is_reordered: bool = False
    fp8_inputs: bool = False
    has_input_scale: bool = False

    def random_weight(self, outputs: int, inputs: int, device: torch.device) -> QuantizedWeight:
        """Its products are about as large as its inputs."""
        group_size = self.group_size or inputs
        by_group = (outputs, -(-inputs // group_size))
        row_bytes = inputs if self.kind == "fp8" else inputs // 2
        codes = torch.randint(256, (outputs, row_bytes), dtype=torch.uint8, device=device)
        scales = (0.5 + torch.rand(by_group, device=device)) / _CODE_SIZES[self.kind] / inputs**0.5
        if self.kind == "fp8":
            codes = torch.where(codes & 127 == 127, 0, codes)  # NaN
        elif self.kind == "mxfp4":
            scales = scales.log2().round().exp2()
        zeros = torch.randint(17, by_group, dtype=torch.uint8, device=device)
        return QuantizedWeight(
            self.kind,
            codes,
            scales.to(self.scale_dtype),
            group_size,
            zeros if self.has_zeros else None,
            self.fp8_inputs,
            # Normally distributed inputs now and then exceed its range.
            (2 + float(torch.rand(()))) / 448 if self.has_input_scale else None,
            torch.randperm(inputs, device=device) if self.is_reordered else None,
        )


SCHEMES = {
    "FP8 in blocks": WeightScheme("fp8", 128, torch.float32, fp8_inputs=True),
    "FP8 per channel": WeightScheme("fp8", None, torch.bfloat16, fp8_inputs=True),
    "FP8, static": WeightScheme("fp8", None, torch.float32, fp8_inputs=True, has_input_scale=True),
    "FP8, weights only": WeightScheme("fp8", None, torch.bfloat16),
    "INT4, symmetric": WeightScheme("int4", 128, torch.bfloat16),
    "INT4 with zeros": WeightScheme("int4", 128, torch.float16, has_zeros=True),
    "INT4, reordered": WeightScheme("int4", 32, torch.float16, has_zeros=True, is_reordered=True),
    "MXFP4": WeightScheme("mxfp4", 32, torch.bfloat16),
}
