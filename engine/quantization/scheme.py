"""How a module's matrix is quantised, and to which modules that applies."""

import re
from dataclasses import dataclass
from typing import Literal

# Codes are stored eight to a word, and the kernels' groups are multiples of it.
WORD_CODES = 8
MXFP4_GROUP_SIZE = 32

# The names and the order of a module's tensors. fp8 serves both methods that store such weights.
TensorLayout = Literal["fp8", "awq", "gptq", "gptq_v2", "pack-quantized", "mxfp4"]


@dataclass(frozen=True)
class Scheme:
    """Its fields seed page keys."""

    layout: TensorLayout
    # The inputs that share a scale. None for all of them.
    group_size: int | None
    # The outputs that share a group's scale, in FP8's blocks.
    block_rows: int = 1
    has_zeros: bool = False
    # Whether a group's inputs are scattered over the row: GPTQ's desc_act.
    act_order: bool = False
    fp8_inputs: bool = False
    # Whether their scale is in the checkpoint, rather than found for each token.
    static_inputs: bool = False

    @property
    def kind(self) -> Literal["fp8", "int4", "mxfp4"]:
        return "fp8" if self.layout == "fp8" else "mxfp4" if self.layout == "mxfp4" else "int4"


@dataclass(frozen=True)
class SchemeRule:
    pattern: re.Pattern[str]  # matches from the start of a module's name
    scheme: Scheme | None  # None for floats


MXFP4 = Scheme("mxfp4", MXFP4_GROUP_SIZE)
