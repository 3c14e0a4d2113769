"""One pass of a kernel over a matrix, and what follows when it meets values that are not finite."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops import backends
from dimkrum.ops.block import Block
from dimkrum.ops.columns.arguments import Terms
from dimkrum.ops.context import host_zeros, wait_for
from dimkrum.ops.matrix import Matrix, Vector

# Only float64 rows can pass this. Below it, no distance or product of two rows overflows.
MAX_SQUARED_NORM = 1e300

_MODULES = {
    "reference": "dimkrum.ops.columns.reference",
    "cpu": "dimkrum.ops.columns.cpu",
    "cuda": "dimkrum.ops.columns.cuda",
    "triton": "dimkrum.ops.triton.columns",
}


class NonFiniteRows(ValueError):
    """Some rows hold NaN or infinity, or float64 values so large that the result overflowed.

    Every rank of a group raises it with the same `rows`, which index the matrix that was passed.
    """

    def __init__(self, rows: Sequence[int]):
        super().__init__(rows)
        self.rows = list(rows)

    def __str__(self) -> str:
        return f"rows {self.rows} hold NaN or infinity, or have a norm above 1e150"


@cache
def kernels_for(backend: str, device: torch.device) -> ModuleType:
    return import_module(_MODULES[backends.choose(backend, device)])


def add_up(matrix: Matrix, shape: tuple[int, ...], kernel: Callable[[Block], Tensor]) -> np.ndarray:
    """The total, over all blocks and ranks, of the float64 sums that `kernel` returns."""
    total = None
    for block in matrix.blocks():
        sums = kernel(block)
        total = sums if total is None else total.add_(sums)
    if total is None:
        total = torch.zeros(shape, dtype=torch.float64, device=matrix.device)
    return matrix.shards.sum(total).cpu().numpy()


def non_finite_rows(matrix: Matrix, *, backend: str = "auto") -> list[int]:
    """The rows that hold NaN or infinity, or whose norm is above 1e150. It takes a pass of its own."""
    kernels, origin = kernels_for(backend, matrix.device), Terms.of(np.zeros(matrix.n), matrix.n)
    norms = add_up(matrix, (matrix.n,), lambda block: kernels.distances_to_sum(matrix, block, origin))
    return np.flatnonzero(~(norms < MAX_SQUARED_NORM)).tolist()


def require_finite(matrix: Matrix, backend: str) -> None:
    if rows := non_finite_rows(matrix, backend=backend):
        raise NonFiniteRows(rows)


def refuse_huge_rows(matrix: Matrix, squares: np.ndarray, backend: str = "auto") -> None:
    """Raise for the rows to blame if `squares` are not finite, or so large that their sum could overflow."""
    if not squares.max() < MAX_SQUARED_NORM:
        require_finite(matrix, backend)


def add_up_checked(matrix: Matrix, backend: str, kernel: Callable[[Block], Tensor]) -> np.ndarray:
    """`add_up` for one sum per row, which a value that is not finite spoils."""
    sums = add_up(matrix, (matrix.n,), kernel)
    refuse_huge_rows(matrix, sums, backend)
    return sums


def map_checked(
    matrix: Matrix,
    backend: str,
    kernel: Callable[[Block, Tensor, np.ndarray | None], None],
    *,
    check: bool,
    out: Vector | None = None,
    read: Matrix | None = None,
) -> Vector:
    """`map_columns` for a `kernel(block, out, alarm)` that sets `alarm` when a value is not finite.

    `out` is an `empty_vector`, and `read` is the part of `matrix` that the kernel needs, if not all of it.
    """
    read, out = read or matrix, matrix.empty_vector() if out is None else out
    if not check:
        return read.map_columns(kernel, out, None)
    with alarmed(matrix, backend) as alarm:
        return read.map_columns(kernel, out, alarm)


@contextmanager
def alarmed(matrix: Matrix, backend: str) -> Iterator[np.ndarray]:
    """An alarm for the kernels of one pass. If any rank's sounds, the rows to blame are raised."""
    alarm = host_zeros((1,), np.int32, matrix.device)
    try:
        yield alarm
    finally:  # after an error too, since the alarm must outlive the kernels
        wait_for(matrix.device)
    if matrix.shards.any(alarm.item()):
        require_finite(matrix, backend)
