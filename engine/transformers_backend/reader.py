"""Makes a ModelConfig for a model that transformers' code runs, or says why it cannot be served."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from engine.models.architecture import ArchitectureOptions
from engine.models.config import ModelConfig
from engine.models.experts_config import ExpertsConfig
from engine.transformers_backend.attention import AttentionCall
from engine.transformers_backend.findings import Findings
from engine.transformers_backend.probe import probe
from engine.transformers_backend.rope import context_of
from engine.transformers_backend.sharding import planned_splits
from engine.transformers_backend.skeleton import Skeleton, cause, linear_shape, model_class
from engine.transformers_backend.summary import MatrixSize, TransformersSummary
from kvstore.memory.page_ids import FULL, WINDOW
from wire.errors import StartupError

_ANY_RANKS = 1 << 20
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv", "recurrent", "hybrid")


@contextmanager
def refusing(architecture: str, *, own_errors: bool = True) -> Iterator[None]:
    """Turns whatever the model's code raises into a refusal, and with `own_errors` our reasons."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error)
        if not isinstance(error, StartupError):
            reason = f"its code fails with paged attention ({cause(error)})"
        elif not own_errors:
            raise
        raise StartupError(f"{architecture} is not supported: {reason}") from error


def transformers_config(
    hf: Any, source: bytes, checkpoint_dtype: str, native_refusal: str
) -> ModelConfig:
    """`source` is its config.json. No weight is read or allocated."""
    if (architecture := getattr(model_class(hf), "__name__", None)) is None:
        named = (hf.architectures or [hf.model_type])[0]
        raise StartupError(
            f"architecture {named} with model_type {hf.model_type} is not supported: it is no "
            "causal language model, as LlamaForCausalLM is"
        )
    with refusing(architecture):
        _refuse_by_config(hf)
        context_tokens, long_tokens = context_of(hf.get_text_config())
        skeleton = Skeleton(hf, long_tokens or context_tokens, torch.device("cpu"))
        found = probe(skeleton, long_tokens or context_tokens, {})
        _refuse_unmasked_window(hf.get_text_config(), found, long_tokens or context_tokens)
        shapes = {name: _one_shape(found.calls, name) for name in (FULL, WINDOW)}
        arch = _options(found, shapes[WINDOW])
        layer_matrices, tables, is_tied = _sizes(skeleton, found)
    stated = json.loads(source)
    # Mistral Small 3 stores a head of its own, although the default of its outer config ties it.
    text_ties = getattr(hf.get_text_config(), "tie_word_embeddings", True)
    is_tied = is_tied and bool(stated.get("tie_word_embeddings", text_ties))
    content = json.dumps(stated, sort_keys=True).encode()
    identity = f"transformers {transformers.__version__} {hashlib.sha256(content).hexdigest()}"
    inexact = tuple(sorted(found.inexact_functions))
    kv_heads, head_dim = shapes[FULL] or shapes[WINDOW] or (0, 0)
    shapes_of_linears = [linear_shape(skeleton.modules[name]) for name in found.linears]
    return ModelConfig(
        vocab_size=found.vocab_size,
        hidden_size=found.hidden_size,
        intermediate_size=max((inputs for _, inputs in shapes_of_linears), default=0),
        layers=len(found.calls),
        heads=math.gcd(*(call.heads for call in found.calls)),
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=0.0,
        tied_embeddings=is_tied,
        arch=arch,
        rope_parameters={},
        ropes={},
        max_positions=context_tokens,
        checkpoint_dtype=checkpoint_dtype,
        transformers=TransformersSummary(
            architecture, identity, layer_matrices, tables, inexact, long_tokens, native_refusal
        ),
    )


