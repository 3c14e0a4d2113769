"""Distances or inner products of all pairs.

A thread keeps one running sum for each pair of a tile of rows. After a chunk of columns, the threads' sums
are added together, and from there on in float64. Every pair goes through the same operations in the same
order, so equal rows give equal sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dimkrum.ops.block import Block
from dimkrum.ops.columns.arguments import PairTerm
from dimkrum.ops.matrix import Matrix
from dimkrum.ops.triton.addressing import TRITON_TYPES, find_segment, kernel, origin_of, pointer_to
from dimkrum.ops.triton.columns.launch import count_shares, launch
from dimkrum.ops.triton.columns.tiles import widen

ONE_TILE_ROWS, SIDE = 12, 8  # what a thread's registers hold
STEPS, WARPS = 4, 1  # STEPS columns of each row are in flight
SHARE_WEIGHT = 2  # each share ends in a costly reduction, so there are fewer than the GPU has warps
MOST_TERMS = 64  # in a float32 sum


@triton.constexpr_function
def _is_summed(i, j, whole, products):
    """A tile of all rows leaves out the pairs below its diagonal."""
    return not whole or i < j or (products and i == j)


@triton.jit
def _rows(table, segments, n, segment, column, first, SIDE: tl.constexpr, STORED: tl.constexpr):
    rows = ()
    for i in tl.static_range(SIDE):
        rows += (origin_of(table, segments, n, segment, tl.minimum(first + i, n - 1), STORED) + column,)
    return rows


@triton.jit
def _load(rows, offsets, inside, WORK: tl.constexpr):
    loaded = ()
    for i in tl.static_range(len(rows)):
        loaded += (widen(tl.load(rows[i] + offsets, inside, 0.0)).to(WORK),)
    return loaded


@triton.jit
def _less_origin(values, origin_values, origin_place):
    moved = ()
    for i in tl.static_range(len(values)):
        moved += (tl.where(origin_place == i, values[i], values[i] - origin_values),)
    return moved


@triton.jit
def _add_pairs(sums, left, right, WHOLE: tl.constexpr, PRODUCTS: tl.constexpr, SQUARED: tl.constexpr):
    added = ()
    for i in tl.static_range(len(left)):
        for j in tl.static_range(len(left)):
            total = sums[i * len(left) + j]
            if _is_summed(i, j, WHOLE, PRODUCTS):
                if PRODUCTS:
                    total = tl.fma(left[i], right[j], total)
                elif SQUARED:
                    difference = left[i] - right[j]
                    total = tl.fma(difference, difference, total)
                else:
                    total += tl.abs(left[i] - right[j])
            added += (total,)
    return added


@kernel
def _pair_sums(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    origin: tl.int32, chunk: tl.int64, shares: tl.int32, out: tl.int64,
    STORED: tl.constexpr, WORK: tl.constexpr, PRODUCTS: tl.constexpr, SQUARED: tl.constexpr,
    MOVED: tl.constexpr, SIDE: tl.constexpr, WHOLE: tl.constexpr, LANES: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    table = pointer_to(table, tl.int64)
    groups = tl.cdiv(n, SIDE)
    tiles = groups * (groups + 1) // 2
    tile, share = tl.program_id(0) % tiles, tl.program_id(0) // tiles  # the tiles share columns in L2
    # Pairing each group with the next half of the groups, round a circle, meets every pair once.
    top, side = tile % groups * SIDE, (tile % groups + tile // groups) % groups * SIDE
    lanes = tl.arange(0, LANES)
    places = tl.arange(0, 256 if SIDE > 8 else 64)
    totals = tl.zeros(places.shape, tl.float64)

    for first in range(start + share * chunk, stop, shares * chunk):
        column, end = tl.cast(first, tl.int64), tl.minimum(first + chunk, stop)
        segment = find_segment(table, segments, column)
        sums = (tl.zeros([LANES], WORK),) * (SIDE * SIDE)
        while column < end:
            count = (tl.minimum(tl.load(table + segment + 1), end) - column).to(tl.int32)
            top_rows = _rows(table, segments, n, segment, column, top, SIDE, STORED)
            side_rows = _rows(table, segments, n, segment, column, side, SIDE, STORED)
            origin_row = _rows(table, segments, n, segment, column, origin, 1, STORED)
            for done in range(0, count, STEPS * LANES):
                lefts, rights = (), ()
                for step in tl.static_range(STEPS):
                    offsets = done + step * LANES + lanes
                    left = _load(top_rows, offsets, offsets < count, WORK)
                    right = left if WHOLE else _load(side_rows, offsets, offsets < count, WORK)
                    if MOVED:
                        origin_values = _load(origin_row, offsets, offsets < count, WORK)[0]
                        left = _less_origin(left, origin_values, origin - top)
                        right = left if WHOLE else _less_origin(right, origin_values, origin - side)
                    lefts, rights = lefts + (left,), rights + (right,)  # noqa: RUF005
                for step in tl.static_range(STEPS):
                    sums = _add_pairs(sums, lefts[step], rights[step], WHOLE, PRODUCTS, SQUARED)
            column += count
            segment += 1
        gathered = tl.zeros(places.shape, WORK)
        for pair in tl.static_range(SIDE * SIDE):
            if _is_summed(pair // SIDE, pair % SIDE, WHOLE, PRODUCTS):
                gathered = tl.where(places == pair, tl.sum(sums[pair]), gathered)
        totals += gathered.to(tl.float64)

    i, j = top + places // SIDE, side + places % SIDE
    wanted = (places < SIDE * SIDE) & (i < n) & (j < n) & ((top != side) | (i <= j))
    own = pointer_to(out, tl.float64) + share.to(tl.int64) * n * n
    tl.store(own + i * n + j, totals, wanted)
    tl.store(own + j * n + i, totals, wanted)


def pair_sums(matrix: Matrix, block: Block, work: torch.dtype, term: PairTerm, origin: int | None) -> Tensor:
    n, width, wide = block.num_clients, block.stop - block.start, work == torch.float64
    whole = n <= (SIDE if wide else ONE_TILE_ROWS)
    side = n if whole else SIDE // (1 + wide)
    groups = -(-n // side)
    tiles = groups * (groups + 1) // 2
    lanes = 32 * WARPS if block.device.type == "cuda" else 512  # the interpreter's time goes by operations
    steps = STEPS if whole else STEPS // 2
    stride = lanes * steps
    shares = count_shares(
        block, SHARE_WEIGHT * WARPS * tiles, -(-width // (4 * stride)), 8 * n * n, matrix.scratch_bytes
    )
    chunks = shares * -(-width // (shares * lanes * MOST_TERMS))  # the same number for each share
    chunk = -(-width // (chunks * stride)) * stride
    sums = torch.empty(shares, n, n, dtype=torch.float64, device=block.device)
    values = origin or 0, chunk, shares, sums.data_ptr()
    products, squared = term == PairTerm.PRODUCT, term == PairTerm.SQUARED_GAP
    constants = TRITON_TYPES[work], products, squared, origin is not None, side, whole, lanes, steps
    launch(_pair_sums, tiles * shares, WARPS, block, values, constants)
    return sums.sum(0)
