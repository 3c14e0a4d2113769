"""Dim-Krum: Algorithm 1 of Zhang, Su and Sun (2022)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dimkrum import ops
from dimkrum.ops import topk
from dimkrum.options import check_flag, check_number, check_whole
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.locating import located
from dimkrum.rules.memory import MAX_SCORE, add_scores, parse_scores
from dimkrum.rules.neighbours import deviations, distance_sums, majority, neighbourhood, relative
from dimkrum.rules.norm_guard import is_doubtful, too_far
from dimkrum.rules.suspects import FAR_IN_TOP_K, MAX_STRENGTH, Suspect
from dimkrum.updates import Cohort

ALARM_DEVIATIONS = 4.0  # of a round's Dis-Sum


def top_k_spread(k: int) -> float:
    """The least spread of top-K distances, as a share of the usual one.

    A mean of fewer than about 50 gaps is noisier, and skewed where values have heavy tails.
    """
    return 0.02 if k >= 48 else 0.3 / k**0.7


def finite_distances(matrix: ops.Matrix, queued: topk.QueuedDistances) -> np.ndarray:
    """Eq. 10-11 on the host, with `MAX_SCORE` for an overflow. Raises `NonFiniteRows`."""
    distances: np.ndarray = queued.result()  # type: ignore[assignment]
    if matrix.n > 1 and distances.item(distances.argmax()) <= MAX_SCORE:
        return distances
    suspects = np.flatnonzero([np.isinf(row).sum() >= matrix.n - 1 for row in distances])
    if len(suspects) and (found := ops.non_finite_rows(matrix.rows(suspects.tolist()))):
        raise ops.NonFiniteRows(suspects[found].tolist())
    return np.minimum(distances, MAX_SCORE, out=distances)


@dataclass(eq=False)
class DimKrum(Rule):
    """Multi-Krum on each pair's K largest differences, with a memory of scores and adaptive noise.

    The centre is the client with the lowest remembered Dis-Sum, which `result.scores` holds. The
    aggregate is the mean of the centre and its floor(n / 2) nearest clients in this round.

    Attributes:
        rho: K = max(1, floor(rho * d)).
        k: K itself, in place of `rho`.
        memory: The share of a client's last score that is added to its new one (alpha).
        noise: The noise's standard deviation, as a multiple of the selected clients' (lambda). The
            paper's is 5, which can drive a model to chance on non-IID data.
        seed: Makes the noise repeat. By default it comes from the system's entropy.
        adaptive_noise: If False, `noise` is the standard deviation itself.
        backend: For the distances, as in `topk_distances`.
        norm_guard: If a selected client is over twice as far from the others in L2 as is usual, select
            again without the clients that are. The paper has no such step.
    """

    name = "dim-krum"
    added_options: ClassVar = {"norm_guard": False}
    rho: float = 1e-3
    k: int | None = None
    memory: float = 0.9
    noise: float = 3.0
    seed: int | None = None
    adaptive_noise: bool = True
    backend: str = "auto"
    norm_guard: bool = True

    def __post_init__(self) -> None:
        topk.check_options(self.rho, self.k, self.backend)
        check_number("memory", self.memory, most=1)
        check_number("noise", self.noise)
        check_whole("seed", self.seed, optional=True)
        check_flag("adaptive_noise", self.adaptive_noise)
        check_flag("norm_guard", self.norm_guard)

    @property
    def remembers_clients(self) -> bool:
        return self.memory > 0

    def parse_state(self, state: Any) -> Any:
        return parse_scores(state)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        matrix = cohort.matrix
        k = topk.top_count(matrix.total_d, self.rho, self.k)
        queued = topk.QueuedDistances(matrix, k, self.backend, True, self.norm_guard)
        noise, out = round_.noise(cohort, self.noise, self.adaptive_noise), matrix.empty_vector()  # meanwhile
        distances = finite_distances(matrix, queued)
        size = majority(matrix.n)
        sums = distance_sums(distances, size).tolist()  # for a few clients, lists are quicker than arrays
        totals, state = add_scores(round_.state, cohort.ids, sums, float(self.memory), round_.number - 1)
        ranks = totals
        if "records" in state:  # whatever the others' records, the centre must be in this round's better half
            usual = sorted(sums)[size - 1]
            ranks = [total if own <= usual else math.inf for own, total in zip(sums, totals, strict=True)]
        centre = ranks.index(min(ranks))
        selected = neighbourhood(distances, centre, size)
        vector = ops.mean(matrix, selected, noise=noise, check=False, out=out)  # a GPU is busy from here on

        suspects = _standing_out(sums, size, top_k_spread(k))
        # A majority that agrees exactly has no radius, so none of it can be too far away.
        if self.norm_guard and is_doubtful(queued.sampled_squares, selected) and _differ(distances, selected):
            far = too_far(matrix, size)
            if not far.keys().isdisjoint(selected):
                centre = min((row for row in range(matrix.n) if row not in far), key=ranks.__getitem__)
                distances[:, list(far)] = np.inf
                selected = neighbourhood(distances, centre, size)
                vector = ops.mean(matrix, selected, noise=noise, check=False, out=out)
                suspects = far | suspects
        if suspects:
            suspects = located(cohort, suspects, sums.index(min(sums)) if centre in suspects else centre)
        return Outcome(vector, selected, totals, state, suspects)


def _differ(distances: np.ndarray, rows: list[int]) -> bool:
    return bool(distances[rows[0], rows].any())


def _standing_out(sums: list[float], size: int, least_spread: float) -> dict[int, Suspect]:
    if max(sums) <= min(sums) * (1 + ALARM_DEVIATIONS * least_spread):  # a quiet round
        return {}
    strengths = deviations(relative(np.array(sums), size, MAX_STRENGTH), least_spread) / ALARM_DEVIATIONS
    return {
        row: Suspect(FAR_IN_TOP_K, min(own, MAX_STRENGTH))
        for row, own in enumerate(strengths.tolist())
        if own > 1
    }
