"""Builds transformers' model without its weights."""

import copy
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import import_utils

from engine.transformers_backend.rope import pin_rope
from wire.errors import StartupError

# Any other implementation, which config.json may name too, could be code from the hub.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
# Trainers leave others in config.json, as for a loss over the whole batch's routing.
_OUTPUTS = {
    "output_router_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict": True,
}
# Building patches torch for the whole process, and a worker's ranks may be threads.
_BUILDING = threading.Lock()

# Or transformers downloads kernels from the hub and runs them. It looks for FlashAttention's,
# whatever the variable says, as soon as GPT-Neo's code is imported.
os.environ["USE_HUB_KERNELS"] = "NO"
import_utils.is_flash_attn_kernel_fallback_available = lambda fa_version: False


class Slot(NamedTuple):
    """The place of a parameter, or of a buffer that checkpoints hold."""

    name: str
    module_name: str
    module: Any
    attribute: str
    blank: Tensor  # on the meta device; tied slots share it

    @property
    def is_matrix(self) -> bool:
        if isinstance(self.module, nn.Linear | nn.Embedding | Conv1D):
            return self.attribute == "weight"
        is_wide = self.blank.ndim > 1 and min(self.blank.shape) > 1
        return is_wide and self.blank.is_floating_point() and not is_norm(self.module)

    def fill(self, value: object) -> None:
        self.module._parameters.pop(self.attribute, None)
        self.module._buffers.pop(self.attribute, None)
        # A model takes its own type and device from its parameters.
        if isinstance(value, Tensor) and isinstance(self.blank, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        setattr(self.module, self.attribute, value)


def model_class(hf: Any) -> Any:
    """None if transformers has no model for this config that writes text."""
    mappings = [
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    ]
    # The whole model's class knows the names of all the tensors in a multimodal checkpoint.
    if "text_config" in hf.sub_configs:
        mappings.reverse()
    return next((mapping[type(hf)] for mapping in mappings if type(hf) in mapping), None)


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def is_plain_linear(module: nn.Module) -> bool:
    is_falcons = type(module).__name__ == "FalconLinear"  # which only adds its bias apart
    return is_falcons or type(module).forward in (nn.Linear.forward, Conv1D.forward)


def linear_shape(module: Any) -> tuple[int, int]:
    """Its outputs and its inputs."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return module.out_features, module.in_features


def _build_blank(hf: Any) -> Any:
    hf = copy.deepcopy(hf)
    for config in (hf, hf.get_text_config()):
        config.update({name: value for name, value in _OUTPUTS.items() if hasattr(config, name)})
    try:
        with torch.device("meta"):
            return model_class(hf)._from_config(hf, dtype=torch.float32, **EAGER)
    except Exception as error:  # a model's constructor may raise anything
        raise StartupError(
            f"transformers cannot build it from its config ({cause(error)})"
        ) from error


def cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


class Skeleton:
    """Its slots are blank, and the buffers that follow from the config are computed."""

    def __init__(self, hf: Any, context_tokens: int, device: torch.device) -> None:
        with _BUILDING:
            self.model = _build_blank(hf)
            self._compute_buffers(device)
        self.model.eval()
        self.modules: dict[str, Any] = dict(self.model.named_modules())
        self.slots = {slot.name: slot for slot in self._find_slots()}
        for module in self.modules.values():
            if isinstance(module, transformers.PreTrainedModel):
                # It reads the tokens, which would wait for a GPU.
                module.warn_if_padding_and_no_attention_mask = lambda *_: None  # type: ignore[method-assign]
            pin_rope(module, context_tokens)

    def use_attention(self, implementation: str) -> None:
        for module in self.modules.values():
            if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
                config._attn_implementation = implementation

    def replace_forward(self, name: str, forward: Callable[..., Any]) -> None:
        self.modules[name].forward = forward

    def shorten_calls(self) -> None:
        """nn.Module's search for children and hooks takes a tenth of a small model's step."""
        for module in self.modules.values():
            vars(module).update(module._modules)
            if not (module._forward_hooks or module._forward_pre_hooks):
                module._call_impl = module.forward

    def name_of(self, module: object) -> str:
        return next(name for name, each in self.modules.items() if each is module)

    def _compute_buffers(self, device: torch.device) -> None:
        """As `from_pretrained` does, and so on the CPU: a GPU would round RoPE's differently."""
        computed = [
            (module, name)
            for module in self.model.modules()
            for name in module._non_persistent_buffers_set
            if getattr(module, name) is not None
        ]
        for module, name in computed:
            setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
        owners = {module for module, _ in computed}
        for module in self.model.modules():
            # The others have nothing to compute, and torch's meta kernels are slow.
            module._is_hf_initialized = not owners.intersection([module, *module.children()])
        self.model.initialize_weights()
        for module, name in computed:
            setattr(module, name, getattr(module, name).to(device))

    def _find_slots(self) -> Iterator[Slot]:
        for module_name, module in self.modules.items():
            for attribute, blank in (module._parameters | module._buffers).items():
                if blank is not None and attribute not in module._non_persistent_buffers_set:
                    name = f"{module_name}.{attribute}".lstrip(".")
                    yield Slot(name, module_name, module, attribute, blank)
