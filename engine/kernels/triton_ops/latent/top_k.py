"""Picks the positions of each token's highest scores, exactly, by radix selection.

The scores are integers. Each of four passes counts those that begin as the lowest pick does by
their next eight bits, which settles these bits of it. A last pass writes the positions of all
higher scores, and of the earliest equal ones.

A token's scores are cut into segments that run side by side. Counts add up alike in any order.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.batch import Batch
from engine.kernels.triton_ops.architecture import Architecture

_PASSES = tl.constexpr(4)
_DIGITS = tl.constexpr(256)
_BLOCK = tl.constexpr(2048)
_MOST_SEGMENTS = tl.constexpr(32)
_PROGRAMS_PER_MULTIPROCESSOR = 4


def pick_best(
    selected: Tensor, scores: Tensor, batch: Batch, first_token: int, gpu: Architecture
) -> None:
    """`scores` has a line for each token from `first_token` on, and `selected` for every token."""
    tokens, most_keys = scores.shape
    wanted = triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, tokens)
    segments = min(wanted, triton.cdiv(most_keys, _BLOCK.value), _MOST_SEGMENTS.value)
    tallies = scores.new_empty(tokens, _PASSES.value, segments, _DIGITS.value)
    count = selected.shape[1]
    for step in range(0 if most_keys > count else _PASSES.value, _PASSES.value + 1):
        _top_k_kernel[(tokens, segments)](
            selected, count, tallies, scores, most_keys,
            batch.positions, batch.slots, first_token, step, num_warps=8,
        )  # fmt: skip


@triton.jit
def _read_tallies(token_tallies, passes, count):
    """What the first `passes` have settled, which every segment works out for itself.

    Returns the first bits of the lowest pick, and how many of the scores that begin so are picks.
    Then, of the segments before this one, how many scores begin higher and how many begin so.
    """
    segments, digits = tl.arange(0, _MOST_SEGMENTS)[:, None], tl.arange(0, _DIGITS)
    prefix = tl.full([], 0, tl.int32)
    wanted = prefix + count
    higher_before = tl.full([], 0, tl.int32)
    equal_before = tl.full([], 0, tl.int32)
    for done in range(passes):
        places = (done * tl.num_programs(1) + segments) * _DIGITS + digits[None, :]
        by_segment = tl.load(token_tallies + places, mask=segments < tl.num_programs(1), other=0)
        tally = tl.sum(by_segment, 0)
        before = tl.sum(tl.where(segments < tl.program_id(1), by_segment, 0), 0)
        at_least = tl.sum(tally, 0) - tl.cumsum(tally, 0) + tally
        digit = tl.sum((at_least >= wanted).to(tl.int32), 0) - 1
        wanted -= tl.sum(tl.where(digits > digit, tally, 0), 0)
        higher_before += tl.sum(tl.where(digits > digit, before, 0), 0)
        equal_before = tl.sum(tl.where(digits == digit, before, 0), 0)
        prefix = _least_with(prefix, done) + digit
    return prefix, wanted, higher_before, equal_before


@triton.jit
def _least_with(prefix, step):
    """The least that the bits of a score up to this pass's can be, as a signed number."""
    return tl.where(step == 0, -(_DIGITS // 2), prefix * _DIGITS)


@triton.jit(do_not_specialize=["positions", "slots", "first_token", "step"])
def _top_k_kernel(
    selected, count, tallies, scores, score_stride, positions, slots, first_token, step
):
    token = first_token + tl.program_id(0)
    segment, segments = tl.program_id(1), tl.num_programs(1)
    lanes = tl.arange(0, _BLOCK)
    picks = selected + token.to(tl.int64) * count
    # Padding keeps the position of an earlier batch.
    keys = tl.where(tl.load(slots + token) < 0, 0, tl.load(positions + token) + 1).to(tl.int32)
    if keys <= count:
        if step == _PASSES:
            for first in range(segment * _BLOCK, count, segments * _BLOCK):
                places = first + lanes
                tl.store(picks + places, tl.where(places < keys, places, -1), mask=places < count)
        return

    line = scores + tl.program_id(0) * score_stride
    token_tallies = tallies + tl.program_id(0) * segments * (_PASSES * _DIGITS)
    segment_keys = tl.cdiv(keys, segments * _BLOCK) * _BLOCK
    start = segment * segment_keys
    end = tl.minimum(start + segment_keys, keys)
    prefix, wanted, higher, equal = _read_tallies(token_tallies, step, count)
    if step < _PASSES:
        least, shift = _least_with(prefix, step), 24 - 8 * step
        tally = tl.zeros([_DIGITS], tl.int32)
        for first in range(start, end, _BLOCK):
            real = first + lanes < end
            bits = tl.load(line + first + lanes, mask=real, other=0) >> shift
            counted = real & (bits >= least) & (bits <= least + (_DIGITS - 1))
            tally += tl.histogram(tl.where(counted, bits - least, 0), _DIGITS, mask=counted)
        places = (step * segments + segment) * _DIGITS + tl.arange(0, _DIGITS)
        tl.store(token_tallies + places, tally)
    else:
        for first in range(start, end, _BLOCK):
            real = first + lanes < end
            block = tl.load(line + first + lanes, mask=real, other=0)
            is_higher, is_equal = real & (block > prefix), real & (block == prefix)
            # One scan counts both.
            marks = is_higher.to(tl.int32) + (is_equal.to(tl.int32) << 16)
            earlier, in_block = tl.cumsum(marks, 0) - marks, tl.sum(marks, 0)
            earlier_equal = equal + (earlier >> 16)
            ranks = higher + (earlier & 0xFFFF) + tl.minimum(earlier_equal, wanted)
            is_pick = is_higher | (is_equal & (earlier_equal < wanted))
            tl.store(picks + ranks, first + lanes, mask=is_pick)
            higher += in_block & 0xFFFF
            equal += in_block >> 16
