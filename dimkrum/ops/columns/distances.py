"""Distances and inner products, as finite float64 arrays on the host.

Distances come from differences, never from norms and products, so nothing cancels. The same input gives
the same bits whatever the number of threads, and equal rows give equal entries.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike

from dimkrum.ops.columns.arguments import PairTerm, Terms
from dimkrum.ops.columns.passes import add_up, add_up_checked, kernels_for, refuse_huge_rows, require_finite
from dimkrum.ops.matrix import Matrix

# A mean square above this has lost less than 2**-26 of itself to float32's underflow.
MIN_MEAN_SQUARE = 2.0**-100


def squared_distances(matrix: Matrix, *, backend: str = "auto") -> np.ndarray:
    """(n, n): the squared distance between each pair of rows, within a relative 1e-6."""
    if matrix.n == 1:
        require_finite(matrix, backend)
    sums = _pair_sums(matrix, backend, matrix.work_dtype)
    doubtful = _out_of_range(matrix, sums, backend)
    np.fill_diagonal(doubtful, False)
    if doubtful.any():
        rows = np.flatnonzero(doubtful.any(0))
        exact = _pair_sums(matrix.rows(rows.tolist()), backend, torch.float64)
        for row, own in zip(rows, exact, strict=True):  # all at once would take a third table
            sums[row, doubtful[row]] = own[doubtful[row, rows]]
    return sums


def manhattan_distances(matrix: Matrix, *, backend: str = "auto") -> np.ndarray:
    """(n, n): the L1 distance between each pair of rows, within a relative 1e-6."""
    sums = _pair_sums(matrix, backend, matrix.work_dtype, term=PairTerm.GAP)
    if matrix.n > 1 and np.isfinite(sums).all():
        return sums
    require_finite(matrix, backend)
    return _pair_sums(matrix, backend, torch.float64, term=PairTerm.GAP)


def inner_products(matrix: Matrix, origin: int | None = None, *, backend: str = "auto") -> np.ndarray:
    """(n, n): the product of each pair of rows, within 1e-6 times the product of their norms.

    Row `origin`, if given, is first subtracted from every other row.
    """
    if origin is not None:
        origin = range(matrix.n)[origin]
    sums = _pair_sums(matrix, backend, matrix.work_dtype, term=PairTerm.PRODUCT, origin=origin)
    if _out_of_range(matrix, sums.diagonal(), backend).any():
        return _pair_sums(matrix, backend, torch.float64, term=PairTerm.PRODUCT, origin=origin)
    return sums


def products_with(
    matrix: Matrix, direction: int, origin: int | None = None, *, backend: str = "auto"
) -> np.ndarray:
    """(2, n): each row's squared norm, and its product with row `direction`, in one float64 pass.

    Row `origin`, if given, is first subtracted from all rows but those two, which may be the same.
    """
    kernels, rows = kernels_for(backend, matrix.device), range(matrix.n)
    direction, origin = rows[direction], None if origin is None else rows[origin]
    sums = add_up(
        matrix, (2, matrix.n), lambda block: kernels.products_with(matrix, block, direction, origin)
    )
    refuse_huge_rows(matrix, sums[0], backend)
    return sums


def squared_distances_to(matrix: Matrix, weights: ArrayLike, *, backend: str = "auto") -> np.ndarray:
    """(n,): the squared distance from each row to the rows' weighted sum, in one float64 pass."""
    kernels, terms = kernels_for(backend, matrix.device), Terms.of(np.asarray(weights, np.float64), matrix.n)
    return add_up_checked(matrix, backend, lambda block: kernels.distances_to_sum(matrix, block, terms))


def squared_norms(matrix: Matrix, *, backend: str = "auto") -> np.ndarray:
    """(n,): the squared norm of each row, in one float64 pass."""
    return squared_distances_to(matrix, np.zeros(matrix.n), backend=backend)


def _pair_sums(
    matrix: Matrix,
    backend: str,
    work: torch.dtype,
    term: PairTerm = PairTerm.SQUARED_GAP,
    origin: int | None = None,
) -> np.ndarray:
    kernels, shape = kernels_for(backend, matrix.device), (matrix.n, matrix.n)
    return add_up(matrix, shape, lambda block: kernels.pair_sums(matrix, block, work, term, origin))


def _out_of_range(matrix: Matrix, squares: np.ndarray, backend: str) -> np.ndarray:
    """Which sums of squares may have left float32's range. Raises if float64 would not mend them."""
    finite = np.isfinite(squares)
    if not finite.all():
        require_finite(matrix, backend)
    if matrix.work_dtype == torch.float64:
        return ~finite
    return ~finite | (squares < matrix.total_d * MIN_MEAN_SQUARE)
