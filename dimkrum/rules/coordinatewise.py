"""Rules that judge each coordinate on its own."""

from dataclasses import dataclass

import numpy as np

from dimkrum import ops
from dimkrum.options import check_flag, check_number, check_whole
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.updates import Cohort


@dataclass(eq=False)
class Median(Rule):
    """The median of each coordinate (Yin et al., 2018).

    Attributes:
        lower: For an even number of clients, take the lower middle value, not the mean of the two.
    """

    name = "median"
    lower: bool = False

    def __post_init__(self) -> None:
        check_flag("lower", self.lower)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        return Outcome(ops.median(cohort.matrix, lower=self.lower))


@dataclass(eq=False)
class TrimmedMean(Rule):
    """The mean of each coordinate without its `f` lowest and `f` highest values (Yin et al., 2018)."""

    name = "trimmed-mean"
    f: int = 1

    def __post_init__(self) -> None:
        check_whole("f", self.f)

    @property
    def min_clients(self) -> int:
        return 2 * self.f + 1

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        return Outcome(ops.trimmed_mean(cohort.matrix, self.f))


@dataclass(eq=False)
class ResidualBase(Rule):
    """Weights clients by how well their values fit a robust line through each coordinate (Fu et al., 2019).

    `result.scores` holds the weights, which sum to 1.

    Attributes:
        residual_cutoff: A value loses confidence beyond this standardised residual (lambda).
        confidence_cutoff: A value with less confidence is replaced by its fit (delta).
    """

    name = "residual-base"
    residual_cutoff: float = 2.0
    confidence_cutoff: float = 0.1

    def __post_init__(self) -> None:
        check_number("residual_cutoff", self.residual_cutoff, positive=True)
        check_number("confidence_cutoff", self.confidence_cutoff, most=1)

    @property
    def min_clients(self) -> int:
        return 3

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        cutoffs = ops.Cutoffs(float(self.residual_cutoff), float(self.confidence_cutoff))
        weights = ops.residual_confidence(cohort.matrix, cutoffs) ** 2
        shares = weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))
        vector = ops.corrected_sum(cohort.matrix, shares, cutoffs, check=False)
        return Outcome(vector, shares.nonzero()[0].tolist(), shares)
