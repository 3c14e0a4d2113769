"""Steps that mix the updates before a rule sees them, and `Compose`, which joins them to one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any, ClassVar

import numpy as np

from dimkrum import ops
from dimkrum.options import check_number, check_whole
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.fedavg import FedAvg
from dimkrum.rules.locating import located
from dimkrum.rules.neighbours import neighbourhood
from dimkrum.rules.offsets import Offsets, clip_factors
from dimkrum.rules.suspects import LARGE_NORM, MAX_STRENGTH, Suspect
from dimkrum.updates import Cohort

ALARM_SHRINKAGE = 2.0  # how many times more than the median client a suspect was shrunk


class Step(ABC):
    """Replaces the updates by weighted sums of them."""

    name: ClassVar[str]
    keeps_clients: ClassVar[bool] = True  # whether row i still stands for client i

    @abstractmethod
    def mixing(self, cohort: Cohort, round_: Round) -> tuple[Offsets, np.ndarray]:
        """What to mix, and the (m, n) weights."""

    def clients_needed(self, rows: int) -> int:
        """How many clients it takes to hand on that many rows."""
        return rows

    def suspects(self, cohort: Cohort, weights: np.ndarray) -> dict[int, Suspect]:
        """The rows whose fault the `weights` will hide from the rule."""
        return {}


class _Clipping(Step):
    @abstractmethod
    def limit(self, norms: np.ndarray) -> float:
        """The L2 norm that no update may exceed."""

    def mixing(self, cohort: Cohort, round_: Round) -> tuple[Offsets, np.ndarray]:
        offsets = Offsets(cohort.matrix, cohort.origin(type(self).__name__))
        norms = offsets.norms()
        return offsets, np.diag(clip_factors(norms, self.limit(norms)))

    def suspects(self, cohort: Cohort, weights: np.ndarray) -> dict[int, Suspect]:
        factors = weights.diagonal().tolist()
        limit = median_low(factors) / ALARM_SHRINKAGE
        found = {
            row: Suspect(LARGE_NORM, limit / max(factor, limit / MAX_STRENGTH))
            for row, factor in enumerate(factors)
            if factor < limit
        }
        return located(cohort, found, factors.index(median_low(factors)))


@dataclass
class NormClipping(_Clipping):
    """Shrinks each update to an L2 norm of at most `max_norm`, by default the round's median norm."""

    name = "norm-clipping"
    max_norm: float | None = None

    def __post_init__(self) -> None:
        if self.max_norm is not None:
            check_number("max_norm", self.max_norm, positive=True)

    def limit(self, norms: np.ndarray) -> float:
        return self.max_norm or float(np.median(norms))


