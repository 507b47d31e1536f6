"""Reads the tensors that each format has for a matrix. They, not the config, say what it holds."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine.kernels.weight import INT4_MIDDLE, pack_nibbles, unpack_nibbles
from engine.model_loader.checkpoint import FLOATS
from engine.quantization.module_tensors import ModuleTensors
from engine.quantization.scheme import MXFP4, MXFP4_GROUP_SIZE, WORD_CODES, Scheme, TensorLayout
from engine.quantization.stored_matrix import StoredMatrix, damaged
from wire.errors import StartupError

CODES_TENSORS = ("weight", "qweight", "weight_packed")
_FP8, _WORDS, _BYTES, _INDEXES = ["F8_E4M3"], ["I32"], ["U8"], ["I32", "I64"]
_POWERS_OF_TWO = ("U8", "F8_E8M0")
# Above it a weight can overflow bfloat16, and 255 stands for NaN.
_LARGEST_EXPONENT = 252
# Of bfloat16, and its bits for the exponent 0, which stands for a subnormal number.
_MANTISSA_BITS, _LEAST_POWER = 7, 0x40
_FP8_NAN = 0x7F  # with either sign
# For each of eight outputs, its place in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
# GPTQ's first version stores each zero less one. GPTQModel subtracts this from whole words.
_ONE_IN_EACH_NIBBLE = 0x11111111


def find_matrix(tensors: ModuleTensors, schemes: Sequence[Scheme]) -> StoredMatrix | None:
    """None unless the tensors have the layout of one of the schemes."""
    if "blocks" in tensors or (tensors.in_stack and "scales" in tensors):
        return _gpt_oss(tensors)
    if not (possible := [scheme for scheme in schemes if _has_codes(tensors, scheme.layout)]):
        return None
    # If none fits, reading the first says what is wrong.
    scheme = next((each for each in possible if _scales_fit(tensors, each)), possible[0])
    return _READERS[scheme.layout](tensors, scheme)


def _has_codes(tensors: ModuleTensors, layout: TensorLayout) -> bool:
    if layout == "fp8":
        codes = tensors.info("weight")
        return codes is not None and codes.dtype.startswith("F8")
    if layout in ("pack-quantized", "mxfp4"):
        codes = tensors.info("weight_packed")
        return codes is not None and (codes.dtype in _BYTES) == (layout == "mxfp4")
    return "qweight" in tensors


def _scales_fit(tensors: ModuleTensors, scheme: Scheme) -> bool:
    scales = tensors.info(tensors.first_of("scales", "weight_scale_inv", "weight_scale"))
    return scales is not None and math.prod(scales.shape) == math.prod(_grid(tensors, scheme))


def _grid(tensors: ModuleTensors, scheme: Scheme) -> tuple[int, int]:
    """How many scales there are down the outputs, and along the inputs."""
    outputs, inputs = tensors.shape
    return math.ceil(outputs / scheme.block_rows), math.ceil(inputs / (scheme.group_size or inputs))


def _fp8(tensors: ModuleTensors, scheme: Scheme) -> StoredMatrix:
    def read_codes(outputs: slice, inputs: slice) -> Tensor:
        floats = tensors.read_by_output("weight", tensors.shape, _FP8, outputs, inputs)
        codes = floats.view(torch.uint8)
        if (codes & _FP8_NAN).max() == _FP8_NAN:
            raise damaged(tensors.full_name("weight"), "a weight that is not a number")
        return codes

    # Despite its name, the first multiplies the codes too.
    name, outputs = tensors.first_of("weight_scale_inv", "weight_scale"), tensors.shape[0]
    read, block_rows = tensors.read_by_output, scheme.block_rows
    shape: tuple[int, ...] = _grid(tensors, scheme)
    if scheme.group_size is None and (stored := tensors.info(name)):
        # One for the tensor, one for each row, or in a stack one each for the gate and the rest.
        count = math.prod(stored.shape)
        if count in (1, outputs) or (count == 2 and tensors.in_stack):
            read, shape, block_rows = tensors.read, stored.shape, math.ceil(outputs / count)
    scales = _as_scales(read(name, shape, (*FLOATS, *_POWERS_OF_TWO)), tensors.full_name(name))
    scales = scales.view(math.ceil(outputs / block_rows), -1).repeat_interleave(block_rows, 0)
    _drop_zero_points(tensors, "weight_zero_point", "input_zero_point")
    input_scale = _input_scale(tensors, scheme)
    return StoredMatrix(tensors.name, tensors.shape, scheme, read_codes, scales, None, input_scale)


def _input_scale(tensors: ModuleTensors, scheme: Scheme) -> float | None:
    name = tensors.first_of("activation_scale", "input_scale")
    if not (scheme.static_inputs and (stored := tensors.info(name))):
        tensors.checkpoint.skip_one(tensors.full_name(name))
        return None
    scale = tensors.read(name, stored.shape, FLOATS).max().item()
    # An expert that no token reached in calibration may hold anything.
    return scale if 0 < scale < math.inf else 1.0


def _awq(tensors: ModuleTensors, scheme: Scheme) -> StoredMatrix:
    """Its tensors go by input, and each word holds eight outputs."""
    (outputs, groups), inputs = _grid(tensors, scheme), tensors.shape[1]

    def by_output(words: Tensor) -> Tensor:
        return unpack_nibbles(words).view(len(words), -1, WORD_CODES)[..., _AWQ_PLACES].flatten(1).T

    def read_codes(rows: slice, columns: slice) -> Tensor:
        words = tensors.read("qweight", (inputs, _words(outputs)), _WORDS, columns, _covering(rows))
        return pack_nibbles(by_output(words)[rows.start % WORD_CODES :][: rows.stop - rows.start])

    zeros = by_output(tensors.read("qzeros", (groups, _words(outputs)), _WORDS))
    scales = tensors.read("scales", (groups, outputs), FLOATS).T
    return StoredMatrix(tensors.name, tensors.shape, scheme, read_codes, scales, zeros)


def _gptq(tensors: ModuleTensors, scheme: Scheme) -> StoredMatrix:
    """Its tensors go by input. A word holds eight inputs' codes, or eight outputs' zeros."""
    (outputs, groups), inputs = _grid(tensors, scheme), tensors.shape[1]

    def read_codes(rows: slice, columns: slice) -> Tensor:
        words = tensors.read("qweight", (_words(inputs), outputs), _WORDS, _covering(columns), rows)
        return _as_bytes(words.T, columns)

    words = tensors.read("qzeros", (groups, _words(outputs)), _WORDS)
    zeros = unpack_nibbles(words + _ONE_IN_EACH_NIBBLE if scheme.layout == "gptq" else words)
    zeros = zeros[:, :outputs].T
    return StoredMatrix(
        tensors.name,
        tensors.shape,
        scheme,
        read_codes,
        tensors.read("scales", (groups, outputs), FLOATS).T,
        zeros if scheme.has_zeros or (zeros != INT4_MIDDLE).any() else None,
        groups=_groups(tensors, "g_idx"),
    )


def _pack_quantized(tensors: ModuleTensors, scheme: Scheme) -> StoredMatrix:
    """compressed-tensors' integers. A word holds eight inputs' codes, or eight outputs' zeros."""
    (outputs, groups), inputs = _grid(tensors, scheme), tensors.shape[1]

    def read_codes(rows: slice, columns: slice) -> Tensor:
        shape = (outputs, _words(inputs))
        words = tensors.read("weight_packed", shape, _WORDS, rows, _covering(columns))
        return _as_bytes(words, columns)

    zeros, stored_zeros = None, tensors.info("weight_zero_point")
    if stored_zeros and stored_zeros.dtype == "I8":  # as its early releases wrote them
        signed = tensors.read("weight_zero_point", (outputs, groups), ["I8"])
        zeros = (signed + INT4_MIDDLE).byte() if scheme.has_zeros or signed.any() else None
    elif stored_zeros or scheme.has_zeros:
        words = tensors.read("weight_zero_point", (_words(outputs), groups), _WORDS)
        zeros = unpack_nibbles(words.T)[:, :outputs].T
    tensors.checkpoint.skip_one(tensors.full_name("weight_shape"))
    return StoredMatrix(
        tensors.name,
        tensors.shape,
        scheme,
        read_codes,
        tensors.read("weight_scale", (outputs, groups), FLOATS),
        zeros,
        groups=_groups(tensors, "weight_g_idx"),
    )


