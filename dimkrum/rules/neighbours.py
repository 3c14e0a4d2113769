"""Neighbourhoods in an (n, n) matrix of distances. Ties go to the lower row, which is the smaller id."""

import math
from collections.abc import Iterator
from statistics import median

import numpy as np

SORTED_VALUES = 2**16


def majority(n: int) -> int:
    """The size of the paper's neighbourhood, ceil((n + 1) / 2), which counts the client itself."""
    return n // 2 + 1


def few_rows(count: int, width: int) -> Iterator[slice]:
    """Slices of `count` rows to copy and sort in turn. A copy of all takes 512 MiB for the most clients."""
    height = max(SORTED_VALUES // width, 1)
    return (slice(first, first + height) for first in range(0, count, height))


def distance_sums(distances: np.ndarray, size: int) -> np.ndarray:
    """Eq. 5: each client's distance to its `size` nearest, itself included."""
    if distances.size > SORTED_VALUES:
        return np.concatenate([distance_sums(distances[rows], size) for rows in few_rows(*distances.shape)])
    ordered = distances.copy()
    ordered.sort()
    return np.add.reduce(ordered[:, :size], 1)  # type: ignore[no-any-return]


def neighbourhood(distances: np.ndarray, row: int, size: int) -> list[int]:
    """`row` and its nearest others, `size` in all, in ascending order."""
    nearest: list[int] = distances[row].argsort(kind="stable")[:size].tolist()
    if row not in nearest:  # identical clients took its place
        nearest[-1] = row
    return sorted(nearest)


def relative(values: np.ndarray, size: int, most: float) -> np.ndarray:
    """`values` over the usual one, up to `most`.

    The usual one is the largest among the best `size`, which a minority cannot raise past an honest client's.
    """
    usual = float(np.sort(values)[size - 1])
    if usual == 0:
        return np.where(values > 0, most, 1.0)
    return np.minimum(values, most * usual) / usual  # type: ignore[no-any-return]


def deviations(ratios: np.ndarray, least_spread: float) -> np.ndarray:
    """By how many standard deviations each of the `relative` values exceeds their median.

    The spread is that of the better half, which clients that stand out cannot widen. It is at least
    `least_spread`, since a few clients often agree more by chance.
    """
    ordered = sorted(ratios.tolist())
    middle = median(ordered)
    shortfall = middle - median(ordered[: max(len(ordered) // 2, 1)])
    return (ratios - middle) / math.hypot(1.48 * shortfall, least_spread)  # 1.48 MAD estimates sigma
