"""Order statistics of a few rows: a thread sorts a column in its registers by Batcher's odd-even merge
network, and the compiler drops the comparisons that the window does not need."""

import triton
import triton.language as tl

from dimkrum.ops.triton.addressing import count_halvings, kernel, origin_of, pointer_to
from dimkrum.ops.triton.columns.tiles import in_segment, locate_tile, sound_alarm, store_results, wide, widen


@triton.constexpr_function
def _partner(i, n, run, gap):
    """With which place `i` is compared while sorted runs are merged at this gap; itself if with none."""
    other = i ^ run if gap == run else i + gap if i // gap % 2 else i - gap
    return other if 0 <= other < n and other // (2 * run) == i // (2 * run) else i


@triton.jit
def _compare_all(values, RUN: tl.constexpr, GAP: tl.constexpr):
    N: tl.constexpr = len(values)
    ordered = ()
    for i in tl.static_range(N):
        value = values[i]
        if _partner(i, N, RUN, GAP) > i:
            value = tl.minimum(value, values[_partner(i, N, RUN, GAP)])
        elif _partner(i, N, RUN, GAP) < i:
            value = tl.maximum(value, values[_partner(i, N, RUN, GAP)])
        ordered += (value,)
    return ordered


@triton.jit
def _mean_near_median(ordered, COUNT: tl.constexpr):
    """A window holds one rank of each remainder modulo its length: the one nearest the median."""
    N: tl.constexpr = len(ordered)
    median = 0.5 * ordered[(N - 1) // 2].to(tl.float64) + 0.5 * ordered[N // 2].to(tl.float64)
    mean = tl.zeros_like(median)
    for remainder in tl.static_range(COUNT):
        nearest = ordered[remainder].to(tl.float64)
        for rank in tl.static_range(remainder + COUNT, N, COUNT):
            value = ordered[rank].to(tl.float64)
            nearest = tl.where(value - median < median - nearest, value, nearest)
        mean += wide(1 / COUNT) * nearest
    return mean


@kernel
def window_mean_by_network(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    out: tl.int64, alarm: tl.int64,
    STORED: tl.constexpr, N: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    table, offsets = pointer_to(table, tl.int64), tl.arange(0, WIDTH)
    base, first, last = locate_tile(table, segments, start, stop, tl.program_id(0), WIDTH)
    for segment in range(first, last):
        inside = in_segment(table, segment, base, offsets, WIDTH)
        values = ()
        for row in tl.static_range(N):
            pointers = origin_of(table, segments, N, segment, row, STORED) + base + offsets
            values += (widen(tl.load(pointers, inside, 0.0)),)
        zeros = tl.zeros_like(values[0])
        for row in tl.static_range(N):
            zeros += values[row] * 0  # NaN unless the value is finite
        sound_alarm(alarm, zeros, inside)

        for merge in tl.static_range(count_halvings(N)):
            for step in tl.static_range(merge + 1):
                values = _compare_all(values, 1 << merge, 1 << (merge - step))
        if FIRST < 0:
            mean = _mean_near_median(values, COUNT)
        else:
            mean = tl.zeros([WIDTH], tl.float64)
            for rank in tl.static_range(FIRST, FIRST + COUNT):
                mean += wide(1 / COUNT) * values[rank].to(tl.float64)
        store_results(pointer_to(out, STORED) + (base - start) + offsets, mean, inside)
