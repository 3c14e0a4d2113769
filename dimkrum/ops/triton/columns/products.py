"""Each row's squared norm and its product with one row, in float64."""

import torch
import triton.language as tl
from torch import Tensor

from dimkrum.ops.block import Block
from dimkrum.ops.matrix import Matrix
from dimkrum.ops.triton.addressing import kernel, pointer_to
from dimkrum.ops.triton.columns.launch import count_shares, count_tiles, launch
from dimkrum.ops.triton.columns.tiles import in_segment, load_row, locate_tile

WIDTH = 512  # for one warp, so that each reduction follows 16 loads a thread


@kernel
def _products_with(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    direction: tl.int32, origin: tl.int32, tiles: tl.int64, sums: tl.int64,
    STORED: tl.constexpr, MOVED: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    table, offsets = pointer_to(table, tl.int64), tl.arange(0, WIDTH)
    own_sums = pointer_to(sums, tl.float64) + tl.program_id(0).to(tl.int64) * 2 * n
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        base, first, last = locate_tile(table, segments, start, stop, tl.cast(tile, tl.int64), WIDTH)
        for segment in range(first, last):
            inside, columns = in_segment(table, segment, base, offsets, WIDTH), base + offsets
            along = load_row(table, segments, n, segment, direction, columns, inside, STORED).to(tl.float64)
            if MOVED:
                zero = load_row(table, segments, n, segment, origin, columns, inside, STORED).to(tl.float64)
            for row in range(n):
                values = load_row(table, segments, n, segment, row, columns, inside, STORED).to(tl.float64)
                if MOVED:
                    values = tl.where((direction != row) & (origin != row), values - zero, values)
                # Only one thread adds to these addresses, so the order is fixed.
                tl.atomic_add(own_sums + row, tl.sum(values * values), sem="relaxed")
                tl.atomic_add(own_sums + n + row, tl.sum(values * along), sem="relaxed")


def products_with(matrix: Matrix, block: Block, direction: int, origin: int | None) -> Tensor:
    n, tiles = block.num_clients, count_tiles(block, WIDTH)
    shares = count_shares(block, 1, tiles, 16 * n, matrix.scratch_bytes)
    sums = torch.zeros(shares, 2, n, dtype=torch.float64, device=block.device)
    values = direction, origin or 0, tiles, sums.data_ptr()
    launch(_products_with, shares, 1, block, values, (origin is not None, WIDTH))
    return sums.sum(0)
