"""The device side that all column kernels share.

A tile is a fixed range of the model's columns. A kernel goes over it once for each segment that it
overlaps, with the other columns masked.
"""

import triton
import triton.language as tl

from dimkrum.ops.triton.addressing import find_segment, origin_of, pointer_to


@triton.constexpr_function
def _largest(dtype):
    return {"fp16": 65504.0, "bf16": 2.0**127 * (2 - 2**-7), "fp32": 2.0**127 * (2 - 2**-23)}.get(
        dtype.name, 1.7976931348623157e308
    )


@triton.jit
def locate_tile(table, segments, start, stop, tile, WIDTH: tl.constexpr):
    """The tile's first column, and the range of segments under it."""
    base = (start // WIDTH + tile.to(tl.int64)) * WIDTH
    first = find_segment(table, segments, base)
    last, end = first + 1, tl.minimum(base + WIDTH, stop)
    while tl.load(table + last) < end:
        last += 1
    return base, first, last


@triton.jit
def in_segment(table, segment, base, offsets, WIDTH: tl.constexpr):
    low = tl.maximum(tl.load(table + segment) - base, 0).to(tl.int32)
    high = tl.minimum(tl.load(table + segment + 1) - base, WIDTH).to(tl.int32)
    return (offsets >= low) & (offsets < high)


@triton.jit
def wide(value):
    """A constant in float64. Triton would round a bare one to float32."""
    return tl.full((), value, tl.float64)


@triton.jit
def from_bits(bits):
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def widen(values):
    """Float32, unless the values are float64."""
    return values if values.dtype == tl.float64 else values.to(tl.float32)


@triton.jit
def store_results(pointers, results, inside):
    """Round float64 results to nearest, within the finite range of their dtype."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    if dtype != tl.float64:
        results = results.to(tl.float32)
    limit = tl.full((), _largest(dtype), results.dtype)
    tl.store(pointers, tl.maximum(tl.minimum(results, limit), -limit).to(dtype), inside)


@triton.jit
def sound_alarm(alarm, values, inside):
    """Set the flag at address `alarm`, unless that is 0, if one of `values` is not finite."""
    spoiled = ~(tl.abs(values) < float("inf"))
    tl.store(
        pointer_to(alarm, tl.int32) + tl.zeros(values.shape, tl.int32), 1, spoiled & inside & (alarm != 0)
    )


@triton.jit
def load_columns(table, segments, n, segment, columns, inside, STORED: tl.constexpr, ROWS: tl.constexpr):
    """Whole columns, as (columns, ROWS), padded with zeros."""
    row = tl.arange(0, ROWS)[None, :]
    rows = origin_of(table, segments, n, segment, tl.minimum(row, n - 1), STORED)
    return tl.load(rows + columns[:, None], inside[:, None] & (row < n), 0.0)


@triton.jit
def load_row(table, segments, n, segment, row, columns, inside, STORED: tl.constexpr):
    """Some columns of one row, widened, and zero where they are not `inside`."""
    return widen(tl.load(origin_of(table, segments, n, segment, row, STORED) + columns, inside, 0.0))
