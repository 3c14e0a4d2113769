"""FLTrust (Cao et al., 2021)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dimkrum import ops
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.offsets import Offsets
from dimkrum.updates import Cohort
from dimkrum.updates.arrays import Malformed
from dimkrum.updates.cohort import NOT_FINITE
from dimkrum.updates.structure import Batch, describe

# With whole weights, an update is scaled up as a difference of two sums, whose rounding grows with it.
MAX_GROWTH = 1e6
SERVER_UPDATE = "the update from train_on_server"


@dataclass(eq=False)
class FLTrust(Rule):
    """Scales each update to the norm of the server's own, and weights it by their cosine, if positive.

    It needs `global_weights`. `result.scores` holds the weights, which sum to 1, or are all 0 if nobody is
    trusted; the model then stays as it is. An update under a millionth of the server's gets no trust.

    Attributes:
        train_on_server: Called once a round with `global_weights`, as they were passed, which it must not
            change. It trains a copy on the server's clean data, and returns the difference from them, in the
            same structure and dtypes, whatever the round's `kind`.
    """

    name = "fltrust"
    train_on_server: Callable[[Any], Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (self.train_on_server is None or callable(self.train_on_server)):
            raise TypeError(f"train_on_server must be a function or None; got {self.train_on_server!r}")

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        if self.train_on_server is None:
            raise ValueError(
                "FLTrust needs train_on_server, a function from the global weights to the server's own update"
            )
        matrix, n, model = cohort.matrix, cohort.matrix.n, cohort.global_row("FLTrust")
        if round_.server_update is None:
            round_.server_update = self.train_on_server(round_.global_weights)
        origin, rows = (
            model if cohort.whole_weights else None,
            matrix.with_rows(_as_row(cohort, round_.server_update)),
        )
        try:
            sums = (
                ops.products_with(rows, n)
                if origin is None
                else ops.products_with(rows.with_rows(origin), n, -1)
            )
        except ops.NonFiniteRows as fault:
            # A mask or a broken model would spoil the server's update too, and `Rule` deals with those.
            if fault.rows == [n] and not ops.non_finite_rows(matrix.with_rows(model).rows([n])):
                raise ValueError(f"{SERVER_UPDATE} {NOT_FINITE}") from None
            raise
        size, norms = np.sqrt(sums[0, n]), np.sqrt(sums[0, :n])
        norms[norms <= size / MAX_GROWTH] = np.inf
        trust = np.maximum(sums[1, :n] / norms, 0)  # the cosines, times `size`
        shares = trust / trust.sum() if trust.any() else trust
        return Outcome(
            Offsets(matrix, origin).sum(shares * size / norms), shares.nonzero()[0].tolist(), shares
        )


def _as_row(cohort: Cohort, update: Any) -> ops.Matrix:
    try:
        form, arrays = describe(update)
    except Malformed as fault:
        raise TypeError(f"{SERVER_UPDATE} {fault}") from None
    if form.structure != cohort.structure:
        raise ValueError(f"{SERVER_UPDATE} {form.structure.difference_from(cohort.structure)}")
    return replace(cohort, global_tensors=Batch.of(form, [arrays]).tensors[0]).global_row("FLTrust")
