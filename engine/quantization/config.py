"""What the quantization_config of a config.json says about each module, before any is read."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from engine.model_loader.tensor_names import spellings
from engine.quantization.methods import METHODS, refusal
from engine.quantization.scheme import WORD_CODES, Scheme, SchemeRule
from kvstore.memory.layout import DTYPE_BYTES
from wire.errors import StartupError

# Quantisers leave embeddings and routers alone, and their configs seldom say so.
_ALWAYS_FLOATS = re.compile(
    r"(embed_tokens\w*|embeddings|\.(gate|router(\.proj)?|\w*expert_gate))$"
)
# The modules that share a product.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("in_proj_qkv", "in_proj_z"))
_CODE_BYTES = {"fp8": 1.0, "int4": 0.5, "mxfp4": 0.5}
_SCALE_BYTES = {"fp8": 4, "int4": 2, "mxfp4": 2}
# Of an even share: how much more a rank may hold, so that it holds whole groups.
_MOST_EXCESS = 1 / 16


@dataclass(frozen=True)
class QuantizationConfig:
    method: str
    rules: tuple[SchemeRule, ...]
    _schemes: dict[str, Scheme | None] = field(default_factory=dict, compare=False, repr=False)

    def identity(self) -> str:
        """What it adds to page keys, beside the weights' digest. Empty for nothing."""
        # Its pages were stored before it had a part in their keys, and it has no options.
        if self.method == "mxfp4":
            return ""
        rules = [(rule.pattern.pattern, rule.scheme and asdict(rule.scheme)) for rule in self.rules]
        return json.dumps(rules, sort_keys=True)

    def scheme_of(self, module: str) -> Scheme | None:
        """None for floats. It is a forecast: what a checkpoint holds is read from its tensors."""
        if module not in self._schemes:
            names = [] if _ALWAYS_FLOATS.search(module) else spellings(module)
            matches = (r.scheme for r in self.rules if any(map(r.pattern.match, names)))
            self._schemes[module] = next(matches, None)
        return self._schemes[module]

    def possible_schemes(self, module: str) -> list[Scheme]:
        """The module's own first. Its tensors may show another, since modules get renamed."""
        schemes = self._all_schemes
        # Matching takes seconds for a model with a long ignore list and thousands of experts.
        own = self.scheme_of(module) if len(schemes) > 1 else None
        return [own, *schemes] if own else schemes

    def bytes_per_weight(self, module: str, dtype: str) -> float:
        """In memory, with scales, for the matrix of a module such as model.layers.0.mlp.up_proj."""
        holder, _, last = module.rpartition(".")
        has_no_gate = last == "up_proj" and ".mixer" in holder  # Nemotron-H's
        fused = next((names for names in _FUSED if last in names and not has_no_gate), [last])
        parts = [f"{holder}.{name}" if holder else name for name in fused]
        schemes = [scheme for part in parts if (scheme := self.scheme_of(part))]
        if len(schemes) < len(parts) or len({scheme.kind for scheme in schemes}) > 1:
            return DTYPE_BYTES[dtype]
        kind = schemes[0].kind
        group_bytes = _SCALE_BYTES[kind] + any(scheme.has_zeros for scheme in schemes)
        # A scale for a whole row is as nothing.
        group_size = math.gcd(*(scheme.group_size or 0 for scheme in schemes)) or math.inf
        return _CODE_BYTES[kind] + group_bytes / group_size

    def can_split(self, ranks: int, mixer_sizes: Iterable[int], inner_sizes: Iterable[int]) -> bool:
        """Takes the inputs of mixers' output projections, which are split equally, and of MLPs'."""
        if any(scheme.act_order for scheme in self._all_schemes):
            return False
        if self._word_inputs == 1:
            return True
        least = ranks * WORD_CODES
        # MXFP4 is for experts alone.
        equal = self.method == "mxfp4" or not any(size % least for size in mixer_sizes)
        return equal and all(size >= least for size in inner_sizes)

    @property
    def split_limit(self) -> str:
        """Ends a sentence that says that a number of ranks does not suit the model."""
        if any(scheme.act_order for scheme in self._all_schemes):
            return ", whose quantisation scatters its groups (desc_act or actorder)"
        return f", whose ranks each need a multiple of {WORD_CODES} of a quantised matrix's inputs"

    def split_unit(self, size: int, ranks: int) -> int:
        """The multiple at which the ranks' parts of an MLP's inner dimension start.

        That is a group, unless the parts would then be too unequal. A group that two ranks share
        costs memory, as all of their groups must then be finer.
        """
        # GPT-OSS's stored pages come from even parts, and other parts would round differently.
        if self.method == "mxfp4":
            return WORD_CODES
        unit = math.lcm(*(scheme.group_size or self._word_inputs for scheme in self._all_schemes))
        while unit % (2 * WORD_CODES) == 0:
            if unit * math.ceil(size / unit / ranks) <= size / ranks * (1 + _MOST_EXCESS):
                break
            unit //= 2
        return unit

    @cached_property
    def _all_schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    @property
    def _word_inputs(self) -> int:
        by_bytes = all(s.kind == "fp8" and not s.group_size for s in self._all_schemes)
        return 1 if by_bytes else WORD_CODES


def read_quantization(hf: Any) -> QuantizationConfig | None:
    """Takes transformers' config of the whole checkpoint."""
    places = (
        getattr(config, name, None)
        for config in (hf, hf.get_text_config())
        for name in ("quantization_config", "compression_config")  # as compressed-tensors once did
    )
    if not (stated := next(filter(None, places), None)):
        return None
    method = stated.get("quant_method") if isinstance(stated, dict) else stated
    # GPT-OSS's experts have tensors of their own, and no other model has those.
    is_gpt_oss = hf.model_type == "gpt_oss"
    methods = [each for each in METHODS if (each == "mxfp4") == is_gpt_oss]
    if method not in methods:
        listed = " or ".join(map(json.dumps, methods))
        raise refusal("quant_method", method, f"{listed} is, for {hf.model_type}")
    try:
        return QuantizationConfig(method, tuple(METHODS[method](stated)))
    except (AttributeError, TypeError, re.error) as error:
        raise StartupError(
            f"quantization_config is not as {method} writes it ({error}); "
            "download or save the model again"
        ) from error
