"""AlignIns (Xu et al., 2025)."""

import math
from dataclasses import dataclass
from statistics import median, median_low

import numpy as np

from dimkrum import ops
from dimkrum.options import check_number, share_of
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.offsets import Offsets, clip_factors, usual_norm
from dimkrum.updates import Cohort

# The scores ignore size, so the few clients that are kept may all be huge ones.
MAX_LIMIT = 10.0
# Two equal groups lie at exactly one standard deviation, and rounding must not decide their fate.
ROUNDING = 1e-9


@dataclass(eq=False)
class AlignIns(Rule):
    """The clipped mean of the clients whose direction and signs are usual. It needs `global_weights`.

    They are clipped to the lower median of their norms, or to ten times the median of all if that is less. If
    nobody is kept, the model stays as it is. `result.scores` holds the larger of a client's two deviations.

    Attributes:
        rho: The share of a client's values, the largest, whose signs are compared with the majority's.
        sign_cutoff: A client is kept if the share of those that agree is less than this many standard
            deviations from the median (lambda_s),
        cosine_cutoff: and likewise its cosine with the global weights (lambda_c).
    """

    name = "alignins"
    rho: float = 0.3
    sign_cutoff: float = 1.0
    cosine_cutoff: float = 1.0

    def __post_init__(self) -> None:
        check_number("rho", self.rho, positive=True, most=1)
        check_number("sign_cutoff", self.sign_cutoff, positive=True)
        check_number("cosine_cutoff", self.cosine_cutoff, positive=True)

    @property
    def min_clients(self) -> int:
        return 3

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        matrix, n, model = cohort.matrix, cohort.matrix.n, cohort.global_row("AlignIns")
        origin = model if cohort.whole_weights else None
        squares, products = ops.products_with(matrix.with_rows(model), n, None if origin is None else n)[
            :, :n
        ]
        norms = np.sqrt(squares)
        # The model's norm would scale every cosine alike, which changes no deviation.
        direction = _deviations(np.divide(products, norms, out=np.zeros(n), where=norms > 0))
        k = max(math.floor(share_of(self.rho, matrix.total_d)), 1)
        signs = _deviations(ops.sign_agreement(matrix, k, origin))
        excess = np.maximum(signs / self.sign_cutoff, direction / self.cosine_cutoff)
        selected, weights = np.flatnonzero(excess < 1 - ROUNDING).tolist(), np.zeros(n)
        if selected:
            limit = min(median_low(norms[selected].tolist()), MAX_LIMIT * usual_norm(norms))
            weights[selected] = clip_factors(norms[selected], limit) / len(selected)
        return Outcome(Offsets(matrix, origin).sum(weights), selected, np.maximum(signs, direction))


def _deviations(values: np.ndarray) -> np.ndarray:
    """Each value's distance from the median, in population standard deviations; 0 if all are equal."""
    gaps = values - median(values.tolist())
    if (widest := np.abs(gaps).max()) <= ROUNDING * np.abs(values).max():
        return np.zeros(len(values))
    gaps /= widest  # so that no square leaves float64's range
    return np.abs(gaps) / gaps.std()  # type: ignore[no-any-return]
