"""Rules that look along the direction in which the clients differ most: DnC and CAF.

That direction is a combination of the clients, so it is found from their (n, n) squared distances.
"""

from dataclasses import dataclass

import numpy as np
import torch

from dimkrum import ops
from dimkrum.ops.columns.samples import sample_width
from dimkrum.options import check_whole
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.offsets import Offsets
from dimkrum.updates import Cohort


@dataclass(eq=False)
class _Spectral(Rule):
    holds_many_tables = True
    f: int = 1

    def __post_init__(self) -> None:
        check_whole("f", self.f)

    @property
    def min_clients(self) -> int:
        return 2 * self.f + 1


@dataclass(eq=False)
class DnC(_Spectral):
    """The mean without the `f` outliers of a random sample of columns (Shejwalkar and Houmansadr, 2021).

    They lie farthest along the sample's direction of most variance. It can miss a change to a few weights,
    however large: put `NormClipping` or `ARC` before it. `result.scores` holds each client's largest squared
    projection; lower is better.

    Attributes:
        columns: The size of a sample (b).
        iterations: Samples per round, each of which removes `f` clients. If nobody is left, the model
            stays as it is.
        seed: Makes the samples repeat.
    """

    name = "dnc"
    columns: int = 10_000
    iterations: int = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("columns", self.columns, 1)
        check_whole("iterations", self.iterations, 1)
        check_whole("seed", self.seed, optional=True)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        matrix, n = cohort.matrix, cohort.matrix.n
        origin = cohort.origin("DnC") if self.iterations * self.f >= n else None  # in case nobody is left
        generator = np.random.default_rng(round_.seed(cohort, "columns"))
        kept, scores = np.ones(n, bool), np.zeros(n)
        for _ in range(self.iterations):
            columns = generator.choice(
                matrix.total_d, min(self.columns, matrix.total_d), replace=False, shuffle=False
            )
            _, projections = top_direction(_sampled_distances(matrix, np.sort(columns)), np.full(n, 1 / n))
            kept[projections.argsort(kind="stable")[n - self.f :]] = False
            scores = np.maximum(scores, projections)
        # No pass has seen most columns yet, so this one also reads the rows that it leaves out.
        if left_out := np.flatnonzero(~kept).tolist():
            ops.squared_norms(matrix.rows(left_out))
        selected = np.flatnonzero(kept).tolist()
        vector = (
            ops.mean(matrix, selected) if selected else Offsets(matrix, origin).sum(np.zeros(n), check=True)
        )
        return Outcome(vector, selected, scores)


@dataclass(eq=False)
class CAF(_Spectral):
    """A mean that weights clients down along the direction of most variance (Allouah et al., 2025).

    That is repeated until the weight of 2f clients is gone, and the weights with the least such variance are
    used. `result.scores` holds them; they sum to 1.
    """

    name = "caf"

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        squared, n = ops.squared_distances(cohort.matrix), cohort.matrix.n
        ops.refuse_huge_rows(cohort.matrix, squared)
        weights, best, least = np.ones(n), np.full(n, 1 / n), np.inf
        while weights.sum() > n - 2 * self.f:
            # A client without weight must not set the scale, or one huge update would stall the filter.
            rows, shares = weights.nonzero()[0], weights / weights.sum()
            variance, projections = top_direction(squared[np.ix_(rows, rows)], shares[rows])
            if variance < least:
                best, least = shares, variance
            if not projections.any():
                break
            weights[rows] *= 1 - projections / projections.max()
        return Outcome(ops.weighted_sum(cohort.matrix, best, check=False), best.nonzero()[0].tolist(), best)


def top_direction(squared: np.ndarray, shares: np.ndarray) -> tuple[float, np.ndarray]:
    """The largest variance of the weighted points in any direction, and their squared projections on it."""
    if (scale := squared.max()) == 0:
        return 0.0, np.zeros(len(shares))
    # In torch, which shares the kernels' threads. NumPy's would spin through the next pass, and slow it.
    gaps, weights = torch.from_numpy(squared / scale), torch.from_numpy(shares)
    reach, roots = gaps @ weights, weights.sqrt()
    products = (reach + reach[:, None] - gaps - weights @ reach) / 2  # about the weighted mean
    variances, axes = torch.linalg.eigh(roots * products * roots[:, None])
    if (variance := variances[-1].item()) <= 0:
        return 0.0, np.zeros(len(shares))
    return scale * variance, (products @ (roots * axes[:, -1])).numpy() ** 2 / variance * scale


def _sampled_distances(matrix: ops.Matrix, columns: np.ndarray) -> np.ndarray:
    total, width = np.zeros((matrix.n, matrix.n)), sample_width(matrix)
    for start in range(0, len(columns), width):
        values = torch.from_numpy(ops.take_columns(matrix, columns[start : start + width]))
        squared = ops.squared_distances(ops.Matrix.from_stacked(values).using(max_memory=matrix.max_memory))
        ops.refuse_huge_rows(matrix, squared)
        total += squared
    return total
