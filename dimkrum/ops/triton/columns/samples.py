"""Some columns of every row, copied to float64."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from dimkrum.ops.block import Block, upload
from dimkrum.ops.matrix import Matrix
from dimkrum.ops.triton.addressing import find_segment, kernel, origin_of, pointer_to
from dimkrum.ops.triton.columns.launch import launch
from dimkrum.ops.triton.columns.tiles import widen

WIDTH, WARPS = 256, 4


@kernel
def _take_columns(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    wanted: tl.int64, count: tl.int64, out: tl.int64,
    STORED: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    table, program = pointer_to(table, tl.int64), tl.program_id(0).to(tl.int64)
    row, places = program % n, program // n * WIDTH + tl.arange(0, WIDTH)
    columns = tl.load(pointer_to(wanted, tl.int64) + tl.minimum(places, count - 1))
    values = tl.load(
        origin_of(table, segments, n, find_segment(table, segments, columns), row, STORED) + columns
    )
    tl.store(pointer_to(out, tl.float64) + row * count + places, widen(values).to(tl.float64), places < count)


def take_columns(matrix: Matrix, block: Block, columns: np.ndarray) -> Tensor:
    n, count, wanted = block.num_clients, len(columns), upload(columns, block.device)
    out = torch.empty(n, count, dtype=torch.float64, device=block.device)
    launch(
        _take_columns,
        n * -(-count // WIDTH),
        WARPS,
        block,
        (wanted.data_ptr(), count, out.data_ptr()),
        (WIDTH,),
    )
    return out
