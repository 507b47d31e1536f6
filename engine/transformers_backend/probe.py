"""Finds out what a model does by running it without weights, and refuses what cannot be cached."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from engine.transformers_backend.attention import (
    PAGED,
    AttentionCall,
    attend_as_set,
    attending_with,
)
from engine.transformers_backend.exact_functions import exact_version, is_exact, name_of
from engine.transformers_backend.experts import form_of, is_experts
from engine.transformers_backend.findings import Findings
from engine.transformers_backend.llama4 import adapt_llama4
from engine.transformers_backend.masks import Reach, reach_of
from engine.transformers_backend.rope import is_pinned
from engine.transformers_backend.skeleton import Skeleton, Slot, is_plain_linear, linear_shape
from engine.transformers_backend.stand_ins import MatrixStandIn
from engine.transformers_backend.token_mixing import PROBED_TOKENS, is_by_token, refuse_mixing
from wire.errors import StartupError

_CPU = torch.device("cpu")
# Longer than the stretch on which a mask without a window is tried.
_SEQUENCE_TOKENS = 70
_MASKED = "kvrelay_masked"
_AVERAGING = ("sum", "mean", "std", "var", "rms_norm", "layer_norm", "softmax")
# Arguments of the attention interface that we compute, or that only repeat what the mask says.
_KNOWN_ARGUMENTS = {"scaling", "softcap", "s_aux", "dropout", "sliding_window", "is_causal"}

_make_mask: ContextVar[Callable[..., Tensor]] = ContextVar("make_mask")
AttentionInterface.register(_MASKED, attend_as_set)
AttentionMaskInterface.register(_MASKED, lambda **options: _make_mask.get()(**options))


def probe(
    skeleton: Skeleton, context_tokens: int, held_shapes: Mapping[str, tuple[int, int]]
) -> Findings:
    """Spoils the skeleton. `held_shapes` are those of the linear modules, if a rank holds parts."""
    # In a context of its own, so that nothing holds on to it afterwards.
    return copy_context().run(_DryRun(skeleton, context_tokens, held_shapes).run)


class _DryRun:
    def __init__(
        self, skeleton: Skeleton, context_tokens: int, held_shapes: Mapping[str, tuple[int, int]]
    ) -> None:
        self._found = Findings()
        self._skeleton, self._context_tokens = skeleton, context_tokens
        self._slots_by_id: dict[int, str] = {}
        self._used_directly: set[str] = set()
        self._masks: list[tuple[Tensor, Callable[[], Reach]]] = []
        self._stack: list[str] = []
        self._last_input: tuple[Tensor, int] | None = None  # of a linear module, and its version
        self._is_watching = False
        self._prepare(held_shapes)

    def _prepare(self, held_shapes: Mapping[str, tuple[int, int]]) -> None:
        skeleton = self._skeleton
        for slot in skeleton.slots.values():
            if slot.is_matrix:
                slot.fill(_ProbedMatrix(slot, self._use_matrix))
            else:
                slot.fill(torch.ones_like(slot.blank, device=_CPU))
                self._slots_by_id[id(getattr(slot.module, slot.attribute))] = slot.name
        for name, module in skeleton.modules.items():
            adapt_llama4(module)
            if is_plain_linear(module):
                shape = held_shapes.get(name) or linear_shape(module)
                module.forward = partial(self._linear, name, *shape)
            elif is_experts(module):
                module.forward = partial(self._mix, name)
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(partial(self._leave, name))

    @torch.no_grad()
    def run(self) -> Findings:
        """Once on a sequence, for its masks, and once as it is served."""
        model = self._skeleton.model
        positions = torch.arange(min(_SEQUENCE_TOKENS, self._context_tokens))[None]
        self._skeleton.use_attention(_MASKED)
        _make_mask.set(self._mask)
        with attending_with(self._attend), _CallWatcher(self._refuse_recurrence):
            model(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False)
        if not (calls := self._found.calls):
            raise StartupError("its layers do not use transformers' attention interface")

        self._found = found = Findings()
        self._is_watching = True
        self._skeleton.use_attention(PAGED)
        ids = torch.zeros(PROBED_TOKENS, 1, dtype=torch.int64)
        with attending_with(self._attend), _CallWatcher(self._watch):
            logits = model(input_ids=ids, position_ids=ids, use_cache=False).logits
        if found.calls != [call._replace(reach=Reach()) for call in calls]:
            raise StartupError("it attends in one way to a prompt, and in another to one token")
        if not found.body or logits.shape[:-1] != ids.shape:
            raise StartupError("it does not compute one hidden state and one prediction a token")
        found.calls, found.vocab_size = calls, logits.shape[-1]
        found.linears -= self._used_directly
        return found

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        was_watching, self._is_watching = self._is_watching, False
        yield
        self._is_watching = was_watching

    def _enter(self, name: str, _: object, args: Any, kwargs: Any) -> None:
        if self._stack:
            self._found.steps[self._stack[-1]].append(name.removeprefix(self._stack[-1]))
        self._stack.append(name)
        self._found.steps[name] = []
        takes_one = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].ndim
        size = args[0].shape[-1] if takes_one else 0
        if self._found.input_sizes.setdefault(name, size) != size:
            self._found.input_sizes[name] = 0

    def _leave(self, name: str, module: object, _: object, output: Any) -> None:
        self._stack.pop()
        hidden = getattr(output, "last_hidden_state", None)
        if name and isinstance(module, PreTrainedModel) and hidden is not None and hidden.ndim == 3:
            self._found.body, self._found.body_output = name, type(output)
            self._found.hidden_size = hidden.shape[-1]

    def _linear(self, name: str, outputs: int, inputs: int, x: Tensor) -> Tensor:
        if x.shape[-1] != inputs:
            raise StartupError(f"{name} takes {inputs} inputs, but gets {x.shape[-1]}")
        self._found.linears.add(name)
        if self._is_watching:
            last, self._last_input = self._last_input, (x, x._version)
            is_same = last is not None and last[0] is x and last[1] == x._version
            self._found.linear_runs.append(
                (*(self._found.linear_runs.pop() if is_same else ()), name)
            )
        self._found.used_slots |= {f"{name}.weight", f"{name}.bias"} & self._skeleton.slots.keys()
        return torch.zeros(*x.shape[:-1], outputs)

    def _use_matrix(self, slot: Slot, is_table: bool) -> None:
        self._found.used_slots.add(slot.name)
        self._used_directly.add(slot.module_name)
        if is_table:
            self._found.tables.add(slot.name)

    def _mix(self, name: str, x: Tensor, chosen: Tensor, _: Tensor) -> Tensor:
        if name not in self._found.experts:
            with self._unwatched():
                self._found.experts[name] = form_of(name, self._skeleton.modules[name])
            self._found.used_slots |= {f"{name}.{slot}" for slot in self._found.experts[name].slots}
        self._found.experts_per_token = chosen.shape[1]
        return torch.zeros_like(x)

    def _mask(
        self, mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any
    ) -> Tensor:
        mask = torch.zeros(1, 1, options["q_length"], options["kv_length"])
        # Later, since a model may make masks that none of its layers uses.
        self._masks.append(
            (mask, partial(reach_of, mask_function, local_size, self._context_tokens))
        )
        return mask

    def _attend(
        self,
        module: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        rows, heads, tokens, key_dim = queries.shape
        for name, value in options.items():
            is_given = isinstance(value, Tensor) and name != "position_ids"
            if is_given and name not in _KNOWN_ARGUMENTS:
                raise StartupError(f"its attention is sparse or biased (it takes {name})")
        if keys.shape[2] != tokens:
            raise StartupError("its attention has keys other than one for each token")
        if heads % keys.shape[1] or keys.shape[1] != values.shape[1]:
            raise StartupError(f"its {heads} query heads cannot share {keys.shape[1]} KV heads")
        if (sinks := options.get("s_aux")) is not None and id(sinks) in self._slots_by_id:
            self._found.used_slots.add(self._slots_by_id[id(sinks)])
        reach = self._reach(attention_mask)
        dims = key_dim, values.shape[3]
        self._found.calls.append(AttentionCall(self._stack[-1], heads, keys.shape[1], *dims, reach))
        return torch.zeros(rows, tokens, heads, values.shape[3]), None

    def _reach(self, mask: Tensor | None) -> Reach:
        if mask is None:
            if self._is_watching:
                return Reach()
            raise StartupError("its attention is not causal: it has no mask")
        for made, find_reach in self._masks:
            if made is mask:
                return find_reach()
        raise StartupError(
            "it makes its own attention mask or bias, as for ALiBi or sparse attention"
        )

    def _refuse_recurrence(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (name := name_of(function)) in ("conv1d", "conv2d"):
            raise StartupError(f"it keeps a recurrent state (for the {name} in {self._stack[-1]})")
        return function(*args, **kwargs)

    def _watch(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not self._is_watching:
            return result
        name, module = name_of(function), self._stack[-1]
        given, made = (_tensors(each) for each in ((args, kwargs), result))
        self._found.used_slots |= {
            self._slots_by_id[id(x)] for x in given if id(x) in self._slots_by_id
        }
        if made:
            self._found.steps[module].append(name)
        if not is_pinned(self._skeleton.modules[module]):
            refuse_mixing(function, args, given, made, module)
        if not any(map(is_by_token, given)):
            return result
        if name in _AVERAGING:
            self._found.averaged_sizes.append(given[0].shape[-1])
        if exact_version(function, args):
            self._found.needing_exact_versions.add(module)
        elif made and not _has_matrix(args) and not is_exact(function, args, kwargs):
            self._found.inexact_functions.add(name)
        return result


def _tensors(nested: Any) -> list[Tensor]:
    return [each for each in tree_leaves(nested) if isinstance(each, Tensor)]


def _has_matrix(args: Any) -> bool:
    return any(isinstance(each, MatrixStandIn) for each in args)


class _CallWatcher(TorchFunctionMode):
    def __init__(self, watch: Callable[..., Any]) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._watch(function, args, kwargs or {})


class _ProbedMatrix(MatrixStandIn):
    def __init__(self, slot: Slot, note_use: Callable[[Slot, bool], None]) -> None:
        super().__init__(slot.name, slot.blank.shape, torch.float32, _CPU)
        self._note_use = partial(note_use, slot)

    def multiply(self, x: Tensor) -> Tensor:
        self._note_use(False)
        return torch.zeros(*x.shape[:-1], self.shape[0])

    def look_up(self, ids: Tensor) -> Tensor:
        self._note_use(True)
        return torch.zeros(*ids.shape, self.shape[1])
