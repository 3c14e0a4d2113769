"""A few columns of every row, read without a pass over the others."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from dimkrum.ops.columns.passes import kernels_for
from dimkrum.ops.matrix import Matrix

SAMPLE_COPIES = 4  # float64 arrays of a sample's size that its user may hold at once


def take_columns(matrix: Matrix, columns: ArrayLike, *, backend: str = "auto") -> np.ndarray:
    """(n, columns) float64: the values in these ascending columns of the whole model, on every rank.

    They are not checked. `sample_width` columns fit the memory budget.
    """
    wanted = np.ascontiguousarray(columns, np.int64)
    if wanted.ndim != 1 or (np.diff(wanted, prepend=0, append=matrix.total_d - 1) < 0).any():
        raise ValueError(f"columns must ascend, from 0 to {matrix.total_d - 1}; got {wanted}")
    if matrix.device != matrix.home:
        matrix, backend = matrix.at_home(), "reference" if backend == "reference" else "auto"
    kernels = kernels_for(backend, matrix.device)
    pieces = []
    for block in matrix.blocks():
        first, last = wanted.searchsorted((block.start, block.stop))
        if first < last:
            pieces.append((first, last, kernels.take_columns(matrix, block, wanted[first:last])))
    if len(pieces) == 1 and pieces[0][2].shape[1] == len(wanted):
        values = pieces[0][2]
    else:
        values = torch.zeros(matrix.n, len(wanted), dtype=torch.float64, device=matrix.device)
        for first, last, piece in pieces:
            values[:, first:last] = piece
    return matrix.shards.sum(values).cpu().numpy()


def sample_width(matrix: Matrix) -> int:
    """How many columns to take at once."""
    return max(matrix.scratch_bytes // (8 * SAMPLE_COPIES * matrix.n), 1)
