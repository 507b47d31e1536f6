"""What Mamba-2 asks of a device, and the same in plain torch.

Each head keeps a matrix S. A token lets it decay, writes its input x along B, and reads along C:

    S = exp(-decay_rate * step) * S + outer(B, step * x);  output = C @ S + skip * x
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.batch import Batch
from engine.kernels.recurrent import convolve, state_pages_of


class MambaGroup(NamedTuple):
    """The sizes of a group of heads, which share B, C and a norm.

    Its floats in the state pool are a stored format, the same for any number of ranks:

    1. [heads][state_dim][head_dim]: each head's matrix.
    2. [conv_tokens - 1][channels]: the convolution's last inputs, oldest first, and zeros where
       the sequence is shorter. The channels are each head's x, then B, then C.
    """

    heads: int
    head_dim: int
    state_dim: int
    conv_tokens: int

    @property
    def value_channels(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        return self.value_channels + 2 * self.state_dim

    @property
    def projected_channels(self) -> int:
        """Its share of a token's row of `projected`. See `MambaKernels.mix`."""
        return self.channels + self.value_channels + self.heads

    @property
    def matrix_floats(self) -> int:
        return self.state_dim * self.value_channels

    @property
    def floats(self) -> int:
        return self.matrix_floats + (self.conv_tokens - 1) * self.channels


class MambaWeights(NamedTuple):
    """Those of one rank's groups: float32 and contiguous."""

    group: MambaGroup
    conv: Tensor  # [groups, conv_tokens, channels], for the oldest token first
    conv_bias: Tensor  # [groups, channels]
    decay_rate: Tensor  # [groups, heads]
    step_bias: Tensor  # [groups, heads]: a token's step is softplus(dt + step_bias)
    skip: Tensor  # [groups, heads]
    norm: Tensor  # [groups, value_channels]
    norm_eps: float


class MambaKernels(Protocol):
    def mix(
        self, projected: Tensor, weights: MambaWeights, batch: Batch, pool: Tensor, layer: int
    ) -> Tensor:
        """All between a layer's projections. Returns [tokens, groups * value_channels].

        For each group, a token's row of `projected` holds the convolution's inputs, the output's
        gates, and then each head's dt. States move on as in `DeltaKernels.mix`.
        """


class PlainMamba:
    def mix(
        self, projected: Tensor, weights: MambaWeights, batch: Batch, pool: Tensor, layer: int
    ) -> Tensor:
        group, groups = weights.group, len(weights.conv)
        pages = state_pages_of(batch, groups, group.floats, pool, layer).tolist()
        by_group = projected.unflatten(1, (groups, -1))
        inputs, gates, dt = by_group.split([group.channels, group.value_channels, group.heads], 2)
        steps = functional.softplus(dt + weights.step_bias)
        out, starts = torch.zeros_like(gates), batch.row_starts.tolist()
        for start, stop, (source, target) in zip(starts, starts[1:], pages, strict=False):
            if target >= 0:
                state = pool[target, :, layer]
                state[:] = 0 if source < 0 else pool[source, :, layer]
                out[start:stop] = _scan(state, inputs[start:stop], steps[start:stop], weights)
        normed = functional.rms_norm(
            out * functional.silu(gates), [group.value_channels], eps=weights.norm_eps
        )
        return (normed * weights.norm).flatten(1)


def _scan(state: Tensor, inputs: Tensor, steps: Tensor, weights: MambaWeights) -> Tensor:
    """Moves [groups, floats] on in place. Returns [tokens, groups, value_channels]."""
    group = weights.group
    matrices = state[:, : group.matrix_floats].unflatten(1, (group.heads, group.state_dim, -1))
    history = state[None, :, group.matrix_floats :].unflatten(2, (-1, group.channels))
    sums = convolve(history, inputs.transpose(0, 1)[None], weights.conv)[0].transpose(0, 1)
    convolved = functional.silu(sums + weights.conv_bias)
    x, b, c = convolved.split([group.value_channels, group.state_dim, group.state_dim], 2)
    x = x.unflatten(2, (group.heads, -1))
    decays, writes = (-weights.decay_rate * steps).exp(), steps[..., None] * x
    out: Tensor = weights.skip[..., None] * x
    for token in range(len(x)):
        matrices.mul_(decays[token, ..., None, None])
        matrices.addcmul_(b[token, :, None, :, None], writes[token, :, :, None])
        out[token] += (c[token, :, None, None] @ matrices)[:, :, 0]
    return out.flatten(2)
