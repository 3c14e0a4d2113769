"""Where some rows differ most from another.

One pass finds the peak of each run of columns. The largest gaps lie in the runs with the highest peaks.
"""

import math

import numpy as np
import torch

from dimkrum.ops.columns.arguments import RUN_UNIT
from dimkrum.ops.columns.passes import kernels_for
from dimkrum.ops.columns.samples import sample_width, take_columns
from dimkrum.ops.matrix import Matrix


def largest_gaps(matrix: Matrix, count: int, *, backend: str = "auto") -> list[tuple[np.ndarray, np.ndarray]]:
    """For each row but the last, the columns and sizes of its `count` largest differences from the last.

    The largest comes first, and none is 0. Rows must be finite. Each rank searches its own slice.
    """
    matrix = matrix.at_home().unsharded()
    # At the square root, there are as many peaks to search as columns in the runs that are chosen.
    least_length = max(math.sqrt(matrix.d / count), matrix.d / sample_width(matrix), 1)
    run_length = math.ceil(least_length / RUN_UNIT) * RUN_UNIT
    peaks = torch.zeros(matrix.n - 1, -(-matrix.d // run_length), dtype=torch.float64, device=matrix.device)
    for block in matrix.blocks():
        kernels_for(backend, matrix.device).raise_peaks(matrix, block, run_length, peaks)
    return [
        _search(matrix.rows([row, matrix.n - 1]), np.sort(_top(own, count)), run_length, count, backend)
        for row, own in enumerate(peaks.cpu().numpy())
    ]


def _search(
    pair: Matrix, runs: np.ndarray, run_length: int, count: int, backend: str
) -> tuple[np.ndarray, np.ndarray]:
    columns, gaps = np.zeros(0, np.int64), np.zeros(0)
    at_once = max(sample_width(pair) // run_length, 1)
    for first in range(0, len(runs), at_once):
        wanted = (runs[first : first + at_once, None] * run_length + np.arange(run_length)).ravel()
        wanted = wanted[: wanted.searchsorted(pair.d)]
        with np.errstate(over="ignore"):
            found = np.abs(np.subtract(*take_columns(pair, wanted, backend=backend)))
        places = _top(found, count)
        columns, gaps = np.concatenate((columns, wanted[places])), np.concatenate((gaps, found[places]))
        kept = np.lexsort((columns, -gaps))[:count]
        columns, gaps = columns[kept], gaps[kept]
    return columns, np.minimum(gaps, np.finfo(np.float64).max)


def _top(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the largest values above 0, in any order. Of equal values, the earlier are taken."""
    least = np.partition(values, -count)[-count] if len(values) > count else 0
    above = np.flatnonzero(values > least)
    return np.concatenate((above, np.flatnonzero(values == least)[: count - len(above)])) if least else above