def _mxfp4(tensors: ModuleTensors, scheme: Scheme) -> StoredMatrix:
    """As compressed-tensors stores it."""

    def read_codes(rows: slice, columns: slice) -> Tensor:
        shape = (tensors.shape[0], tensors.shape[1] // 2)
        pairs = slice(columns.start // 2, columns.stop // 2)
        return tensors.read("weight_packed", shape, _BYTES, rows, pairs)

    exponents = tensors.read("weight_scale", _grid(tensors, scheme), _POWERS_OF_TWO)
    scales = _as_scales(exponents, tensors.full_name("weight_scale"))
    return StoredMatrix(tensors.name, tensors.shape, scheme, read_codes, scales)


def _gpt_oss(tensors: ModuleTensors) -> StoredMatrix:
    """MXFP4, with a dimension for the bytes of a group."""
    if tensors.shape[1] % MXFP4_GROUP_SIZE:
        raise StartupError(
            f"tensor {tensors.full_name('blocks')} holds MXFP4 blocks of {MXFP4_GROUP_SIZE} "
            f"weights, but config.json implies rows of {tensors.shape[1]}"
        )
    grid = _grid(tensors, MXFP4)

    def read_codes(rows: slice, columns: slice) -> Tensor:
        blocks = tensors.read("blocks", (*grid, MXFP4_GROUP_SIZE // 2), _BYTES, rows)
        return blocks.flatten(1)[:, columns.start // 2 : columns.stop // 2]

    scales = _as_scales(tensors.read("scales", grid, _BYTES), tensors.full_name("scales"))
    return StoredMatrix(tensors.name, tensors.shape, MXFP4, read_codes, scales)


_READERS: dict[TensorLayout, Callable[[ModuleTensors, Scheme], StoredMatrix]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "pack-quantized": _pack_quantized,
    "mxfp4": _mxfp4,
}


def _as_scales(scales: Tensor, name: str) -> Tensor:
    """Exponents become bfloat16, which holds each power exactly."""
    if scales.element_size() > 1:
        return scales
    exponents = scales.view(torch.uint8)
    if exponents.max() > _LARGEST_EXPONENT:
        raise damaged(name, f"a scale above {_LARGEST_EXPONENT}")
    return (exponents.short() << _MANTISSA_BITS).clamp_(min=_LEAST_POWER).view(torch.bfloat16)


def _groups(tensors: ModuleTensors, name: str) -> Tensor | None:
    if name not in tensors:
        return None
    groups = tensors.read(name, tensors.shape[1:], _INDEXES)
    return None if groups.max() < 0 else groups  # compressed-tensors' mark for no order


def _drop_zero_points(tensors: ModuleTensors, *names: str) -> None:
    """Early releases of compressed-tensors wrote them for FP8 too."""
    for name in names:
        if (stored := tensors.info(name)) and (
            tensors.read(name, stored.shape, [stored.dtype]).float().any()
        ):
            raise StartupError(
                f"tensor {tensors.full_name(name)} is not zero; only symmetric FP8 is supported"
            )


def _words(codes: int) -> int:
    return math.ceil(codes / WORD_CODES)


def _covering(codes: slice) -> slice:
    return slice(codes.start // WORD_CODES, _words(codes.stop))


def _as_bytes(words: Tensor, columns: slice) -> Tensor:
    as_bytes = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return as_bytes[:, : (columns.stop - columns.start) // 2]
