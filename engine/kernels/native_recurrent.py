"""The compiled CPU kernels of the mixers that keep a state."""

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.compiled import Compiled, Team, address
from engine.kernels.delta import DeltaWeights
from engine.kernels.mamba import MambaWeights
from engine.kernels.recurrent import state_pages_of


class NativeDelta:
    def __init__(self, module: Compiled, team: Team) -> None:
        self._module = module
        self._team = team

    def mix(
        self, projected: Tensor, weights: DeltaWeights, batch: Batch, pool: Tensor, layer: int
    ) -> Tensor:
        head, heads, tokens = weights.head, len(weights.conv), batch.slots.numel()
        state_pages = state_pages_of(batch, heads, head.floats, pool, layer)
        rows = len(batch.row_starts) - 1
        out = projected.new_empty(tokens, heads * head.value_channels)
        self._module.mix_delta(
            self._team,
            (
                head,
                heads,
                address(weights.conv, heads * head.conv_tokens * head.channels),
                address(weights.decay_rate, heads * head.group),
                address(weights.step_bias, heads * head.group),
                address(weights.norm, head.value_dim),
                weights.norm_eps,
            ),
            (pool.data_ptr(), len(pool), pool.shape[2], layer),
            address(projected, tokens * heads * head.projected_channels),
            out.data_ptr(),
            batch.row_starts.data_ptr(),
            address(state_pages, 2 * rows, torch.int32),
            rows,
        )
        return out


class NativeMamba:
    def __init__(self, module: Compiled, team: Team) -> None:
        self._module = module
        self._team = team

    def mix(
        self, projected: Tensor, weights: MambaWeights, batch: Batch, pool: Tensor, layer: int
    ) -> Tensor:
        group, groups, tokens = weights.group, len(weights.conv), batch.slots.numel()
        state_pages = state_pages_of(batch, groups, group.floats, pool, layer)
        rows = len(batch.row_starts) - 1
        out = projected.new_empty(tokens, groups * group.value_channels)
        self._module.mix_mamba(
            self._team,
            (
                group,
                groups,
                address(weights.conv, groups * group.conv_tokens * group.channels),
                address(weights.conv_bias, groups * group.channels),
                address(weights.decay_rate, groups * group.heads),
                address(weights.step_bias, groups * group.heads),
                address(weights.skip, groups * group.heads),
                address(weights.norm, groups * group.value_channels),
                weights.norm_eps,
            ),
            (pool.data_ptr(), len(pool), pool.shape[2], layer),
            address(projected, tokens * groups * group.projected_channels),
            out.data_ptr(),
            batch.row_starts.data_ptr(),
            address(state_pages, 2 * rows, torch.int32),
            rows,
        )
        return out