@dataclass
class ARC(_Clipping):
    """Shrinks the floor(2f(n - f) / n) longest updates to the norm of the next (Allouah et al., 2025)."""

    name = "arc"
    f: int = 1

    def __post_init__(self) -> None:
        check_whole("f", self.f)

    def clients_needed(self, rows: int) -> int:
        return max(rows, 2 * self.f + 1)

    def limit(self, norms: np.ndarray) -> float:
        n = len(norms)
        return float(np.sort(norms)[n - 1 - 2 * self.f * (n - self.f) // n])


@dataclass
class NearestNeighborMixing(Step):
    """Replaces each update by the mean of its n - f nearest, itself included (Allouah et al., 2023)."""

    name = "nearest-neighbor-mixing"
    f: int = 1

    def __post_init__(self) -> None:
        check_whole("f", self.f)

    def clients_needed(self, rows: int) -> int:
        return max(rows, 2 * self.f + 1)

    def mixing(self, cohort: Cohort, round_: Round) -> tuple[Offsets, np.ndarray]:
        distances, size = ops.squared_distances(cohort.matrix), cohort.matrix.n - self.f
        weights = np.zeros_like(distances)
        for row, own in enumerate(weights):
            own[neighbourhood(distances, row, size)] = 1 / size
        return Offsets(cohort.matrix, None), weights


@dataclass
class Bucketing(Step):
    """Shuffles the clients and averages them in groups of `size` (Karimireddy et al., 2022)."""

    name = "bucketing"
    keeps_clients = False
    size: int = 2

    def __post_init__(self) -> None:
        check_whole("size", self.size, 1)

    def clients_needed(self, rows: int) -> int:
        return (rows - 1) * self.size + 1

    def mixing(self, cohort: Cohort, round_: Round) -> tuple[Offsets, np.ndarray]:
        buckets = (
            np.random.default_rng(round_.seed(cohort, "buckets")).permutation(cohort.matrix.n) // self.size
        )
        members = buckets == np.arange(buckets.max() + 1)[:, None]
        return Offsets(cohort.matrix, None), members / members.sum(1, keepdims=True)


class Compose(Rule):
    """Steps, then a rule: `Compose(NormClipping(), NearestNeighborMixing(f=2), Median())`.

    The composition holds the state; the rule inside only lends its options. `result.selected` names every
    client that went into a row which the rule used. If the rule distrusts a blend of several clients, it is
    shown the clients themselves, and those that stand out in this round are the `result.suspects`.

    Args:
        seed: For bucketing and the rule's noise. By default the rule's own seed, if it has one.
    """

    holds_many_tables = True

    def __init__(self, *parts: Step | Rule, seed: int | None = None):
        self.steps = [part for part in parts[:-1] if isinstance(part, Step)]
        if not self.steps or len(self.steps) < len(parts) - 1 or not isinstance(parts[-1], Rule):
            raise TypeError(f"Compose takes one or more steps and then a rule; got {parts!r}")
        check_whole("seed", seed, optional=True)
        self.rule: Rule = parts[-1]
        self.seed = getattr(self.rule, "seed", None) if seed is None else seed
        self.name = "+".join(part.name for part in parts)  # type: ignore[misc]
        self._keeps_clients = all(step.keeps_clients for step in self.steps)
        if self.rule.remembers_clients and not self._keeps_clients:
            raise ValueError(
                f"{self.rule!r} remembers clients, and bucketing loses who is who: turn its memory off"
            )

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, (*self.steps, self.rule)))}, seed={self.seed})"

    @property
    def min_clients(self) -> int:
        needed = self.rule.min_clients
        for step in reversed(self.steps):
            needed = step.clients_needed(needed)
        return needed

    @property
    def remembers_clients(self) -> bool:
        return self.rule.remembers_clients

    def parse_state(self, state: Any) -> Any:
        return self.rule.parse_state(state)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        outcome, sources, suspects = self._mix_and_aggregate(cohort, round_)
        used = sources if outcome.selected is None else sources[outcome.selected]
        selected = np.flatnonzero(used.any(0)).tolist()
        found = outcome.suspects or {}
        if found and (not self._keeps_clients or np.count_nonzero(sources) > len(sources)):
            # Blends differ from each other for innocent reasons, such as a smaller bucket.
            found = self.rule.aggregate(cohort, Round(1, True, None, round_.key)).suspects or {}
        scores = outcome.scores if self._keeps_clients else None
        return Outcome(outcome.vector, selected, scores, outcome.state, {**found, **suspects})

    def _mix_and_aggregate(
        self, cohort: Cohort, round_: Round
    ) -> tuple[Outcome, np.ndarray, dict[int, Suspect]]:
        """The rule's outcome, which clients went into each row, and the steps' suspects."""
        sources, suspects, rows_are_clients = np.eye(len(cohort.ids), dtype=bool), dict[int, Suspect](), True
        for remaining, step in zip(reversed(range(len(self.steps))), self.steps, strict=True):
            offsets, weights = step.mixing(cohort, round_)
            # Not a product of matrices, after which NumPy's threads would spin through the next pass.
            sources = np.array([sources[own].any(0) for own in weights != 0])
            if not step.keeps_clients:
                cohort = replace(cohort, ids=list(range(len(weights))), num_examples=None)
                rows_are_clients = False
            elif rows_are_clients:
                suspects = step.suspects(cohort, weights) | suspects
            if not remaining and type(self.rule) is FedAvg:  # a mean of sums is one sum: store no mixtures
                shares = self.rule.shares(cohort)
                vector = offsets.sum(shares @ weights, check=True)
                return Outcome(vector, shares.nonzero()[0].tolist()), sources, suspects
            cohort = replace(cohort, matrix=offsets.mix(weights))
        return self.rule.aggregate(cohort, round_), sources, suspects


def innermost(rule: Rule) -> Rule:
    """The rule after any steps."""
    return innermost(rule.rule) if isinstance(rule, Compose) else rule
