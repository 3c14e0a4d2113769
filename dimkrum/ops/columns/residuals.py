"""The two passes of ResidualBase (Fu et al., 2019), in float64.

Both fit a repeated-median line to each sorted column, and give each value a confidence from 0 to 1 by
its residual. Equal values are ranked by row. A column costs about n sorts of n values.
"""

import numpy as np
from numpy.typing import ArrayLike

from dimkrum.ops.columns.arguments import Cutoffs
from dimkrum.ops.columns.passes import add_up_checked, kernels_for, map_checked
from dimkrum.ops.matrix import Matrix, Vector


def residual_confidence(matrix: Matrix, cutoffs: Cutoffs, *, backend: str = "auto") -> np.ndarray:
    """(n,): each row's confidence times the confidences' sample standard deviation, summed over columns."""
    _check_rows(matrix)
    kernels = kernels_for(backend, matrix.device)
    return add_up_checked(matrix, backend, lambda block: kernels.residual_confidence(matrix, block, cutoffs))


def corrected_sum(
    matrix: Matrix, weights: ArrayLike, cutoffs: Cutoffs, *, check: bool = True, backend: str = "auto"
) -> Vector:
    """The weighted sum of the rows, once each value with too little confidence is replaced by its fit."""
    _check_rows(matrix)
    kernels, factors = kernels_for(backend, matrix.device), np.array(weights, np.float64).reshape(matrix.n)
    return map_checked(
        matrix,
        backend,
        lambda block, out, alarm: kernels.corrected_sum(matrix, block, factors, cutoffs, out, alarm),
        check=check,
    )


def _check_rows(matrix: Matrix) -> None:
    if matrix.n < 3:
        raise ValueError(f"a line's residuals need at least 3 rows; got {matrix.n}")
