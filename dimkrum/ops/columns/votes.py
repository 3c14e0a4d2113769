"""Means that stand only in the columns where enough signs agree.

A column's margin is the absolute sum of the signs of its values less the `origin`, which is a matrix of one
row, or None for zero. A value that equals the origin abstains. `NonFiniteRows` names the origin as row n.
"""

from dimkrum.ops.columns.arguments import Vote
from dimkrum.ops.columns.order import check_trim
from dimkrum.ops.columns.passes import kernels_for, map_checked
from dimkrum.ops.matrix import Matrix, Vector


def trimmed_mean_or_origin(
    matrix: Matrix, trim: int, margin: int, origin: Matrix | None = None, *, backend: str = "auto"
) -> Vector:
    """The `trimmed_mean` where the margin is at least `margin`, and the origin elsewhere."""
    check_trim(trim, matrix.n)
    return _voted_mean(matrix, origin, Vote(int(margin), int(trim), False, origin is not None), backend)


def mean_or_reverse(
    matrix: Matrix, margin: int, origin: Matrix | None = None, *, backend: str = "auto"
) -> Vector:
    """The mean where the margin is at least `margin`, and its mirror image in the origin elsewhere."""
    return _voted_mean(matrix, origin, Vote(int(margin), 0, True, origin is not None), backend)


def _voted_mean(matrix: Matrix, origin: Matrix | None, vote: Vote, backend: str) -> Vector:
    kernels, rows = (
        kernels_for(backend, matrix.device),
        matrix if origin is None else matrix.with_rows(origin),
    )
    return map_checked(
        rows, backend, lambda block, out, alarm: kernels.voted_mean(rows, block, vote, out, alarm), check=True
    )
