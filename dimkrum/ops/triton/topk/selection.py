"""The stages that touch little data: sample, and then bracket and select with one program for each pair."""

import triton
import triton.language as tl

from dimkrum.ops.triton.addressing import find_segment, kernel, origin_of, pointer_to
from dimkrum.ops.triton.topk import records as r


@triton.jit
def _random_bits(seed, counter):
    """SplitMix64."""
    bits = seed.to(tl.uint64) + counter.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


@kernel
def sample_strata(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    sample: tl.int64, seed: tl.int64, d: tl.int64, samples: tl.int32, stride: tl.int64, groups: tl.int32,
    first: tl.int64, last: tl.int64, STORED: tl.constexpr, KEY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    table, client = pointer_to(table, tl.int64), tl.program_id(1)
    stratum = first.to(tl.int64) + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column = stratum * stride + ((_random_bits(seed, stratum) >> 32) * stride.to(tl.uint64) >> 32).to(
        tl.int64
    )
    slot = stratum
    if groups < samples:
        row = stratum & -groups.to(tl.int64)
        bits = _random_bits(seed, ~row).to(tl.int64)
        slot = row | (stratum * (bits >> 32 | 1) + bits) & groups - 1

    held = (start <= column) & (column < stop)
    segment = find_segment(table, segments, tl.where(held, column, start))
    values = tl.load(origin_of(table, segments, n, segment, client, STORED) + column, mask=held, other=0)
    slots = pointer_to(sample, r.work_type(KEY)) + client.to(tl.int64) * samples + slot
    tl.store(slots, values, mask=(stratum < last) & (held | (column >= d)))


@triton.jit
def _place_in_tail(rank, from_least, over_most):
    """How far from one bound to the other a rank would lie in an exponential tail, given the counts there."""
    start = tl.log2(from_least + 0.5)
    return (start - tl.log2(rank.to(tl.float32))) / tl.maximum(start - tl.log2(over_most + 0.5), 1e-6)


@triton.jit
def _kth_largest(keys, count, rank, least, BLOCK: tl.constexpr, CACHE: tl.constexpr):
    """Each pass counts the keys over a pivot, and moves a bound to an actual key, so it ends on ties.

    Pivots are interpolated, which halves the passes. Every third one bisects, which bounds them on any input.
    """
    top = tl.full((), r.top_key(least.dtype), least.dtype)
    most, pivot = top, least
    from_least, over_most, passes = count, tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while least < most:
        larger = tl.zeros((BLOCK,), tl.int32)
        over, under, highest = larger + top, larger + least, larger + least
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            key = tl.load(keys + at, mask=at < count, other=0, cache_modifier=CACHE)
            larger += (key > pivot).to(tl.int32)
            over = tl.minimum(over, tl.where(key > pivot, key, top))
            under = tl.maximum(under, tl.where(key > pivot, 0, key))
            highest = tl.maximum(highest, key)
        if most == top:
            most = tl.max(highest)
        found = tl.sum(larger)
        if found >= rank:
            least, from_least = tl.min(over), found
        else:
            most, over_most = tl.max(under), found
        most = tl.where(found == rank, least, most)
        least = tl.where(found == rank - 1, most, least)
        passes += 1
        share = tl.where(passes % 3 == 0, 0.5, _place_in_tail(rank, from_least, over_most))
        step = (tl.clamp(share, 0, 0.999) * (most - least).to(tl.float32)).to(least.dtype)
        pivot = least + tl.minimum(step, most - least - 1)
    return least


@kernel
def bracket_pairs(
    n: tl.int32, split: tl.int32, sample: tl.int64, records: tl.int64, candidates: tl.int64,
    capacity: tl.int32, samples: tl.int32, groups: tl.int32, low_rank: tl.int32, high_rank: tl.int32,
    KEY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    i, j = r.pair_at(index, n, split)
    a = pointer_to(sample, r.work_type(KEY)) + i.to(tl.int64) * samples
    b = a + (j - i).to(tl.int64) * samples
    record, keys = r.record_of(records, index, KEY), r.keys_of(candidates, index, capacity, KEY)
    tl.store(record + lanes, 0, mask=lanes < r.LIMBS + r.limb_count(KEY))
    for first in range(0, groups, BLOCK):
        tl.store(keys + first + lanes, 0, mask=first + lanes < groups)
    tl.debug_barrier()

    largest, squares = tl.zeros((BLOCK,), KEY), tl.zeros((BLOCK,), tl.float64)
    for first in range(0, groups, BLOCK):
        most = tl.zeros((BLOCK,), KEY)
        for row in range(first, samples, tl.maximum(groups, BLOCK)):
            at, held = row + lanes, row + lanes < samples
            gaps = r.gap_keys(tl.load(a + at, held, other=0), tl.load(b + at, held, other=0), KEY)
            most = tl.maximum(most, gaps)
            gap = gaps.to(r.work_type(KEY), bitcast=True).to(tl.float64)
            squares += gap * gap
        tl.atomic_max(keys + (first + lanes) % groups, most, mask=first + lanes < samples, sem="relaxed")
        largest = tl.maximum(largest, most)
    tl.debug_barrier()

    low, high = tl.zeros((), KEY), tl.full((), r.infinity(KEY), KEY)
    nonfinite = tl.max(largest) >= high
    if (low_rank <= groups) & ~nonfinite:
        low = _kth_largest(keys, groups, low_rank, low, BLOCK, ".cg")
    if (high_rank > 0) & ~nonfinite:
        high = _kth_largest(keys, groups, high_rank, low, BLOCK, ".cg")
    tl.store(record + r.LOW, low)
    tl.store(record + r.HIGH, high)
    tl.store(record + r.SAMPLED_SQUARES, tl.sum(squares).to(tl.int64, bitcast=True))
    tl.store(record + r.NONFINITE, nonfinite)


@kernel
def select_pairs(
    n: tl.int32, split: tl.int32, records: tl.int64, candidates: tl.int64, capacity: tl.int32, k: tl.int64,
    stride: tl.int64, distances: tl.int64, sampled_squares: tl.int64, side: tl.int32, first_row: tl.int32,
    first_partner: tl.int32, any_failed: tl.int64, KEY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    record, keys = r.record_of(records, index, KEY), r.keys_of(candidates, index, capacity, KEY)
    low, between = tl.load(record + r.LOW).to(KEY), tl.load(record + r.BETWEEN)
    from_high = k - tl.load(record + r.ABOVE)
    missing = tl.maximum(from_high - tl.load(record + r.AT_HIGH), 0)
    enough = (low == 0) | (missing <= between + tl.load(record + r.AT_LOW))
    squares = tl.load(record + r.SAMPLED_SQUARES).to(tl.float64, bitcast=True)

    if tl.load(record + r.NONFINITE) != 0:
        distance = tl.full((), float("inf"), tl.float64)
    elif (from_high < 0) | (missing > 0) & ((between > capacity) | ~enough):
        distance = tl.full((), -1, tl.float64)
        tl.store(pointer_to(any_failed, tl.float64), 1)
    else:
        count, kth, rest = tl.where(missing > 0, between, 0).to(tl.int32), low, missing
        if (missing > 0) & (missing <= between):
            kth = _kth_largest(keys, count, missing, low, BLOCK, "")
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            key = tl.load(keys + at, mask=at < count, other=0)
            r.add_exactly(record, key, key > kth, KEY)
            rest -= tl.sum((key > kth).to(tl.int32))
            gap = tl.where(key > kth, key, 0).to(r.work_type(KEY), bitcast=True).to(tl.float64)
            squares += tl.sum(gap * gap) / stride
        r.add_repeated(record, kth, rest, KEY)
        r.add_repeated(record, tl.load(record + r.HIGH).to(KEY), from_high - missing, KEY)
        tl.debug_barrier()
        distance = r.mean_of(record, k, KEY)

    i, j = r.pair_at(index, n, split)
    i, j = first_row + i, first_partner + j - split
    results = pointer_to(distances, tl.float64)
    tl.store(results + i * side + j, distance)
    tl.store(results + j * side + i, distance)
    tl.store(results + i * side + i, 0, j == i + 1)
    tl.store(results + j * side + j, 0, i == side - 2)
    if sampled_squares != 0:
        tl.store(pointer_to(sampled_squares, tl.float64) + i * side + j, squares)
        tl.store(pointer_to(sampled_squares, tl.float64) + j * side + i, squares)
