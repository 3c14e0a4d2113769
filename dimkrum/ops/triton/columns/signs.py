"""The vote of each column's signs, and the means and tallies that depend on it."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from dimkrum.ops.block import Block, upload
from dimkrum.ops.columns.arguments import Brackets, Vote, Window
from dimkrum.ops.matrix import Matrix
from dimkrum.ops.triton.addressing import TRITON_TYPES, address_of, kernel, pointer_to
from dimkrum.ops.triton.columns.launch import count_tiles, launch
from dimkrum.ops.triton.columns.order import window_mean
from dimkrum.ops.triton.columns.tiles import in_segment, load_row, locate_tile, sound_alarm, store_results

VOTE_WIDTH, WARPS = 512, 4
TALLY_WIDTH = 2048  # wider, since all tiles add to the same few counts outside a bracket


@triton.jit
def _sign_about(values, origin):
    return (values > origin).to(tl.int32) - (values < origin).to(tl.int32)


@triton.jit
def _poll(
    table, segments, n, segment, columns, inside, alarm, STORED: tl.constexpr, HAS_ORIGIN: tl.constexpr
):
    """The origin, the voters' sum of signs, and their mean, which the compiler drops if it is not used."""
    voters = n - 1 if HAS_ORIGIN else n
    origin = load_row(table, segments, n, segment, n - 1, columns, inside & HAS_ORIGIN, STORED)
    votes, mean = tl.zeros(columns.shape, tl.int32), tl.zeros(columns.shape, tl.float64)
    zeros, share = origin * 0, 1 / voters.to(tl.float64)
    for row in range(voters):
        values = load_row(table, segments, n, segment, row, columns, inside, STORED)
        votes += _sign_about(values, origin)
        mean += share * values.to(tl.float64)
        zeros += values * 0  # NaN unless the value is finite
    sound_alarm(alarm, zeros, inside)
    return origin, votes, mean


@kernel
def _voted_mean(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    margin: tl.int64, out: tl.int64, alarm: tl.int64,
    STORED: tl.constexpr, HAS_ORIGIN: tl.constexpr, REVERSES: tl.constexpr, TRIMMED: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    table, offsets = pointer_to(table, tl.int64), tl.arange(0, WIDTH)
    base, first, last = locate_tile(table, segments, start, stop, tl.program_id(0), WIDTH)
    results = pointer_to(out, STORED) + (base - start) + offsets
    for segment in range(first, last):
        inside = in_segment(table, segment, base, offsets, WIDTH)
        origin, votes, mean = _poll(
            table, segments, n, segment, base + offsets, inside, alarm, STORED, HAS_ORIGIN
        )
        stands, outvoted = tl.abs(votes) >= margin, origin.to(tl.float64)
        if REVERSES:
            outvoted += outvoted - mean
        if TRIMMED:
            store_results(results, outvoted, inside & ~stands)
        else:
            store_results(results, tl.where(stands, mean, outvoted), inside)


@kernel
def _tally_signs(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    brackets: tl.int64, num_bins: tl.int32, counts: tl.int64, alarm: tl.int64,
    STORED: tl.constexpr, WORK: tl.constexpr, KEY: tl.constexpr, HAS_ORIGIN: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    table, offsets = pointer_to(table, tl.int64), tl.arange(0, WIDTH)
    base, first, last = locate_tile(table, segments, start, stop, tl.program_id(0), WIDTH)
    for segment in range(first, last):
        inside, columns = in_segment(table, segment, base, offsets, WIDTH), base + offsets
        origin, votes, _ = _poll(table, segments, n, segment, columns, inside, alarm, STORED, HAS_ORIGIN)
        majority = _sign_about(votes, 0)
        for row in range(n - 1 if HAS_ORIGIN else n):
            values = load_row(table, segments, n, segment, row, columns, inside, STORED)  # from the cache
            agrees = _sign_about(values, origin) == majority
            keys = tl.abs(values.to(WORK) - origin.to(WORK)).to(KEY, bitcast=True)
            own = pointer_to(brackets, tl.int64) + 3 * row
            low, high, shift = tl.load(own).to(KEY), tl.load(own + 1).to(KEY), tl.load(own + 2).to(KEY)
            slots = pointer_to(counts, tl.int64) + tl.cast(row, tl.int64) * 2 * (num_bins + 2)
            below, above = inside & (keys < low), inside & (keys > high)
            _count_together(slots, below, agrees)
            _count_together(slots + 2 * (num_bins + 1), above, agrees)
            places = 2 * (1 + (keys - low >> shift)) + agrees.to(KEY)
            tl.atomic_add(slots + places, 1, inside & ~below & ~above, sem="relaxed")


@triton.jit
def _count_together(slots, members, agrees):
    tl.atomic_add(slots, tl.sum((members & ~agrees).to(tl.int32)).to(tl.int64), sem="relaxed")
    tl.atomic_add(slots + 1, tl.sum((members & agrees).to(tl.int32)).to(tl.int64), sem="relaxed")


def voted_mean(matrix: Matrix, block: Block, vote: Vote, out: Tensor, alarm: np.ndarray | None) -> None:
    """A trimmed mean takes a pass of its own, which the vote then overwrites where it is lost."""
    if vote.trim:
        assert not vote.reverses
        n = block.num_clients - vote.has_origin
        voters = Block(block.starts, block.pointers[:, :n], block.dtype, block.device)
        window_mean(matrix, voters, Window(vote.trim, n - 2 * vote.trim), out, None)
    values = vote.margin, out.data_ptr(), address_of(alarm)
    constants = vote.has_origin, vote.reverses, vote.trim > 0, VOTE_WIDTH
    launch(_voted_mean, count_tiles(block, VOTE_WIDTH), WARPS, block, values, constants)


def tally_signs(
    matrix: Matrix,
    block: Block,
    has_origin: bool,
    brackets: Brackets,
    counts: Tensor,
    alarm: np.ndarray | None,
) -> None:
    table = upload(np.stack(brackets[:3], 1), block.device)
    values = table.data_ptr(), brackets.num_bins, counts.data_ptr(), address_of(alarm)
    key = tl.int64 if matrix.work_dtype.itemsize == 8 else tl.int32
    constants = TRITON_TYPES[matrix.work_dtype], key, has_origin, TALLY_WIDTH
    launch(_tally_signs, count_tiles(block, TALLY_WIDTH), WARPS, block, values, constants)
