"""Finds a model's tensors in a checkpoint, under the names and in the forms that it stores them."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from engine.kernels.weight import Weight
from engine.model_loader.checkpoint import FLOATS, Checkpoint
from engine.model_loader.tensor_names import unwrapped_name
from engine.models.weights import WeightLoader
from engine.transformers_backend.experts import is_experts
from engine.transformers_backend.skeleton import Skeleton
from wire.errors import StartupError

_ALL = slice(None)
# The causal masks that early versions of transformers saved.
_SAVED_MASKS = r"\.(attn|attention)\.(masked_)?bias$"
_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate|up|down)_proj\.weight")
_TYPES = (*FLOATS, "I64", "I32", "BOOL")


class _Conversion(NamedTuple):
    """One of transformers' own, which makes some slots' tensors from several stored ones."""

    converter: Any
    first_slot: str
    sources: dict[str, list[str]]  # by the converter's pattern


class ModelTensors:
    """Its methods take the name of a slot."""

    def __init__(self, skeleton: Skeleton, used: Collection[str], load: WeightLoader[Any]) -> None:
        """The skeleton's slots must stay blank."""
        self._load, self._slots, self._config = load, skeleton.slots, skeleton.model.config
        self._model = skeleton.model
        self._names: dict[str, str] = {}  # in the checkpoint
        # For experts that are stored apart: their modules, for the gate and then the up projection.
        self._expert_modules: dict[str, list[list[str]]] = {}
        self._flipped: set[str] = set()  # stacks of experts that transformers would transpose
        self._conversions: dict[str, _Conversion] = {}
        self._converted: dict[str, Tensor] = {}  # by the last conversion
        tied = defaultdict(list)
        for name, slot in self._slots.items():
            tied[id(slot.blank)].append(name)
        if isinstance(load.checkpoint, Checkpoint):
            self._match(load.checkpoint, {t for n in used for t in tied[id(self._slots[n].blank)]})
        # Of tied tensors a checkpoint may hold any.
        for name in used:
            if not self._is_found(name):
                twins = tied[id(self._slots[name].blank)]
                found = next((self._names[twin] for twin in twins if twin in self._names), None)
                self._names[name] = found or twins[0]

    def source(self, name: str) -> str:
        """Equal for slots that hold one tensor."""
        return self._names.get(name, name)

    def whole(self, name: str) -> Tensor:
        checkpoint, shape = self._load.checkpoint, tuple(self._slots[name].blank.shape)
        if name in self._conversions:
            return self._convert(name, shape)
        if isinstance(checkpoint, Checkpoint):
            return checkpoint.read(self._names[name], shape, _TYPES, ())
        return checkpoint.take(self._names[name], shape, ())

    def matrix(self, name: str, outputs: slice = _ALL, inputs: slice = _ALL) -> Weight:
        slot, source = self._slots[name], self._names.get(name, "")
        is_transposed = isinstance(slot.module, Conv1D)
        rows, columns = slot.blank.shape[:: -1 if is_transposed else 1]
        # The quantised formats store a Conv1D as they do a Linear.
        if source.endswith(".weight") and not (is_transposed and self._is_floats(source)):
            return self._load.weight(
                source.removesuffix(".weight"), (rows, columns), outputs, inputs
            )
        return self._part(self.whole(name), is_transposed, outputs, inputs)

    def expert_bias(self, name: str, index: int) -> Tensor:
        return self.whole(name)[index].to(torch.float32, copy=True)

    def expert_parts(self, name: str) -> int:
        """How many of an expert's stored matrices make up the one in this slot."""
        return len(self._expert_modules.get(name, [name]))

    def expert_matrix(
        self, name: str, index: int, is_transposed: bool, outputs: slice, inputs: slice
    ) -> Weight:
        """`outputs` must lie in one of its `expert_parts`."""
        if name in self._conversions:
            return self._part(self.whole(name)[index], is_transposed, outputs, inputs)
        count, *sizes = self._slots[name].blank.shape
        rows, columns = sizes[::-1] if is_transposed else sizes
        if (parts := self._expert_modules.get(name)) is None:
            source, shape = self._names[name], (count, rows, columns)
            by_input = is_transposed != (name in self._flipped)
            return self._load.stacked_weight(source, shape, index, outputs, inputs, by_input)
        part_rows, (start, stop, _) = rows // len(parts), outputs.indices(rows)
        part, first = divmod(start, part_rows)
        held = slice(first, first + stop - start)
        return self._load.weight(parts[part][index], (part_rows, columns), held, inputs)

    def _part(self, whole: Tensor, is_transposed: bool, outputs: slice, inputs: slice) -> Tensor:
        return self._load.cast((whole.T if is_transposed else whole)[outputs, inputs].contiguous())

    def _is_floats(self, source: str) -> bool:
        checkpoint = self._load.checkpoint
        if not isinstance(checkpoint, Checkpoint):
            return True
        return (info := checkpoint.info(source)) is not None and info.dtype in FLOATS

    def _is_found(self, name: str) -> bool:
        return name in self._names or name in self._conversions or name in self._expert_modules

    def _match(self, checkpoint: Checkpoint, used: Collection[str]) -> None:
        """Renames as `from_pretrained` does."""
        transforms = get_model_conversion_mapping(self._model)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        blanks, prefix = self._model.state_dict(), self._model.base_model_prefix
        ignored, groups = self._ignored(), dict[str, _Conversion]()
        used_modules = {self._slots[name].module_name for name in used}
        stored_names = checkpoint.stored_names()
        for key in sorted(stored_names, key=loading.dot_natural_key):
            stored = _as_floats_name(unwrapped_name(stored_names[key]))
            name, pattern = loading.rename_source_key(stored, renamings, converters, prefix, blanks)
            if name not in blanks and stored in blanks:
                name, pattern = stored, None
            source, slot = _as_floats_name(key), self._slots.get(name)
            if slot and name not in used:
                # With its scales, if it is in a quantised image encoder.
                if slot.is_matrix and slot.module_name not in used_modules:
                    checkpoint.skip(source.removesuffix("weight"))
                checkpoint.skip_one(key)
            elif slot and pattern:
                group = groups.setdefault(name, _Conversion(by_pattern[pattern], name, {}))
                group.sources.setdefault(pattern, []).append(source)
            elif slot:
                self._names[name] = source
            elif name in blanks or ignored.search(name) or ignored.search(stored):
                checkpoint.skip_one(key)
            elif expert := _EXPERT.fullmatch(name):
                self._add_expert(expert[1], expert[3], source)
        for group in groups.values():
            self._add_conversion(group, checkpoint)
        for name, parts in self._expert_modules.items():
            if {len(modules) for modules in parts} != {count := self._slots[name].blank.shape[0]}:
                raise StartupError(
                    f"config.json implies {count} experts in {name}, but the checkpoint has the "
                    f"matrices of {min(map(len, parts))} to {max(map(len, parts))}; correct "
                    "config.json, or download the model again"
                )

    def _ignored(self) -> re.Pattern[str]:
        patterns = [_SAVED_MASKS, *self._model._keys_to_ignore_on_load_unexpected]
        for name, module in self._model.named_modules():
            patterns += [
                re.escape(f"{name}.{each}") + "$" for each in module._non_persistent_buffers_set
            ]
        text = self._config.get_text_config()
        # The layers after the last draft further tokens.
        for extra in range(getattr(text, "num_nextn_predict_layers", None) or 0):
            patterns.append(rf"\blayers\.{text.num_hidden_layers + extra}\.")
        return re.compile("|".join(patterns))

    def _add_expert(self, experts: str, projection: str, source: str) -> None:
        """Quantisers store experts apart, even those of a model that is published stacked."""
        name = f"{experts}.{'down_proj' if projection == 'down' else 'gate_up_proj'}"
        if name in self._slots:
            parts = self._expert_modules.setdefault(
                name, [[]] if projection == "down" else [[], []]
            )
            parts[projection == "up"].append(source.removesuffix(".weight"))

    def _add_conversion(self, group: _Conversion, checkpoint: Checkpoint) -> None:
        converter, (first_target, *_) = group.converter, group.converter.target_patterns
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
        slot = self._slots[group.first_slot]
        is_matrices = slot.blank.ndim == 3
        if is_matrices and is_experts(slot.module) and _only_transposes(converter):
            # Read one expert at a time, since converting copies the whole stack.
            ((source,),) = group.sources.values()
            self._names[slot.name], info = source, checkpoint.info(source)
            if not (converter.operations[0].check_dims and info and info.shape == slot.blank.shape):
                self._flipped.add(slot.name)
            return
        if is_matrices and steps in (stacking, stacking[:1]):
            self._expert_modules[group.first_slot] = [
                [source.removesuffix(".weight") for source in group.sources.get(pattern, [])]
                for pattern in converter.source_patterns
            ]
            return
        for target in converter.target_patterns:
            self._conversions[group.first_slot.replace(first_target, target)] = group

    def _convert(self, name: str, shape: tuple[int, ...]) -> Tensor:
        checkpoint, group = self._load.checkpoint, self._conversions[name]
        assert isinstance(checkpoint, Checkpoint)
        if name not in self._converted:
            converter = copy.deepcopy(group.converter)
            for pattern, sources in group.sources.items():
                for source in sources:
                    if not self._is_floats(source):
                        raise StartupError(
                            f"transformers rearranges {source} as it loads it, which is not "
                            "supported in a quantised checkpoint; serve the unquantised one"
                        )
                    info = checkpoint.info(source)
                    assert info
                    tensor = checkpoint.take(source, info.shape, ())
                    converter.add_tensor(group.first_slot, source, pattern, tensor)
            made = converter.convert(group.first_slot, model=self._model, config=self._config)
            self._converted = {key: x[0] if isinstance(x, list) else x for key, x in made.items()}
        if (made_shape := tuple(self._converted[name].shape)) != shape:
            raise StartupError(
                f"tensor {name} has shape {made_shape}, but config.json implies {shape}; "
                "correct config.json"
            )
        return self._converted[name]


def _only_transposes(converter: Any) -> bool:
    """Each matrix of a stack."""
    match converter.operations:
        case [loading.Transpose() as step]:
            return {step.dim0 % 3, step.dim1 % 3} == {1, 2}
    return False


def _as_floats_name(name: str) -> str:
    """What the tensor of a matrix's quantised codes would be called if it held floats."""
    return re.sub(r"\.(qweight|weight_packed)$", ".weight", re.sub(r"_proj_blocks$", "_proj", name))
