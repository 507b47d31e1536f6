"""Refuses the calls into torch by which a token's result could depend on others in its batch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from wire.errors import StartupError

# A prime that is no model's size, so that a tensor's shape tells whether it has a row a token.
PROBED_TOKENS = 53
_READING_VALUES = ("__bool__", "__contains__", "item", "tolist", "nonzero", "unique")
_TAKING_ONLY_A_TYPE = ("new_", "type_as", "to")


def is_by_token(x: Tensor) -> bool:
    return any(size and size % PROBED_TOKENS == 0 for size in x.shape)


def refuse_mixing(
    function: Callable[..., Any], args: Any, given: list[Tensor], made: list[Tensor], module: str
) -> None:
    """For a call on a batch of sequences of one token. It took and returned those tensors."""
    name = function.__name__
    if name == "arange" and made[0].numel() == 1:
        raise StartupError(f"it counts positions itself, and ignores position_ids (in {module})")
    if not any(map(is_by_token, given)):
        return
    if name in _READING_VALUES or (name == "where" and len(args) == 1):
        raise StartupError(f"what it does depends on its batch ({name} in {module})")
    if made and not any(map(is_by_token, made)) and not name.startswith(_TAKING_ONLY_A_TYPE):
        raise StartupError(f"it combines tokens outside attention ({name} in {module})")