def _refuse_by_config(hf: Any) -> None:
    text = hf.get_text_config()
    if hf.model_type.endswith("_assistant"):
        raise StartupError("it only drafts tokens, from another model's KV")
    if getattr(text, "add_cross_attention", False):
        raise StartupError("it has cross-attention to an encoder")
    for layer_type in getattr(text, "layer_types", None) or ():
        if any(word in layer_type for word in _RECURRENT_LAYERS):
            raise StartupError(f"it keeps a recurrent state (in its {layer_type} layers)")
    if not model_class(hf)._can_set_attn_implementation():
        raise StartupError("its layers do not use transformers' attention interface")
    if getattr(text, "recurrent_kv_cache_mode", None) == "last_loop":
        raise StartupError("with recurrent_kv_cache_mode last_loop its answers depend on the cache")
    if getattr(text, "alibi", False):
        raise StartupError("its attention has ALiBi's bias")


def _refuse_unmasked_window(text: Any, found: Findings, context_tokens: int) -> None:
    """transformers' cache would drop the old keys, although a prompt's tokens see them all."""
    layers = transformers.DynamicCache(config=text).layers
    least = min((getattr(layer, "sliding_window", context_tokens) for layer in layers), default=0)
    if 0 < least < context_tokens and not any(call.reach.window_tokens for call in found.calls):
        raise StartupError(
            f"its sliding_window of {least} is in transformers' cache but not in its mask, so its "
            "answers depend on the cache; remove it, or lower max_position_embeddings to it"
        )


def _one_shape(calls: Sequence[AttentionCall], component: str) -> tuple[int, int] | None:
    shapes = {(call.kv_heads, call.pool_dim) for call in calls if call.component == component}
    if len(shapes) > 1:
        raise StartupError(f"its layers of {component} attention differ in their KV heads")
    return next(iter(shapes), None)


def _options(found: Findings, window_heads: tuple[int, int] | None) -> ArchitectureOptions:
    """Those that the cache and the estimates of memory read. A layer is a call of attention."""
    windows = {at: call.reach.window_tokens for at, call in enumerate(found.calls)}
    window_layers = tuple(at for at, tokens in windows.items() if tokens)
    experts = None
    if form := next(iter(found.experts.values()), None):
        experts = ExpertsConfig(
            form.experts,
            found.experts_per_token,
            form.inner_size,
            normalised=False,
            activation="relu2" if form.activation == "relu2" else "silu",
            latent_size=form.hidden_size,
        )
    return ArchitectureOptions(
        # The pool keeps what the widest window needs.
        window_tokens=max(filter(None, windows.values()), default=None),
        window_layers=window_layers,
        window_heads=window_heads,
        experts=experts,
        expert_layers=tuple(range(len(found.experts))),
    )


def _sizes(
    skeleton: Skeleton, found: Findings
) -> tuple[tuple[MatrixSize, ...], tuple[MatrixSize, ...], bool]:
    """Of the layers' matrices, and of the embeddings; and whether one of those is the head."""
    model, splits = skeleton.model, planned_splits(skeleton, found)
    embedding, head_name = map(
        skeleton.name_of, (model.get_input_embeddings(), model.get_output_embeddings())
    )
    layers, tables = [], {}
    for name, slot in skeleton.slots.items():
        if not slot.is_matrix or name not in found.used_slots:
            continue
        module, parts = slot.module_name, 1
        if module in found.experts:
            module, parts = f"{module}.0.{slot.attribute}", _ANY_RANKS
        elif module in (embedding, head_name):
            parts = _ANY_RANKS
        elif module in splits:
            parts = splits[module].heads or _ANY_RANKS
        size = MatrixSize(module, slot.blank.numel(), parts)
        if name in found.tables:
            tables[id(slot.blank)] = size
        elif module != head_name:
            layers.append(size)
    if skeleton.slots[f"{embedding}.weight"].blank.shape[0] < found.vocab_size:
        raise StartupError("it predicts tokens that it has no embedding for")
    is_tied = id(skeleton.slots[f"{head_name}.weight"].blank) in tables
    return tuple(layers), tuple(tables.values()), is_tied
