"""FoolsGold (Fung et al., 2020)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dimkrum import ops
from dimkrum.options import check_flag, check_whole
from dimkrum.rules.base import Outcome, Round, Rule, Unfit
from dimkrum.rules.offsets import Offsets, cosines
from dimkrum.rules.saved_vectors import check_saved_vectors, model_fingerprint, remembered_row, stored_vector
from dimkrum.updates import ClientId, Cohort

EPSILON = 1e-5
ROUNDING = 2e-6  # a cosine this near 1 cannot be told from 1


@dataclass(eq=False)
class FoolsGold(Rule):
    """Gives little weight to clients that point the same way. It targets colluders: a lone attacker passes.

    `result.scores` holds the weights, which sum to 1, or are all 0 if every client has a double.

    Attributes:
        history: Compare the sums of each client's updates so far, as the original does. That keeps one
            vector per client, and two during a call. Where a record has gaps, this round's cosine counts
            if it is the larger.
        max_histories: Beyond this many, the histories of the clients longest away are dropped.
    """

    name = "foolsgold"
    holds_many_tables = True
    history: bool = False
    max_histories: int = 100

    def __post_init__(self) -> None:
        check_flag("history", self.history)
        check_whole("max_histories", self.max_histories, 1)

    @property
    def remembers_clients(self) -> bool:
        return self.history

    def parse_state(self, state: Any) -> Any:
        if not self.history:
            return super().parse_state(state)
        check_saved_vectors(state, state["sums"].values())
        return {**state, "complete": list(state["complete"])}

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        origin = cohort.origin("FoolsGold")
        offsets, state = Offsets(cohort.matrix, origin), None
        similarity = cosines(offsets.products())
        if self.history:
            state = self._with_this_round(cohort, origin, round_.state)
            lasting = _lasting_cosines(cohort, state["sums"])
            complete = np.array([id_ in state["complete"] for id_ in cohort.ids])
            similarity = np.where(complete & complete[:, None], lasting, np.maximum(lasting, similarity))
        shares = _shares(similarity)
        return Outcome(offsets.sum(shares), shares.nonzero()[0].tolist(), shares, state)

    def _with_this_round(self, cohort: Cohort, origin: ops.Matrix | None, state: Any) -> dict[str, Any]:
        model, matrix = model_fingerprint(cohort, state), cohort.matrix.at_home()
        sums = {} if state is None else dict(state["sums"])
        start = [] if origin is None else [(_widened(origin), -1)]
        for row, id_ in enumerate(cohort.ids):
            terms, weights = _widened(matrix.rows([row])), [1]
            past = [(remembered_row(cohort, terms, sums.pop(id_), joined=True), 1)] if id_ in sums else []
            for term, weight in start + past:
                terms, weights = terms.with_rows(term), [*weights, weight]
            total = ops.weighted_sum(terms, weights, check=False)
            sums[id_] = stored_vector(cohort, total, joined=True)  # now last, as the latest seen
        kept = dict(list(sums.items())[-max(self.max_histories, matrix.n) :])
        complete = [id_ for id_ in cohort.ids if state is None or id_ in state["complete"]]
        return {"model": model, "sums": kept, "complete": complete}


def _lasting_cosines(cohort: Cohort, sums: dict[ClientId, ops.Vector]) -> np.ndarray:
    try:
        return cosines(ops.inner_products(cohort.matrix_of([sums[id_] for id_ in cohort.ids])))
    except ops.NonFiniteRows as fault:  # this round's update may be innocent
        raise Unfit(
            {cohort.ids[row]: "has a history with a norm above 1e150" for row in fault.rows}
        ) from None


def _widened(matrix: ops.Matrix) -> ops.Matrix:
    """In one dtype of at least 32 bits, since a narrower sum would soon stop growing."""
    if [part.dtype for part in matrix.layout.parts] == [matrix.work_dtype]:
        return matrix
    return ops.Matrix.from_stacked(matrix.dense())


def _shares(similarity: np.ndarray) -> np.ndarray:
    np.fill_diagonal(similarity, 0)
    closest = similarity.max(1) + EPSILON
    pardoned = similarity * np.minimum(closest[:, None] / closest, 1)
    trust = (1 - pardoned.max(1)).clip(0, 1)
    if trust.max() < ROUNDING:
        return np.zeros(len(trust))
    trust = np.minimum(trust / trust.max(), 0.99)
    weights = (np.log(trust / (1 - trust) + EPSILON) + 0.5).clip(0, 1)
    return weights / weights.sum()  # type: ignore[no-any-return]
