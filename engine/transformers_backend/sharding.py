"""Splits a model's linear modules over a worker's ranks, by its tensor-parallel plan."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from engine.models.parallel import Split
from engine.transformers_backend.attention import AttentionCall
from engine.transformers_backend.findings import Findings
from engine.transformers_backend.skeleton import Skeleton, linear_shape
from kvstore.memory.layout import Shard

_KV_PROJECTIONS = ("k_proj", "v_proj", "key", "value")
# The plan's styles in which one module's part of the outputs is the next one's part of the inputs.
_PAIRED = ("colwise", "rowwise")

Side = Literal["outputs", "inputs"]


class PlannedSplit(NamedTuple):
    side: Side
    # Whether the model's code sees only the rank's part. Otherwise the ranks exchange theirs.
    is_local: bool
    heads: int | None  # if the part must be of whole heads


class LinearPart(NamedTuple):
    outputs: Split
    inputs: Split
    is_local: bool

    @property
    def seen_shape(self) -> tuple[int, int]:
        if self.is_local:
            return self.outputs.held_size, self.inputs.held_size
        return self.outputs.size, self.inputs.size


def planned_splits(skeleton: Skeleton, found: Findings) -> dict[str, PlannedSplit]:
    """By linear module. Every rank holds the whole of those that are left out."""
    plan = {re.sub(r"\.\d+\.", ".*.", key): style for key, style in skeleton.model.tp_plan.items()}
    head = skeleton.name_of(skeleton.model.get_output_embeddings())
    calls = {call.module_name: call for call in found.calls}
    blocks: dict[str, dict[str, str]] = defaultdict(dict)
    for name in found.linears - {head}:
        style = plan.get(re.sub(r"\.\d+\.", ".*.", name), "")
        if style.startswith(_PAIRED):
            blocks[name.rpartition(".")[0]][name] = style
    splits = {}
    for block, styles in blocks.items():
        is_local = set(styles.values()) == set(_PAIRED)
        for name, style in styles.items():
            side: Side = "outputs" if style.startswith("colwise") else "inputs"
            heads = _heads(name, calls[block]) if is_local and block in calls else None
            splits[name] = PlannedSplit(side, is_local, heads)
    return splits


def _heads(name: str, call: AttentionCall) -> int:
    return call.kv_heads if name.endswith(_KV_PROJECTIONS) else call.heads


def linear_parts(
    skeleton: Skeleton,
    found: Findings,
    shard: Shard,
    inner_split: Callable[[int], Split],
    probe_again: Callable[[dict[str, tuple[int, int]]], Findings],
) -> dict[str, LinearPart]:
    """This rank's part of each linear module but the head."""
    splits = planned_splits(skeleton, found) if shard.ranks > 1 else {}

    def part(name: str) -> LinearPart:
        outputs, inputs = map(Split.whole, linear_shape(skeleton.modules[name]))
        if not (split := splits.get(name)):
            return LinearPart(outputs, inputs, True)
        size = (outputs if split.side == "outputs" else inputs).size
        held = (
            Split.by_heads(split.heads, size // split.heads, shard)
            if split.heads
            else inner_split(size)
        )
        if split.side == "outputs":
            return LinearPart(held._replace(size=size), inputs, split.is_local)
        return LinearPart(outputs, held._replace(size=size), split.is_local)

    parts = {name: part(name) for name in found.linears}
    if splits and not _runs_on(parts, found, shard, probe_again):
        splits = {name: PlannedSplit(split.side, False, None) for name, split in splits.items()}
        parts = {name: part(name) for name in found.linears}
    return parts


def _runs_on(
    parts: dict[str, LinearPart],
    found: Findings,
    shard: Shard,
    probe_again: Callable[[Any], Findings],
) -> bool:
    """Some models count their heads themselves, or normalise across heads or an MLP."""
    try:
        trial = probe_again({name: part.seen_shape for name, part in parts.items()})
    except Exception:  # whatever the model's code raises at a shape that it does not expect
        return False

    def held(call: AttentionCall) -> AttentionCall:
        heads, kv_heads = (len(shard.kv_heads(count)) for count in (call.heads, call.kv_heads))
        return call._replace(heads=heads, kv_heads=kv_heads)

    pairs = zip(trial.calls, found.calls, strict=True)
    has_heads = all(ours in (whole, held(whole)) for ours, whole in pairs)
    return has_heads and trial.averaged_sizes == found.averaged_sizes
