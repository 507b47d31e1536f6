"""Loads a rank's part of a model, and checks its first logits against plain transformers."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.batch import Batch, BatchRow
from engine.models.config import ModelConfig
from engine.models.key_bias import is_large
from engine.models.weights import WeightLoader
from engine.transformers_backend.attention import has_key_norm
from engine.transformers_backend.findings import Findings
from engine.transformers_backend.network import TransformersNetwork
from engine.transformers_backend.probe import probe
from engine.transformers_backend.reader import refusing
from engine.transformers_backend.reference import reference_logits
from engine.transformers_backend.sharding import linear_parts
from engine.transformers_backend.skeleton import Skeleton
from engine.transformers_backend.tensors import ModelTensors
from kvstore.memory.layout import FP8, Layout
from kvstore.memory.page_ids import FULL
from wire.errors import StartupError
from wire.keys import pages_for

_log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_CHECKED_TOKENS = 24
# Of a token's logits, relative to their spread. In bfloat16 GPT-2's are off by 0.08.
_MOST_FLOAT32_ERROR = 0.002
_MOST_ROUNDED_ERROR = 0.3
# Rounding alone can send a token to another expert.
_LEAST_CLOSE_SHARE = 0.75


@torch.no_grad()
def load_network(
    hf: Any,
    config: ModelConfig,
    load: WeightLoader[Any],
    layouts: Mapping[str, Layout],
    context_tokens: int,
) -> TransformersNetwork:
    """A worker's ranks call it together. `layouts` are this rank's."""
    assert config.transformers
    device, architecture = load.checkpoint.device, config.transformers.architecture
    build = partial(Skeleton, hf, context_tokens)

    def probe_with(held_shapes: Mapping[str, tuple[int, int]]) -> Findings:
        return probe(build(_CPU), config.most_positions, held_shapes)

    found, skeleton = probe_with({}), build(device)
    tensors = ModelTensors(build(_CPU), found.used_slots, load)
    if layouts[FULL].dtype == FP8 and (bias := _large_key_bias(skeleton, found, tensors)):
        raise StartupError(
            f"--kv-cache-dtype fp8 does not suit {architecture} on the transformers back end: "
            f"{bias} is so large that rounding would leave little else of the keys; leave that "
            "flag out"
        )
    generator = torch.Generator().manual_seed(0)
    count = min(_CHECKED_TOKENS, context_tokens)
    token_ids = torch.randint(config.vocab_size, (count,), generator=generator)
    expected = None
    with refusing(architecture, own_errors=False):
        if load.shard.rank == 0:  # first, while the device has room
            expected = reference_logits(build(device), found, tensors, token_ids.to(device))
        parts = linear_parts(skeleton, found, load.shard, load.inner_split, probe_with)
        network = TransformersNetwork(skeleton, found, parts, tensors, load)

    def differs(kv_dtype: torch.dtype, most_error: float) -> bool:
        with refusing(architecture, own_errors=False):
            logits = _first_logits(network, layouts, token_ids.tolist(), kv_dtype, device)
        error = 0.0 if logits is None or expected is None else _error(logits, expected)
        return load.collectives.any_rank([not error <= most_error], device)[0]

    # KV in the type of the activations, so that the cache's rounding hides nothing.
    dtype = network.activation_dtype
    most_error = _MOST_FLOAT32_ERROR if dtype == torch.float32 else _MOST_ROUNDED_ERROR
    if differs(dtype, most_error):
        ranks = "; it may run on one rank" if load.shard.ranks > 1 else ""
        raise StartupError(
            f"{architecture} is not supported: with paged attention its logits differ from plain "
            f"transformers'{ranks}"
        )
    if layouts[FULL].dtype == FP8 and differs(getattr(torch, FP8), _MOST_ROUNDED_ERROR):
        raise StartupError(
            f"--kv-cache-dtype fp8 does not suit {architecture} on the transformers back end: its "
            "logits are far from plain transformers'; leave that flag out"
        )
    if load.shard.rank == 0:
        _log.info("%s", config.transformers.notice)
    return network


def _large_key_bias(skeleton: Skeleton, found: Findings, tensors: ModelTensors) -> str | None:
    """The name of one that a native family would keep out of the pool.

    A short prompt's logits need not show the loss. Of a fused projection every head counts, since
    models order those as they like.
    """
    for call in found.calls:
        module = skeleton.modules[call.module_name]
        if has_key_norm(module):  # which takes the key with its bias
            continue
        for child, _ in module.named_children():
            if (name := f"{call.module_name}.{child}.bias") not in found.used_slots:
                continue
            heads, rest = divmod(skeleton.slots[name].blank.numel(), call.key_dim)
            has_keys = child.startswith("k") or heads == call.heads + 2 * call.kv_heads
            if has_keys and not rest and is_large(tensors.whole(name).view(heads, -1)):
                return name
    return None


def _first_logits(
    network: TransformersNetwork,
    layouts: Mapping[str, Layout],
    token_ids: list[int],
    kv_dtype: torch.dtype,
    device: torch.device,
) -> Tensor | None:
    """In two steps, so that the second reads the first one's pages."""
    page_size = layouts[FULL].page_shape[-2]
    pages = range(pages_for(len(token_ids), page_size))
    pools = {
        name: torch.zeros(len(pages), *each.page_shape, dtype=kv_dtype, device=device)
        for name, each in layouts.items()
    }
    hidden, middle = [], len(token_ids) // 2
    for start, chunk in ((0, token_ids[:middle]), (middle, token_ids[middle:])):
        if chunk:
            batch = Batch.of([BatchRow(chunk, start, pages, None, pages)], page_size)
            hidden.append(network.forward(batch.moved(lambda x: x.to(device)), pools))
    return network.logits(torch.cat(hidden))


def _error(logits: Tensor, expected: Tensor) -> float:
    # A model may bar some tokens, with logits that would outweigh all the others.
    ours, theirs = (x.float().log_softmax(1).clamp(min=-100) for x in (logits, expected))
    errors = (ours - theirs).std(1) / theirs.std(1).clamp(min=1e-3)
    return errors.quantile(_LEAST_CLOSE_SHARE).item()
