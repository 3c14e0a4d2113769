"""Order statistics of many rows. Columns stay in registers, and a rank's value is found bit by bit, by
counting the values below a guess. No input is slower than another."""

import triton
import triton.language as tl

from dimkrum.ops.triton.addressing import kernel, pointer_to
from dimkrum.ops.triton.columns.tiles import (
    in_segment,
    load_columns,
    locate_tile,
    sound_alarm,
    store_results,
    widen,
)


@triton.constexpr_function
def _unsigned(bits):
    return {16: tl.uint16, 32: tl.uint32, 64: tl.uint64}[bits]


@triton.jit
def _to_keys(values, real):
    """Unsigned integers in the order of the values. Padding comes last."""
    BITS: tl.constexpr = values.dtype.primitive_bitwidth
    bits = values.to(_unsigned(BITS), bitcast=True).to(_unsigned(max(BITS, 32)))
    sign = tl.full((), 1 << (BITS - 1), bits.dtype)
    ones = sign | (sign - 1)
    return tl.where(real, bits ^ tl.where(bits >= sign, ones, sign), ones)


@triton.jit
def _to_values(keys, STORED: tl.constexpr):
    BITS: tl.constexpr = STORED.primitive_bitwidth
    sign = tl.full((), 1 << (BITS - 1), keys.dtype)
    bits = keys ^ tl.where(keys >= sign, sign, sign | (sign - 1))
    return widen(bits.to(_unsigned(BITS)).to(STORED, bitcast=True)).to(tl.float64)


@triton.jit
def _count(flags):
    return tl.sum(flags.to(tl.int32), 1, keep_dims=True)


@triton.jit
def _sum_where(flags, values):
    return tl.sum(tl.where(flags, values, 0.0), 1, keep_dims=True)


@triton.jit
def _select(keys, rank, BITS: tl.constexpr):
    found, bit = tl.zeros([keys.shape[0], 1], keys.dtype), tl.full((), 1 << (BITS - 1), keys.dtype)
    for _ in range(BITS):
        found = tl.where(_count(keys < (found | bit)) <= rank, found | bit, found)
        bit >>= 1
    return found


@triton.jit
def _mean_of_ranks(keys, first, count, STORED: tl.constexpr, SHORT: tl.constexpr):
    """`SHORT` says that `count` is 1 or 2."""
    low = _select(keys, first, STORED.primitive_bitwidth)
    lows = tl.minimum(_count(keys <= low) - first, count)
    share = 1 / count.to(tl.float64)
    mean, highs = lows * share * _to_values(low, STORED), count - lows
    if SHORT:
        high = tl.where(
            highs > 0, tl.min(keys - low - 1, 1, keep_dims=True) + low + 1, low
        )  # lower keys wrap
    else:
        high = _select(keys, first + count - 1, STORED.primitive_bitwidth)
        between = (keys > low) & (keys < high)
        mean += _sum_where(between, share * _to_values(keys, STORED))
        highs -= _count(between)
    return mean + highs * share * _to_values(high, STORED)


@triton.jit
def _mean_near_median(keys, real, n, count, STORED: tl.constexpr):
    median = _mean_of_ranks(keys, (n - 1) // 2, 2 - n % 2, STORED, True)
    distances = _to_keys(tl.abs(0.5 * _to_values(keys, STORED) - 0.5 * median), real)
    radius = _select(distances, count - 1, 64)
    values, share = _to_values(keys, STORED), 1 / count.to(tl.float64)
    nearer = distances < radius
    # The rest of the window lies at the radius: below the median as far as that goes, then above.
    at_radius = distances == radius
    below = at_radius & (values < median)
    rest = count - _count(nearer)
    lows = tl.minimum(_count(below), rest)
    low = tl.max(tl.where(below, values, -float("inf")), 1, keep_dims=True)
    high = tl.min(tl.where(at_radius & ~below, values, float("inf")), 1, keep_dims=True)
    edges = tl.where(lows > 0, lows * share * low, 0.0) + tl.where(
        rest > lows, (rest - lows) * share * high, 0.0
    )
    return _sum_where(nearer, share * values) + edges


@kernel
def window_mean_by_bisection(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    out: tl.int64, alarm: tl.int64, first_rank: tl.int32, count: tl.int32,
    STORED: tl.constexpr, NEAR_MEDIAN: tl.constexpr, SHORT: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    table, offsets, real = pointer_to(table, tl.int64), tl.arange(0, WIDTH), tl.arange(0, ROWS)[None, :] < n
    base, first, last = locate_tile(table, segments, start, stop, tl.program_id(0), WIDTH)
    for segment in range(first, last):
        inside = in_segment(table, segment, base, offsets, WIDTH)
        values = load_columns(table, segments, n, segment, base + offsets, inside, STORED, ROWS)
        sound_alarm(alarm, tl.sum(widen(values) * 0, 1), inside)
        keys = _to_keys(values, real)
        if NEAR_MEDIAN:
            mean = _mean_near_median(keys, real, n, count, STORED)
        else:
            mean = _mean_of_ranks(keys, first_rank, count, STORED, SHORT)
        results = pointer_to(out, STORED) + (base - start) + offsets
        store_results(results[:, None], mean, inside[:, None])
