"""Multi-Metrics (Huang et al., 2023), as its authors' code has it."""

import math
from dataclasses import dataclass

import numpy as np

from dimkrum import ops
from dimkrum.options import check_number, share_of
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.offsets import cosines, model_products, usual_norm
from dimkrum.updates import Cohort

# Every client's features sum over such an update, which would drown what tells the others apart.
MAX_NORM_RATIO = 1000.0
PRECISION = 1e-6  # of the distances; a smaller relative spread is rounding
LEAST_ANGLE = 1e-14  # and so is a smaller cosine distance


@dataclass(eq=False)
class MultiMetrics(Rule):
    """The mean of the clients whose distances to the others are least, by a Mahalanobis norm of three kinds.

    It needs `global_weights`. The kinds compare whole models: squared cosine distance, L1 distance, and the
    gap between L2 norms. `result.scores` holds the squared Mahalanobis norms; lower is better. A client with
    over 1,000 times the median norm is compared with nobody, is left out, and gets the round's worst score.

    Attributes:
        keep: The share of the clients to average (p). At least one is.
    """

    name = "multi-metrics"
    holds_many_tables = True
    keep: float = 0.3

    def __post_init__(self) -> None:
        check_number("keep", self.keep, positive=True, most=1)

    @property
    def min_clients(self) -> int:
        return 4  # fewer cannot give three features a covariance of full rank

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        matrix = cohort.matrix
        products, norms = model_products(matrix, cohort.global_row("MultiMetrics"), cohort.whole_weights)
        rows = np.flatnonzero(norms <= MAX_NORM_RATIO * usual_norm(norms))
        products = products[np.ix_(rows, rows)]
        sizes, angles = np.sqrt(np.maximum(products.diagonal(), 0)), 1 - cosines(products)
        angles[angles < LEAST_ANGLE] = 0
        np.fill_diagonal(angles, 0)
        distances = (
            angles**2,
            ops.manhattan_distances(matrix.rows(rows.tolist())),
            np.abs(sizes - sizes[:, None]),
        )
        compared = _mahalanobis(np.array(distances).sum(2))

        count = max(math.floor(share_of(self.keep, matrix.n)), 1)
        selected = sorted(rows[compared.argsort(kind="stable")[:count]].tolist())
        scores = np.full(matrix.n, compared.max())
        scores[rows] = compared
        return Outcome(ops.mean(matrix, selected, check=False), selected, scores)


def _mahalanobis(features: np.ndarray) -> np.ndarray:
    """x' C^+ x for each column x, where C is the sample covariance. A feature that does not vary is dropped.

    The features' scales lie many orders apart, so they are standardised before C's rank is judged.
    """
    largest = features.max(1, keepdims=True)
    features = features / np.where(largest > 0, largest, 1)
    spreads = features.std(1, ddof=1, keepdims=True)
    features = features / np.where(spreads > PRECISION, spreads, np.inf)
    variances, axes = np.linalg.eigh(np.cov(features))
    real = variances > PRECISION**2
    return ((axes.T[real] @ features) ** 2 / variances[real, None]).sum(0)  # type: ignore[no-any-return]
