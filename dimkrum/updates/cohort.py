"""The valid clients of one round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor

from dimkrum.ops import Matrix, Vector
from dimkrum.updates.counters import median_counters
from dimkrum.updates.roles import Roles
from dimkrum.updates.structure import Form

ClientId = int | str

NOT_FINITE = "has values that are not finite (NaN, infinity, or a norm above 1e150)"


class TooFewClientsError(ValueError):
    """A round has fewer valid clients than the rule needs. `rejected` gives the reasons, by client id."""

    def __init__(self, message: str, rejected: Mapping[ClientId, str] | None = None):
        super().__init__(message)
        self.rejected = dict(rejected or {})

    def __str__(self) -> str:
        shown = "; ".join(f"client {id_!r}: {reason}" for id_, reason in islice(self.rejected.items(), 3))
        return f"{self.args[0]}; {len(self.rejected)} rejected ({shown})" if shown else str(self.args[0])


@dataclass(slots=True)
class Cohort:
    """Clients in the order of their ids, so that a lower row wins a tie and arrival order is forgotten.

    Attributes:
        matrix: Their floating-point tensors, with tied ones counted once.
        rejected: The reasons for the clients that are not here.
        num_examples: What each client claims, unchecked.
        whole_weights: Whether the rows are whole models, not differences from the global one.
    """

    matrix: Matrix
    ids: list[ClientId]
    rejected: dict[ClientId, str]
    num_examples: Mapping[ClientId, object] | None
    whole_weights: bool
    form: Form
    roles: Roles
    sent: Mapping[ClientId, Sequence[Tensor]]  # all tensors, of the clients still here; only for counters
    global_tensors: Sequence[Tensor] | None  # in the order of the matrix's tensors

    def without(self, reasons: Mapping[ClientId, str]) -> Self:
        rows = [row for row, id_ in enumerate(self.ids) if id_ not in reasons]
        return replace(
            self,
            matrix=self.matrix.rows(rows),
            ids=[self.ids[row] for row in rows],
            rejected={**self.rejected, **reasons},
            sent={id_: tensors for id_, tensors in self.sent.items() if id_ not in reasons},
        )

    def global_row(self, user: str) -> Matrix:
        """The global weights as a matrix of one row, on the updates' device."""
        if self.global_tensors is None:
            raise ValueError(f"{user} needs global_weights, the model that the updates apply to")
        return Matrix.from_clients([[tensor.to(self.matrix.home) for tensor in self.global_tensors]])

    def origin(self, user: str) -> Matrix | None:
        """The row to subtract from the others to get differences, if they are not that already."""
        return self.global_row(f'{user} with kind="weights"') if self.whole_weights else None

    def matrix_of(self, clients: Sequence[Sequence[Tensor]]) -> Matrix:
        """A matrix of other tensors, sharded as the updates are and worked on at the same device."""
        return Matrix.from_clients(clients).using(device=self.matrix.device, group=self.matrix.shards.group)

    def variances(self, clients: Sequence[Sequence[Tensor]]) -> Tensor | None:
        """(clients, values): the running variances that their models would have, where that is known."""
        if not self.roles.variances or not (self.whole_weights or self.global_tensors):
            return None
        with torch.no_grad():
            values = torch.cat([tensors[i].flatten() for tensors in clients for i in self.roles.variances])
            values = values.view(len(clients), -1)
            if self.whole_weights or self.global_tensors is None:
                return values
            return values + torch.cat([self.global_tensors[i].flatten() for i in self.roles.variances]).to(
                values
            )

    def restore(self, vector: Vector) -> Any:
        """An aggregate of the matrix, in the structure, dtype and device that came in."""
        structure, roles, floats = self.form.structure, self.roles, self.matrix.split(vector)
        # Rules that extrapolate (a fitted line, last round's step) can overshoot a variance near zero.
        if (variances := self.variances([floats])) is not None and (variances < 0).any():
            for i in roles.variances:
                base = (
                    0
                    if self.whole_weights or self.global_tensors is None
                    else self.global_tensors[i].detach().flatten().to(floats[i])
                )
                floats[i].clamp_(min=-base)
        tensors = {
            place: flat if len(shape := structure.shapes[place]) == 1 else flat.view(shape)
            for place, flat in zip(roles.floats, floats, strict=True)
        }
        if roles.counters:
            tensors.update(median_counters(list(self.sent.values()), roles.counters))
        tensors.update((copy, tensors[original]) for copy, original in roles.ties)
        return self.form.style.build(structure.names, [tensors[place] for place in range(len(tensors))])
