"""A layer's experts in five launches, whichever are chosen.

A pick is one token's choice of one expert, numbered token by token. The picks are listed by expert,
and each expert's are cut into tiles. The host launches as many programs as any routing could need,
and each finds its tile on the device, so a CUDA graph can hold them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.experts import ClampedGlu, Expert, ExpertActivation
from engine.kernels.triton_ops.architecture import Architecture
from engine.kernels.triton_ops.tokenwise import activate, add_parts

_SCAN_PICKS = 512


class _ExpertTiling(NamedTuple):
    picks: int
    outputs: int
    inputs: int
    stages: int


def _tiling(gpu: Architecture, dtype: torch.dtype) -> _ExpertTiling:
    """One for every batch, so that a token's sums have one order."""
    if dtype == torch.float32:
        return _ExpertTiling(32, 32, 16, 3)
    return _ExpertTiling(64, 64, 64, 4 if gpu.has_large_shared_memory else 3)


class TritonBank(NamedTuple):
    # Each tensor has a first dimension of experts.
    stacked: Expert
    activation: ExpertActivation


class TritonExperts:
    """Activations and weights are `dtype`. Biases and sums are float32."""

    def __init__(self, dtype: torch.dtype, gpu: Architecture) -> None:
        self._dtype = dtype
        self._tiling = _tiling(gpu, dtype)

    def pack(
        self, experts: Iterable[Expert], count: int, activation: ExpertActivation
    ) -> TritonBank:
        for index, expert in enumerate(experts):
            if index == 0:
                stacked = self._room_for(count, expert)
            for stack, tensor in zip(stacked, expert, strict=True):
                if stack is not None and tensor is not None:
                    stack[index] = tensor
        return TritonBank(stacked, activation)

    def route(self, logits: Tensor, count: int, normalised: bool) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        chosen = logits.new_empty(tokens, count, dtype=torch.int64)
        shares = logits.new_empty(tokens, count, dtype=torch.float32)
        _route_kernel[(tokens,)](
            chosen, shares, logits.contiguous(), EXPERTS=experts, COUNT=count,
            NORMALISED=normalised, BLOCK=triton.next_power_of_2(experts), num_warps=1,
        )  # fmt: skip
        return chosen, shares

    def mix(self, x: Tensor, bank: TritonBank, chosen: Tensor, shares: Tensor) -> Tensor:
        stacked, activation = bank
        clamped = activation if isinstance(activation, ClampedGlu) else None
        experts, hidden_size, inner_size = stacked.down.shape
        tokens, experts_per_token = chosen.shape
        picks = chosen.numel()
        order = torch.empty(picks, dtype=torch.int32, device=x.device)
        spans = torch.empty(2, experts, dtype=torch.int32, device=x.device)
        _group_picks_kernel[(experts,)](
            order,
            spans,
            chosen.contiguous(),
            picks,
            EXPERTS=experts,
            BLOCK=_SCAN_PICKS,
            enable_fp_fusion=True,
        )

        tiling = self._tiling
        # Each chosen expert has at most one tile that is not full.
        tiles = min(picks // tiling.picks + experts, picks)
        shared_options = {
            "HIDDEN": hidden_size,
            "INNER": inner_size,
            "EXPERTS": experts,
            "BLOCK_EXPERTS": triton.next_power_of_2(experts),
            "BLOCK_PICKS": tiling.picks,
            "BLOCK_OUTPUTS": tiling.outputs,
            "BLOCK_INPUTS": tiling.inputs,
            "num_warps": 4,
            "num_stages": tiling.stages,
            "enable_fp_fusion": True,
        }
        inner = x.new_empty(picks, inner_size)
        _expert_gate_up_kernel[(tiles * triton.cdiv(inner_size, tiling.outputs),)](
            inner,
            x.contiguous(),
            stacked.gate_up,
            stacked.gate_up_bias,
            order,
            spans,
            ACTIVATION="clamped" if clamped else activation,
            GAIN=clamped.gain if clamped else None,
            LIMIT=clamped.limit if clamped else None,
            EXPERTS_PER_TOKEN=experts_per_token,
            **shared_options,
        )
        # A row for each pick: atomic sums into the tokens' rows would differ from run to run.
        out = x.new_empty(tokens, experts_per_token, hidden_size)
        _expert_down_kernel[(tiles * triton.cdiv(hidden_size, tiling.outputs),)](
            out,
            inner,
            stacked.down,
            stacked.down_bias,
            shares.contiguous(),
            order,
            spans,
            **shared_options,
        )
        return add_parts(out)

    def _room_for(self, count: int, like: Expert) -> Expert:
        def matrices(matrix: Tensor) -> Tensor:
            return matrix.new_empty((count, *matrix.shape), dtype=self._dtype)

        def biases(bias: Tensor | None) -> Tensor | None:
            return None if bias is None else bias.new_empty(count, len(bias))

        return Expert(
            matrices(like.gate_up),
            matrices(like.down),
            biases(like.gate_up_bias),
            biases(like.down_bias),
        )


@triton.jit
def _route_kernel(
    chosen, shares, logits,
    EXPERTS: tl.constexpr, COUNT: tl.constexpr, NORMALISED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """16-bit logits often tie, and then the lower expert wins. torch's topk promises no order."""
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real = experts < EXPERTS
    scores = tl.load(logits + token * EXPERTS + experts, mask=real, other=0.0).to(tl.float32)
    # A padding token may hold NaN, and must still choose experts that exist.
    scores = tl.where(real & (scores == scores), scores, float("-inf"))
    terms = tl.exp(scores - tl.max(scores, 0))
    ranks = tl.full([BLOCK], COUNT, tl.int32)
    for rank in tl.static_range(COUNT):
        left = real & (ranks == COUNT)
        best = tl.max(tl.where(left, scores, float("-inf")), 0)
        winner = tl.min(tl.where(left & (scores == best), experts, BLOCK), 0)
        ranks = tl.where(experts == winner, rank, ranks)
    picked = ranks < COUNT
    total = tl.sum(tl.where(picked, terms, 0.0) if NORMALISED else terms, 0)
    tl.store(chosen + token * COUNT + ranks, experts, mask=picked)
    tl.store(shares + token * COUNT + ranks, terms / total, mask=picked)


@triton.jit(do_not_specialize=["picks"])
def _group_picks_kernel(order, spans, chosen, picks, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    """A counting sort, a program an expert. `spans` gets their starts in `order`, then ends."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    first = tl.full([], 0, tl.int32)
    while first < picks:
        experts = tl.load(chosen + first + lanes, mask=first + lanes < picks, other=EXPERTS)
        earlier += (experts < expert).to(tl.int32)
        first += BLOCK
    end = tl.sum(earlier, 0)
    tl.store(spans + expert, end)

    first = tl.full([], 0, tl.int32)
    while first < picks:
        experts = tl.load(chosen + first + lanes, mask=first + lanes < picks, other=EXPERTS)
        own = (experts == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, first + lanes, mask=own != 0)
        end += tl.sum(own, 0)
        first += BLOCK
    tl.store(spans + EXPERTS + expert, end)


@triton.jit
def _find_tile(
    tile, spans, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_PICKS: tl.constexpr
):
    """The tile's expert, its start in `order`, and the expert's end. A spare tile gets 0, 0, 0."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    starts = tl.load(spans + experts, mask=experts < EXPERTS, other=0)
    ends = tl.load(spans + EXPERTS + experts, mask=experts < EXPERTS, other=0)
    tiles = (ends - starts + BLOCK_PICKS - 1) // BLOCK_PICKS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    found = (within >= 0) & (within < tiles)
    expert = tl.sum(tl.where(found, experts, 0), 0)
    start = tl.sum(tl.where(found, starts + within * BLOCK_PICKS, 0), 0)
    return expert.to(tl.int64), start, tl.sum(tl.where(found, ends, 0), 0)


@triton.jit
def _load_inputs(rows, first, SIZE: tl.constexpr, BLOCK_INPUTS: tl.constexpr):
    """A block of columns from `first` on, of the rows that `rows` points to."""
    columns = first + tl.arange(0, BLOCK_INPUTS)[None, :]
    return tl.load(rows[:, None] + columns, mask=columns < SIZE, other=0.0)


@triton.jit
def _activate_expert(gate, up, ACTIVATION: tl.constexpr, GAIN: tl.constexpr, LIMIT: tl.constexpr):
    if ACTIVATION == "relu2":
        positive = tl.where(up < 0, 0.0, up)  # which keeps a NaN, as torch does
        inner = positive * positive
    elif ACTIVATION == "clamped":
        gate = tl.minimum(gate, LIMIT)
        inner = gate * tl.sigmoid(gate * GAIN) * (tl.clamp(up, -LIMIT, LIMIT) + 1)
    else:
        inner = activate(gate, ACTIVATION) * up
    return inner


@triton.jit
def _expert_gate_up_kernel(
    out,
    x,
    weights,
    biases,
    order,
    spans,
    ACTIVATION: tl.constexpr,
    GAIN: tl.constexpr,
    LIMIT: tl.constexpr,
    EXPERTS_PER_TOKEN: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_PICKS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Writes a row of `out` for each place in `order`."""
    # A tile's programs are neighbours, so an expert's matrix stays in L2 for its next tile.
    blocks: tl.constexpr = (INNER + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    expert, start, end = _find_tile(tile, spans, EXPERTS, BLOCK_EXPERTS, BLOCK_PICKS)
    if start == end:
        return
    places = start + tl.arange(0, BLOCK_PICKS)
    outputs = block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    # Lanes past an edge repeat the last row, so that only the store has to mask them.
    tokens = tl.load(order + tl.minimum(places, end - 1)) // EXPERTS_PER_TOKEN
    GATED: tl.constexpr = ACTIVATION != "relu2"
    gate_rows = expert * ((1 + GATED) * INNER) + tl.minimum(outputs, INNER - 1)
    up_rows = gate_rows + GATED * INNER

    gate = tl.zeros([BLOCK_PICKS, BLOCK_OUTPUTS], tl.float32)
    up = tl.zeros([BLOCK_PICKS, BLOCK_OUTPUTS], tl.float32)
    for first in range(0, HIDDEN, BLOCK_INPUTS):
        inputs = _load_inputs(x + tokens.to(tl.int64) * HIDDEN, first, HIDDEN, BLOCK_INPUTS)
        up_weights = _load_inputs(weights + up_rows * HIDDEN, first, HIDDEN, BLOCK_INPUTS)
        if GATED:
            gate_weights = _load_inputs(weights + gate_rows * HIDDEN, first, HIDDEN, BLOCK_INPUTS)
            gate = tl.dot(inputs, tl.trans(gate_weights), gate, input_precision="ieee")
        up = tl.dot(inputs, tl.trans(up_weights), up, input_precision="ieee")
    if biases is not None:
        gate += tl.load(biases + gate_rows)[None, :]
        up += tl.load(biases + up_rows)[None, :]
    gated = _activate_expert(gate, up, ACTIVATION, GAIN, LIMIT)
    tl.store(
        out + places.to(tl.int64)[:, None] * INNER + outputs[None, :],
        gated.to(out.dtype.element_ty),
        mask=(places < end)[:, None] & (outputs < INNER)[None, :],
    )


@triton.jit
def _expert_down_kernel(
    out,
    inner,
    weights,
    biases,
    shares,
    order,
    spans,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_PICKS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Reads a row of `inner` for each place in `order`, and writes that pick's row of `out`."""
    blocks: tl.constexpr = (HIDDEN + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    expert, start, end = _find_tile(tile, spans, EXPERTS, BLOCK_EXPERTS, BLOCK_PICKS)
    if start == end:
        return
    places = start + tl.arange(0, BLOCK_PICKS)
    outputs = block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    read_places = tl.minimum(places, end - 1).to(tl.int64)
    rows = expert * HIDDEN + tl.minimum(outputs, HIDDEN - 1)

    sums = tl.zeros([BLOCK_PICKS, BLOCK_OUTPUTS], tl.float32)
    for first in range(0, INNER, BLOCK_INPUTS):
        inputs = _load_inputs(inner + read_places * INNER, first, INNER, BLOCK_INPUTS)
        down_weights = _load_inputs(weights + rows * INNER, first, INNER, BLOCK_INPUTS)
        sums = tl.dot(inputs, tl.trans(down_weights), sums, input_precision="ieee")
    if biases is not None:
        sums += tl.load(biases + rows)[None, :]
    picks = tl.load(order + read_places).to(tl.int64)
    tl.store(
        out + picks[:, None] * HIDDEN + outputs[None, :],
        (sums * tl.load(shares + picks)[:, None]).to(out.dtype.element_ty),
        mask=(places < end)[:, None] & (outputs < HIDDEN)[None, :],
    )
