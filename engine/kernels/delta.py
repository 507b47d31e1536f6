"""What a gated delta net asks of a device, and the same in plain torch.

Each value head keeps a matrix S from keys to values. A token lets it decay, moves what it holds
for the token's key toward the token's value, and reads it:

    S *= decay;  S += outer(k, strength * (v - k @ S));  output = q @ S
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.batch import Batch
from engine.kernels.recurrent import convolve, state_pages_of

# Added to the squared length of a query or key. The architecture fixes it, and no config has it.
UNIT_EPS = 1e-6
_BLOCK_TOKENS = 64
# Below this a decay counts as 0. Its products would be denormal, which a CPU multiplies slowly.
_LEAST_LOG_DECAY = -40.0


class DeltaHead(NamedTuple):
    """The sizes of a key head and of the `group` of value heads that share it.

    Its floats in the state pool are a stored format, the same for any number of ranks:

    1. [group][key_dim][value_dim]: each value head's matrix.
    2. [conv_tokens - 1][channels]: the convolution's last inputs, oldest first, and zeros where
       the sequence is shorter. The channels are the query's, the key's, then each value head's.
    """

    group: int
    key_dim: int
    value_dim: int
    conv_tokens: int

    @property
    def value_channels(self) -> int:
        return self.group * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_dim + self.value_channels

    @property
    def projected_channels(self) -> int:
        """Its share of a token's row of `projected`. See `DeltaKernels.mix`."""
        return self.channels + self.value_channels + 2 * self.group

    @property
    def matrix_floats(self) -> int:
        return self.key_dim * self.value_channels

    @property
    def floats(self) -> int:
        return self.matrix_floats + (self.conv_tokens - 1) * self.channels


class DeltaWeights(NamedTuple):
    """Those of one rank's key heads: float32 and contiguous."""

    head: DeltaHead
    conv: Tensor  # [heads, conv_tokens, channels], for the oldest token first
    # A token's log decay is -decay_rate * softplus(a + step_bias).
    decay_rate: Tensor  # [heads, group]
    step_bias: Tensor  # [heads, group]
    norm: Tensor  # [value_dim]
    norm_eps: float


class DeltaKernels(Protocol):
    def mix(
        self, projected: Tensor, weights: DeltaWeights, batch: Batch, pool: Tensor, layer: int
    ) -> Tensor:
        """All between a layer's projections. Returns [tokens, heads * value_channels].

        A token's row of `projected` has two parts. [heads][channels + value_channels] holds the
        convolution's inputs, then the output's gates. [heads][2 * group] holds the logits of the
        strengths, then each decay's `a`.

        Each row's state moves on as `batch.state_pages` says. No row may write a page that another
        reads. A padding row's output is finite and means nothing.
        """


class PlainDelta:
    def mix(
        self, projected: Tensor, weights: DeltaWeights, batch: Batch, pool: Tensor, layer: int
    ) -> Tensor:
        head, heads = weights.head, len(weights.conv)
        sources, targets = state_pages_of(batch, heads, head.floats, pool, layer).long().unbind(1)
        starts, lengths = batch.row_starts[:-1], batch.row_starts.diff()
        parts = projected.tensor_split([-2 * heads * head.group], 1)
        qkvz, ba = (part.unflatten(1, (heads, -1)) for part in parts)
        inputs, gates = qkvz.split([head.channels, head.value_channels], -1)
        out = projected.new_zeros(len(projected), heads, head.group, head.value_dim)
        real = targets >= 0
        # Rows of one length run together, as all the one-token rows do.
        for length in lengths[real].unique().tolist():
            rows = real & (lengths == length)
            tokens = starts[rows, None] + torch.arange(length, device=starts.device)
            states = pool[sources[rows].clamp(min=0), :, layer]
            states[sources[rows] < 0] = 0
            out[tokens] = _advance(states, inputs[tokens], ba[tokens], weights)
            pool[targets[rows], :, layer] = states
        normed = functional.rms_norm(out, weights.norm.shape, weights.norm, weights.norm_eps)
        return normed.flatten(1) * functional.silu(gates).flatten(1)


def _advance(states: Tensor, inputs: Tensor, ba: Tensor, weights: DeltaWeights) -> Tensor:
    """Moves [rows, heads, floats] on in place. Returns [rows, tokens, heads, group, value_dim]."""
    head = weights.head
    matrices = states[..., : head.matrix_floats].unflatten(-1, (head.group, head.key_dim, -1))
    history = states[..., head.matrix_floats :].unflatten(-1, (-1, head.channels))
    convolved = functional.silu(convolve(history, inputs.transpose(1, 2), weights.conv))
    queries, keys, values = convolved.split([head.key_dim, head.key_dim, head.value_channels], -1)
    b, a = ba.chunk(2, -1)
    log_decays = -weights.decay_rate * functional.softplus(a + weights.step_bias)
    # Each is [rows, heads, group or 1, tokens, dim or 1].
    operands = (
        _unit(queries)[:, :, None] * head.key_dim**-0.5,
        _unit(keys)[:, :, None],
        values.unflatten(-1, (head.group, -1)).transpose(2, 3),
        b.sigmoid().movedim(1, -1)[..., None],
        log_decays.movedim(1, -1)[..., None],
    )
    fold = _fold_token if inputs.shape[1] == 1 else _fold_block
    blocks = zip(*(operand.split(_BLOCK_TOKENS, -2) for operand in operands), strict=True)
    return torch.cat([fold(matrices, *block) for block in blocks], -2).movedim(-2, 1)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()


def _decay(log_decay: Tensor) -> Tensor:
    return functional.threshold(log_decay, _LEAST_LOG_DECAY, -torch.inf).float().exp()


def _fold_token(
    matrices: Tensor, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
) -> Tensor:
    matrices.mul_(_decay(log_decay))
    matrices.addcmul_(key.mT, strength * (value - key @ matrices))
    return query @ matrices


def _fold_block(
    matrices: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    strengths: Tensor,
    log_decays: Tensor,
) -> Tensor:
    """As `_fold_token` for each token in turn, in a few matrix products.

    What a token writes depends linearly on what the block's earlier tokens wrote, so the writes
    solve a triangular system. Decay only scales the entries of that system's inverse.
    """
    # In float32 a mild decay would lose its digits in the sum with a steep one before it.
    sums = log_decays.double().cumsum(-2)
    since_start, between = _decay(sums), _decay((sums - sums.mT).tril()).tril()
    identity = torch.eye(keys.shape[-2], device=keys.device)
    inverse = torch.linalg.solve_triangular(
        strengths * (keys @ keys.mT), identity, upper=False, unitriangular=True
    )
    writes = (inverse * between) @ (strengths * (values - since_start * (keys @ matrices)))
    out: Tensor = since_start * (queries @ matrices) + (queries @ keys.mT * between) @ writes
    matrices.mul_(since_start[..., -1:, :]).add_(keys.mT @ (between[..., -1:, :].mT * writes))
    return out
