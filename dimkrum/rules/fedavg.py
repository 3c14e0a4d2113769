"""FedAvg (McMahan et al., 2017), the undefended baseline."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from torch import Tensor

from dimkrum import ops
from dimkrum.options import check_number
from dimkrum.rules.base import Outcome, Round, Rule, Unfit
from dimkrum.updates import Cohort, TooFewClientsError


@dataclass(eq=False)
class FedAvg(Rule):
    """The mean of all clients, weighted by `num_examples` if the call gives them.

    A client whose count is negative, not finite or not a number is dropped. One with a count of 0 is
    neither read nor selected.

    Attributes:
        max_examples: Also drop a client that claims more than this.
    """

    name = "fedavg"
    max_examples: float | None = None

    def __post_init__(self) -> None:
        if self.max_examples is not None:
            check_number("max_examples", self.max_examples, positive=True)

    def shares(self, cohort: Cohort) -> np.ndarray:
        if cohort.num_examples is None:
            return np.full(len(cohort.ids), 1 / len(cohort.ids))
        counts = np.array([_as_float(cohort.num_examples[id_]) for id_ in cohort.ids])
        possible = np.isfinite(counts) & (counts >= 0) & (counts <= (self.max_examples or math.inf))
        if not possible.all():
            raise Unfit(
                {
                    cohort.ids[row]: f"claims an impossible num_examples ({counts[row]:g})"
                    for row in np.flatnonzero(~possible)
                }
            )
        if not counts.any():
            raise TooFewClientsError("num_examples is zero for every valid client", cohort.rejected)
        counts /= counts.max()  # their sum could overflow
        return counts / counts.sum()

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        shares = self.shares(cohort)
        return Outcome(ops.weighted_sum(cohort.matrix, shares), shares.nonzero()[0].tolist(), shares=shares)


def _as_float(claim: object) -> float:
    try:
        number = claim.item() if isinstance(claim, (Tensor, np.ndarray)) else claim
        return float(number) if isinstance(number, Real) and not isinstance(number, bool) else math.nan
    except (OverflowError, RuntimeError, ValueError):
        return math.nan
