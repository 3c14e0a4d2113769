"""RFA, the geometric median (Pillutla et al., 2019), and CRFL (Xie et al., 2021), which builds on it."""

from dataclasses import dataclass

import numpy as np

from dimkrum import ops
from dimkrum.options import check_flag, check_number, check_whole
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.neighbours import distance_sums, majority
from dimkrum.rules.offsets import distances_to_sum
from dimkrum.updates import Cohort

MAX_ITERATIONS = 1000
TOLERANCE = 1e-6
# A product derived from distances is off by 1e-6 of the longest one's square. Past this ratio of the
# longest to the typical distance, that would show beside the short ones.
MAX_SPREAD = 30
NOISE_SHARE = 0.1
"""The norm of CRFL's default noise, over the median client's distance from the aggregate."""


@dataclass(eq=False)
class RFA(Rule):
    """The point with the least summed L2 distance to the clients, by smoothed Weiszfeld iteration.

    Every iterate is a weighted mean of the clients, so the iteration runs on their n weights, which
    `result.scores` holds, and the updates are read twice however long it takes.

    Attributes:
        iterations: By default, run until the weights settle. A number gives the published procedure:
            at most that many steps from the mean, which one huge update can still drag far away.
        smoothing: Distances below this count as this.
    """

    name = "rfa"
    holds_many_tables = True
    iterations: int | None = None
    smoothing: float = 1e-5

    def __post_init__(self) -> None:
        check_whole("iterations", self.iterations, 1, optional=True)
        check_number("smoothing", self.smoothing, positive=True)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        shares, _ = self._solve(cohort.matrix)
        return Outcome(ops.weighted_sum(cohort.matrix, shares, check=False), None, shares)

    def _solve(self, matrix: ops.Matrix) -> tuple[np.ndarray, np.ndarray]:
        """Each client's weight in the geometric median, and its distance from it."""
        n, squared = matrix.n, ops.squared_distances(matrix)
        ops.refuse_huge_rows(matrix, squared)
        reach = distance_sums(np.sqrt(squared), majority(n)) / majority(n)
        products = _products_about(matrix, squared, int(reach.argmin()), reach.min())
        shares = np.full(n, 1 / n) if self.iterations else self._inverse_shares(reach)
        distances = distances_to_sum(products, shares)
        for _ in range(self.iterations or MAX_ITERATIONS):
            last_shares, last_total = shares, distances.sum()
            shares = self._inverse_shares(distances)
            distances = distances_to_sum(products, shares)
            if self.iterations:
                settled = abs(last_total - distances.sum()) <= TOLERANCE * distances.sum()
            else:  # the total would hide any progress behind one huge update
                settled = (abs(shares - last_shares) <= TOLERANCE * shares).all()
            if settled:
                break
        return shares, distances

    def _inverse_shares(self, distances: np.ndarray) -> np.ndarray:
        weights = 1 / np.maximum(distances, self.smoothing)
        return weights / weights.sum()


def _products_about(matrix: ops.Matrix, squared: np.ndarray, centre: int, typical: float) -> np.ndarray:
    """The inner products of x_i - x_centre, in which nothing cancels if that client is a central one."""
    if squared.max() <= (MAX_SPREAD * typical) ** 2:
        return (squared[centre] + squared[centre, :, None] - squared) / 2
    products = ops.inner_products(matrix, centre)
    products[centre] = products[:, centre] = 0
    return products


@dataclass(eq=False)
class CRFL(RFA):
    """RFA, then the whole new model is projected onto a ball that grows each round, and gets noise.

    Both steps spare the buffers and the final round. The Dim-Krum paper's setting is
    `CRFL(radius=2, noise=0.01, noise_first=True)`.

    Attributes:
        radius: The ball's radius in round t, counted from 1, is `radius + radius_growth * t`. It must fit
            the norm of your trained model, so by default there is no ball.
        noise: The noise's standard deviation. By default, the noise's norm is a tenth of the median
            client's distance from the aggregate, whatever the model's scale.
        noise_first: Add the noise before projecting, as the Dim-Krum paper's appendix does.
        seed: Makes the noise repeat.
    """

    name = "crfl"
    radius: float | None = None
    radius_growth: float = 0.05
    noise: float | None = None
    noise_first: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radius is not None:
            check_number("radius", self.radius, positive=True)
        check_number("radius_growth", self.radius_growth)
        if self.noise is not None:
            check_number("noise", self.noise)
        check_flag("noise_first", self.noise_first)
        check_whole("seed", self.seed, optional=True)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        matrix, start = cohort.matrix, cohort.global_row("CRFL")
        if round_.final:
            return super().aggregate(cohort, round_)
        shares, distances = self._solve(matrix)
        noise = round_.noise(cohort, self._noise_scale(matrix, distances))
        if self.radius is None:
            return Outcome(ops.weighted_sum(matrix, shares, noise=noise, check=False), None, shares)
        before, after = (noise, None) if self.noise_first else (None, noise)
        offset = 0 if cohort.whole_weights else 1
        model = ops.weighted_sum(matrix.with_rows(start), [*shares, offset], noise=before)

        norm = ops.squared_norms(matrix.of_vectors(model))[0] ** 0.5
        if norm > (radius := self.radius + self.radius_growth * round_.number):
            for flat in model:
                flat.mul_(radius / norm)
        vector = ops.weighted_sum(
            matrix.of_vectors(model).with_rows(start), [1, -offset], noise=after, check=False
        )
        return Outcome(vector, None, shares)

    def _noise_scale(self, matrix: ops.Matrix, distances: np.ndarray) -> float:
        if self.noise is not None:
            return self.noise
        return NOISE_SHARE * float(np.median(distances)) / max(1, matrix.total_d) ** 0.5
