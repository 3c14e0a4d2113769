"""Quorum-Krum: admit every client but those that stand out, in top-K distance or in direction."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimkrum import ops
from dimkrum.ops import topk
from dimkrum.options import check_number
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.dim_krum import finite_distances, top_k_spread
from dimkrum.rules.locating import located
from dimkrum.rules.memory import Records, add_evidence, parse_scores, records_in
from dimkrum.rules.neighbours import deviations, majority, relative
from dimkrum.rules.offsets import Offsets, cosines
from dimkrum.rules.suspects import BAD_RECORD, FAR_IN_TOP_K, LARGE_NORM, MAX_STRENGTH, ODD_DIRECTION, Suspect
from dimkrum.updates import Cohort

# With more evidence than the first a client is left out, and with more than the second it is also a suspect.
DOUBT_LEVEL, ALARM_LEVEL = 3.0, 10.0
# What is kept of evidence that raised no alarm. A client that stays out for ten rounds or so begins to stand
# out, since the model has not learnt its data, so a mere doubt must pass well before that.
DOUBT_MEMORY = 0.5
GROSS_RATIO = 2.0  # of a top-K radius or norm to the usual one, which makes a suspect for that round
# In robust standard deviations: what chance explains, and the most that counts, so that 1e38 is forgotten.
CHANCE_DEVIATIONS, MAX_DEVIATIONS = 2.0, 10.0
MOST_EVIDENCE = MAX_DEVIATIONS**2 - CHANCE_DEVIATIONS**2  # from one measure in one round
ANGLE_SPREAD, COLLUSION_SPREAD = 0.006, 0.01  # the least, as shares of the usual value
# Honest clients agree best on a fresh model. A backdoor's direction may show then and never again, even while
# its senders are kept out, so what shows in that round must last.
FIRST_ROUND_CHANCE, FIRST_ROUND_WEIGHT = 1.5, 10.0
COSINE_ROUNDING = 1e-4  # far above the error of a cosine, so that parallel updates tie
OLD_BASE_SCORE = 10.0  # what version 0.1 added to every score


@dataclass(eq=False)
class QuorumKrum(Rule):
    """The mean of all clients against which there is no evidence, and at least of a majority. No noise.

    A client's radius is its distance to the farthest of its floor(n / 2) nearest others, so that no
    minority of colluders can shorten it. A round's evidence comes from the number of robust standard
    deviations by which a client exceeds the median, in three measures:

    - its radius in top-K distance, which shows a backdoor that the model has yet to learn;
    - its mean cosine distance to those nearest, which shows another objective in early rounds;
    - its radius in cosine distance, plus the amount by which the nearest client is nearer than that, since
      colluders agree with each other.

    In the first round, the last two count sooner, and ten times as much.

    `result.scores` holds the evidence with its past added, which starts at 0. A client above 3 is left out,
    and one above 10 is a suspect.

    Attributes:
        rho: K = max(1, floor(rho * d)).
        k: K itself, in place of `rho`.
        memory: The share of a suspect's evidence that is kept for the next round. Others' is halved too.
        backend: For the top-K distances, as in `topk_distances`.
    """

    name = "quorum-krum"
    holds_many_tables = True
    revision = 2
    rho: float = 1e-4
    k: int | None = None
    memory: float = 0.97
    backend: str = "auto"

    def __post_init__(self) -> None:
        topk.check_options(self.rho, self.k, self.backend)
        check_number("memory", self.memory, most=1)

    @property
    def remembers_clients(self) -> bool:
        return self.memory > 0

    def parse_state(self, state: Any) -> Any:
        return parse_scores(state)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        matrix, quorum = cohort.matrix, majority(len(cohort.ids))
        k = topk.top_count(matrix.total_d, self.rho, self.k)
        by_gap, by_angle, by_collusion, by_norm = (
            relative(values, quorum, MAX_STRENGTH) for values in self._measure(cohort, k, quorum)
        )
        chance = 1.5 / math.sqrt(matrix.total_d)  # the spread of cosine distances between random vectors
        of_gap = _evidence(by_gap, top_k_spread(k))
        strictness = (FIRST_ROUND_CHANCE, FIRST_ROUND_WEIGHT) if round_.number == 1 else ()
        of_angle = _evidence(by_angle, max(ANGLE_SPREAD, chance), *strictness)
        of_angle += _evidence(by_collusion, max(COLLUSION_SPREAD, 2 * chance), *strictness)
        totals, records = add_evidence(self._records(round_), cohort.ids, of_gap + of_angle, self.memory)

        gross = np.maximum(by_gap, by_norm) / GROSS_RATIO
        strengths = np.maximum(gross, totals / ALARM_LEVEL)
        ranking = np.lexsort((by_gap + by_collusion, totals, np.maximum(gross, 1))).tolist()
        selected = sorted(ranking[: max(quorum, np.count_nonzero((gross <= 1) & (totals <= DOUBT_LEVEL)))])
        vector = ops.mean(matrix, selected, check=False)

        now, remembered = {}, {}
        for row in np.flatnonzero(strengths > 1).tolist():
            strength = strengths.item(row)
            if gross[row] > 1:
                now[row] = Suspect(LARGE_NORM if by_norm[row] > GROSS_RATIO else FAR_IN_TOP_K, strength)
            elif of_gap[row] + of_angle[row] > ALARM_LEVEL:
                now[row] = Suspect(FAR_IN_TOP_K if of_gap[row] >= of_angle[row] else ODD_DIRECTION, strength)
            else:
                remembered[row] = Suspect(BAD_RECORD, strength)
        suspects = located(cohort, now, ranking[0]) | remembered
        return Outcome(vector, selected, totals, {"records": records}, suspects)

    def _measure(self, cohort: Cohort, k: int, quorum: int) -> tuple[np.ndarray, ...]:
        """Each client's three measures, and its norm."""
        offsets = Offsets(cohort.matrix, cohort.origin("QuorumKrum"))
        queued = topk.QueuedDistances(cohort.matrix, k, self.backend, on_host=True)
        gaps = np.sort(finite_distances(cohort.matrix, queued))
        products = offsets.products()
        angles = 1 - cosines(products)
        np.fill_diagonal(angles, 0)
        nearest = np.sort(angles)[:, min(1, quorum - 1) : quorum] + COSINE_ROUNDING
        collusion = 2 * nearest[:, -1] - nearest[:, 0]
        return gaps[:, quorum - 1], nearest.mean(1), collusion, np.sqrt(products.diagonal())

    def _records(self, round_: Round) -> Records:
        if round_.state is None:
            return {}
        records = records_in(round_.state, self.memory, round_.number - 1)
        if "totals" in round_.state:
            records = {id_: OLD_BASE_SCORE * excess for id_, excess in records.items()}
        return {id_: own if own > ALARM_LEVEL else DOUBT_MEMORY * own for id_, own in records.items()}


def _evidence(
    ratios: np.ndarray, least_spread: float, chance: float = CHANCE_DEVIATIONS, weight: float = 1.0
) -> np.ndarray:
    """Squaring lets one clear round outweigh many rounds of chance.

    Being below the median earns nothing, so that no credit can be saved up for an attack.
    """
    counted = deviations(ratios, least_spread).clip(chance, MAX_DEVIATIONS)
    return np.minimum(weight * (np.square(counted) - chance**2), MOST_EVIDENCE)  # type: ignore[no-any-return]
