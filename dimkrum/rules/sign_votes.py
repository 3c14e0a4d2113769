"""Rules in which the clients' signs vote on each coordinate: the Invariant Aggregator and RLR.

A coordinate's margin is the absolute sum of the updates' signs. Zeros abstain, so a row of embeddings that
few clients touch loses every vote. Neither rule leaves a client out.
"""

import math
from dataclasses import dataclass

from dimkrum import ops
from dimkrum.options import check_number, check_whole, share_of
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.updates import Cohort


@dataclass(eq=False)
class InvariantAggregator(Rule):
    """The trimmed mean where enough signs agree, and no change elsewhere (Wang et al., 2024).

    Attributes:
        agreement: The least margin, as a share of the clients (tau).
        trim: The share of the clients to drop from each end of a coordinate. The middle one or two stay.
    """

    name = "invariant"
    agreement: float = 0.6
    trim: float = 0.45

    def __post_init__(self) -> None:
        check_number("agreement", self.agreement, most=1)
        check_number("trim", self.trim, most=0.5)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        n, origin = cohort.matrix.n, cohort.origin("InvariantAggregator")
        trim = min(math.floor(share_of(self.trim, n)), (n - 1) // 2)
        margin = math.ceil(share_of(self.agreement, n))
        return Outcome(ops.trimmed_mean_or_origin(cohort.matrix, trim, margin, origin))


@dataclass(eq=False)
class RLR(Rule):
    """The mean where enough signs agree, and its negative elsewhere (Ozdayi et al., 2021).

    It bounds no update: put `NormClipping` or `ARC` before it.

    Attributes:
        margin: The least margin (theta). It must exceed the number of attackers. The authors take 4 of 10
            clients and 8 of 40. A round with fewer clients would go backwards everywhere, and is refused.
    """

    name = "rlr"
    margin: int = 4

    def __post_init__(self) -> None:
        check_whole("margin", self.margin, 1)

    @property
    def min_clients(self) -> int:
        return self.margin

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        return Outcome(ops.mean_or_reverse(cohort.matrix, self.margin, cohort.origin("RLR")))
