"""A sigmoid gate in torch, for every back end."""

from torch import Tensor


def times_sigmoid(x: Tensor, logits: Tensor) -> Tensor:
    """Overwrites `x`.

    On a CPU torch.sigmoid rounds a tensor's last elements differently from the others, which would
    make a token's result depend on its place in the batch.
    """
    return x.div_(logits.float().neg().exp_().add_(1))
