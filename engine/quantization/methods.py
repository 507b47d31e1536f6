"""Turns each method's quantization_config into rules, and refuses what the kernels cannot run."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from engine.model_loader.weight_files import USE_ANOTHER_FORMAT
from engine.quantization.scheme import MXFP4, MXFP4_GROUP_SIZE, WORD_CODES, Scheme, SchemeRule
from wire.errors import StartupError

_Options = Mapping[str, Any]
_ANY = re.compile("")
_HEAD = SchemeRule(re.compile(r"(.*\.)?(lm_head|embed_out)$"), None)
_SCATTERING_ORDERS = (True, "group", "dynamic")  # actorder's others leave no trace in a checkpoint


def _fp8(stated: _Options) -> list[SchemeRule]:
    is_static = _require(stated, "activation_scheme", "dynamic", "static") == "static"
    _require(stated, "fmt", "e4m3", "float8_e4m3fn")
    _require(stated, "expert_dtype", "fp8")
    rows, inputs = _block(stated, "weight_block_size")
    scheme = Scheme("fp8", inputs, rows, fp8_inputs=True, static_inputs=is_static)
    ignored = [*_names(stated, "modules_to_not_convert"), *_names(stated, "ignored_layers")]
    return [*_holding(ignored, None), _HEAD, SchemeRule(_ANY, scheme)]


def _awq(stated: _Options) -> list[SchemeRule]:
    _require(stated, "bits", 4)
    _require(stated, "zero_point", True)
    for option in ("version", "format", "checkpoint_format"):
        _require(stated, option, "gemm")
    if stated.get("backend") == "llm-awq":
        _require(stated, "backend", "autoawq")
    scheme = Scheme("awq", _group_size(stated, 128), has_zeros=True)
    return [*_gptqmodel_rules(stated, lambda changed: _awq(changed)[-1]), SchemeRule(_ANY, scheme)]


def _gptq(stated: _Options) -> list[SchemeRule]:
    _require(stated, "bits", 4)
    _require(stated, "pack_dtype", "int32")
    _require(stated, "is_marlin_format", False)
    option = "checkpoint_format" if stated.get("checkpoint_format") else "format"
    is_v2 = _require(stated, option, "gptq", "gptq_v2") == "gptq_v2"
    group_size = _group_size(stated, 128)
    scheme = Scheme(
        "gptq_v2" if is_v2 else "gptq",
        group_size,
        has_zeros=not stated.get("sym", True),
        act_order=bool(stated.get("desc_act") and group_size),
    )
    rules = _gptqmodel_rules(stated, lambda changed: _gptq(changed)[-1])
    if blocks := stated.get("modules_in_block_to_quantize"):
        return [*rules, *_holding([name for block in blocks for name in block], scheme)]
    return [*rules, SchemeRule(_ANY, scheme)]


def _gptqmodel_rules(stated: _Options, rule: Callable[[_Options], SchemeRule]) -> list[SchemeRule]:
    """The exceptions that AWQ and GPTQ have in common. GPTQModel writes both."""
    for option in ("adapter", "rotation"):
        _require_unset(stated, option)
    rules = _holding(_names(stated, "modules_to_not_convert"), None)
    if not stated.get("lm_head"):
        rules.append(_HEAD)
    for key, changes in (stated.get("dynamic") or {}).items():
        changed = None if key.startswith("-:") else {**stated, **changes, "dynamic": None}
        pattern = re.compile(re.sub(r"^[-+]:", "", key))
        rules.append(SchemeRule(pattern, rule(changed).scheme if changed else None))
    return rules


def _mxfp4(stated: _Options) -> list[SchemeRule]:
    return [SchemeRule(re.compile(r".*\.experts\."), MXFP4)]


def _compressed_tensors(stated: _Options) -> list[SchemeRule]:
    for option in ("transform_config", "moe_sparsity_config"):
        _require_unset(stated, option)
    _require(stated.get("sparsity_config") or {}, "format", "dense", of="sparsity_config.")
    named, patterns, linear = [], [], []
    for name, group in (stated.get("config_groups") or {}).items():
        # Without weights, a group holds scales for attention's queries, keys and values.
        if not group.get("weights"):
            continue
        _require(stated, "quantization_status", "compressed", "frozen")
        scheme = _group_scheme({"format": stated.get("format")} | _stated(group), f"{name}.")
        targets = _names(group, "targets")
        named += _named([target for target in targets if not target.startswith("re:")], scheme)
        patterns += _named([target for target in targets if target.startswith("re:")], scheme)
        linear += [SchemeRule(_ANY, scheme)] if "Linear" in targets else []
    return [*_named(_names(stated, "ignore"), None), *named, *patterns, *linear]


def _group_scheme(group: _Options, name: str) -> Scheme:
    formats = ("float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized")
    stored_as = _require(group, "format", *formats, "mixed-precision", of=name)
    _require_unset(group, "output_activations", of=name)
    weights, of = {"type": "int", "num_bits": 8} | _stated(group["weights"]), f"{name}weights."
    is_float = _require(weights, "type", "float", "int", of=of) == "float"
    is_fp8 = is_float and stored_as != "mxfp4-pack-quantized"
    _require(weights, "num_bits", 8 if is_fp8 else 4, of=of)
    _require(weights, "dynamic", False, of=of)
    if is_float:
        _require(weights, "symmetric", True, of=of)
    if is_fp8:
        _require(weights, "strategy", "tensor", "channel", "group", "block", of=of)
        if inputs := group.get("input_activations"):
            _require(inputs, "type", "float", of=f"{name}input_activations.")
            _require(inputs, "num_bits", 8, of=f"{name}input_activations.")
        rows, size = _block(weights, "block_structure", of)
        return Scheme(
            "fp8",
            size or _group_size(weights, -1, of),
            rows,
            fp8_inputs=bool(inputs),
            static_inputs=bool(inputs and not inputs.get("dynamic")),
        )
    _require_unset(group, "input_activations", of=name)
    if is_float:
        _require(weights, "group_size", MXFP4_GROUP_SIZE, of=of)
        return MXFP4
    _require(group, "format", "pack-quantized", "mixed-precision", of=name)
    _require(weights, "strategy", "group", "channel", of=of)
    return Scheme(
        "pack-quantized",
        _group_size(weights, -1, of),
        has_zeros=not weights.get("symmetric", True),
        act_order=weights.get("actorder") in _SCATTERING_ORDERS,
    )


# By quant_method. The first rule that matches a module holds, and with none it is in floats.
METHODS: dict[str, Callable[[_Options], list[SchemeRule]]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}


def refusal(option: str, value: object, supported: str) -> StartupError:
    return StartupError(
        f"quantization_config's {option} {json.dumps(value)[:80]} is not supported; "
        f"only {supported}. To serve this model, {USE_ANOTHER_FORMAT}"
    )


def _require(stated: _Options, option: str, *supported: object, of: str = "") -> object:
    """An option that is not set has the first value."""
    value = supported[0] if stated.get(option) is None else stated[option]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        listed = " or ".join(map(json.dumps, supported))
        raise refusal(of + option, stated[option], f"{listed} is")
    return value


def _require_unset(stated: _Options, option: str, of: str = "") -> None:
    if stated.get(option):
        raise refusal(of + option, stated[option], "null is")


def _stated(options: _Options) -> dict[str, Any]:
    return {option: value for option, value in options.items() if value is not None}


def _group_size(stated: _Options, default: int, of: str = "") -> int | None:
    if (size := _stated(stated).get("group_size", default)) == -1:
        return None
    if not isinstance(size, int) or size < 1 or size % WORD_CODES:
        raise refusal(f"{of}group_size", size, f"-1 or a multiple of {WORD_CODES} is")
    return size


def _block(stated: _Options, option: str, of: str = "") -> tuple[int, int | None]:
    """Its rows and its inputs."""
    match stated.get(option):
        case None:
            return 1, None
        case [int(rows), int(inputs)] if rows > 0 and inputs > 0 and inputs % WORD_CODES == 0:
            return rows, inputs
    raise refusal(of + option, stated[option], f"[rows, a multiple of {WORD_CODES}] is")


def _names(stated: _Options, option: str) -> list[str]:
    names = stated.get(option) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise refusal(option, names, "a list of names is")
    return names


def _holding(names: Iterable[str], scheme: Scheme | None) -> list[SchemeRule]:
    """For the modules that have one of these as whole parts of their name. `*` is any text."""
    choices = "|".join(re.escape(name.strip(".")).replace(r"\*", ".*") for name in names)
    return [SchemeRule(re.compile(rf"(.*\.)?({choices})(\.|$)"), scheme)] if choices else []


def _named(targets: list[str], scheme: Scheme | None) -> list[SchemeRule]:
    """For compressed-tensors' targets: whole names, and regular expressions after `re:`."""
    patterns = [target[3:] for target in targets if target.startswith("re:")]
    if names := [re.escape(target) for target in targets if not target.startswith("re:")]:
        patterns.append(f"({'|'.join(names)})$")
    return [SchemeRule(re.compile(pattern), scheme) for pattern in patterns]
