"""Dim-Krum's check for updates that are far from the others in L2, which a top-K distance can miss."""

import numpy as np

from dimkrum import ops
from dimkrum.rules.neighbours import relative
from dimkrum.rules.suspects import FAR_IN_L2, MAX_STRENGTH, Suspect

# Radii, as multiples of the usual one. The first is an estimate, so it leaves room for the sample's error.
DOUBTFUL_RADIUS, MAX_RADIUS = 1.4, 2.0


def is_doubtful(sampled_squares: np.ndarray | None, selected: list[int]) -> bool:
    """Whether a selected client may be too far away, by `QueuedDistances.sampled_squares`, which it sorts."""
    if sampled_squares is None:
        return True
    sampled_squares.sort()
    last = len(selected) - 1
    radii = sampled_squares[:, last].tolist()
    ordered = sorted(radii)
    limit = DOUBTFUL_RADIUS**2 * ordered[last]
    # Strictly below, since a sample of zeros, or one that overflowed, says nothing.
    return not (ordered[-1] < limit or max(map(radii.__getitem__, selected)) < limit)


def too_far(matrix: ops.Matrix, size: int) -> dict[int, Suspect]:
    """The rows past `MAX_RADIUS`, which leaves at least `size`.

    A row's radius reaches its `size` nearest, itself included, so a minority cannot shorten its own.
    """
    squares = ops.squared_distances(matrix)
    squares.sort()
    radii = np.sqrt(squares[:, size - 1])
    strengths = relative(radii, size, MAX_STRENGTH * MAX_RADIUS) / MAX_RADIUS
    return {row: Suspect(FAR_IN_L2, own) for row, own in enumerate(strengths.tolist()) if own > 1}
