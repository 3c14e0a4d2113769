"""Krum, Multi-Krum (Blanchard et al., 2017) and Bulyan (El Mhamdi et al., 2018), each in two forms.

Without `f` they are as in the Dim-Krum paper: a score sums the L2 distances to the floor(n / 2) nearest
others. With `f`, the number of attackers to withstand, they are the originals: a score sums the squared
distances to the n - f - 2 nearest others. `result.scores` holds those scores.
"""

from dataclasses import dataclass

import numpy as np

from dimkrum import ops
from dimkrum.options import check_whole
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.bulyan_selection import successive_winners
from dimkrum.rules.neighbours import distance_sums, majority, neighbourhood
from dimkrum.updates import Cohort


@dataclass(eq=False)
class _KrumFamily(Rule):
    f: int | None = None

    def __post_init__(self) -> None:
        check_whole("f", self.f, optional=True)

    @property
    def min_clients(self) -> int:
        return 1 if self.f is None else 2 * self.f + 3

    def _distances(self, cohort: Cohort) -> np.ndarray:
        squared = ops.squared_distances(cohort.matrix)
        # Only float64 updates come near the cap, which keeps the scores finite.
        return np.sqrt(squared, out=squared) if self.f is None else np.minimum(squared, 1e304, out=squared)

    def _size_among(self, n: int) -> int:
        return majority(n) if self.f is None else max(n - self.f - 1, 2)

    def _scores(self, distances: np.ndarray) -> np.ndarray:
        return distance_sums(distances, self._size_among(len(distances)))


@dataclass(eq=False)
class Krum(_KrumFamily):
    """The one client with the lowest score. With `f`, it needs n >= 2f + 3."""

    name = "krum"

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        scores = self._scores(self._distances(cohort))
        selected = [int(scores.argmin())]
        return Outcome(ops.mean(cohort.matrix, selected, check=False), selected, scores)


@dataclass(eq=False)
class MultiKrum(_KrumFamily):
    """The mean of Krum's winner and its neighbours; with `f`, of the `m` lowest scores (by default n - f)."""

    name = "multi-krum"
    m: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("m", self.m, 1, optional=True)
        if self.m is not None and self.f is None:
            raise ValueError("m belongs to the original form of Multi-Krum: pass f as well")

    @property
    def min_clients(self) -> int:
        return max(super().min_clients, self.m or 0)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        distances, n = self._distances(cohort), len(cohort.ids)
        scores = self._scores(distances)
        if self.f is None:
            selected = neighbourhood(distances, int(scores.argmin()), majority(n))
        else:
            selected = sorted(scores.argsort(kind="stable")[: self.m or n - self.f].tolist())
        return Outcome(ops.mean(cohort.matrix, selected, check=False), selected, scores)


@dataclass(eq=False)
class Bulyan(_KrumFamily):
    """Krum again and again, each time without the earlier winners, then the mean of floor(n / 2) + 1 winners.

    With `f`, it takes n - 2f winners, and in each coordinate the mean of the n - 4f values nearest their
    median. That needs n >= 4f + 3.
    """

    name = "bulyan"

    @property
    def min_clients(self) -> int:
        return 1 if self.f is None else 4 * self.f + 3

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        distances, n = self._distances(cohort), len(cohort.ids)
        count = majority(n) if self.f is None else n - 2 * self.f
        selected = sorted(successive_winners(distances, count, self._size_among))
        if self.f is None:
            vector = ops.mean(cohort.matrix, selected, check=False)
        else:
            vector = ops.mean_around_median(cohort.matrix.rows(selected), n - 4 * self.f, check=False)
        return Outcome(vector, selected, self._scores(distances))
