"""Sigmoid gates in torch, for every back end."""

from torch import Tensor


def times_sigmoid(x: Tensor, logits: Tensor) -> Tensor:
    """Overwrites `x`.

    On a CPU torch.sigmoid rounds a tensor's last elements differently from the others, which would
    make a token's result depend on its place in the batch.
    """
    return x.div_(logits.float().neg().exp_().add_(1))


def times_gelu(x: Tensor, gate: Tensor) -> Tensor:
    """x times the tanh form of GELU, whose (1 + tanh(u)) / 2 is sigmoid(2 * u)."""
    wide = gate.float()
    logits = (wide * wide).mul_(0.044715).add_(1).mul_(wide).mul_(1.5957691216)
    return times_sigmoid(x * wide, logits).to(x.dtype)
