"""The largest gap between each row and the last, in each run of columns."""

import triton.language as tl
from torch import Tensor

from dimkrum.ops.block import Block
from dimkrum.ops.columns.arguments import RUN_UNIT
from dimkrum.ops.matrix import Matrix
from dimkrum.ops.triton.addressing import kernel, pointer_to
from dimkrum.ops.triton.columns.launch import count_tiles, launch
from dimkrum.ops.triton.columns.tiles import in_segment, load_row, locate_tile


@kernel
def _raise_peaks(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    run_length: tl.int64, runs: tl.int64, peaks: tl.int64,
    STORED: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    table, offsets = pointer_to(table, tl.int64), tl.arange(0, WIDTH)
    base, first, last = locate_tile(table, segments, start, stop, tl.program_id(0), WIDTH)
    own_peaks = pointer_to(peaks, tl.int64) + base // run_length  # floats above 0 are ordered like their bits
    for segment in range(first, last):
        inside, columns = in_segment(table, segment, base, offsets, WIDTH), base + offsets
        others = load_row(table, segments, n, segment, n - 1, columns, inside, STORED).to(tl.float64)
        for row in range(n - 1):
            values = load_row(table, segments, n, segment, row, columns, inside, STORED).to(tl.float64)
            peak = tl.max(tl.abs(values - others).to(tl.int64, bitcast=True))
            tl.atomic_max(own_peaks + row * runs, peak, sem="relaxed")


def raise_peaks(matrix: Matrix, block: Block, run_length: int, peaks: Tensor) -> None:
    values = run_length, peaks.shape[1], peaks.data_ptr()
    launch(_raise_peaks, count_tiles(block, RUN_UNIT), 1, block, values, (RUN_UNIT,))
