"""BatchNorm's running variances. One that is slightly negative adds nothing to a distance, yet gives NaN."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Variances(NamedTuple):
    places: Sequence[int]
    base: Sequence[Tensor] | None  # the global weights, if the updates are differences from them

    def negative_in(self, clients: Sequence[Sequence[Tensor]]) -> list[int]:
        """The clients whose models would have a negative variance."""
        with torch.no_grad():
            values = self._joined(clients)
            if self.base is not None:
                values += self._joined([self.base]).to(values.device)
            return (values < 0).any(1).nonzero().flatten().tolist()

    def clamp(self, aggregate: Sequence[Tensor]) -> None:
        """Rules that extrapolate, along a fitted line or last round's step, can overshoot zero."""
        if self.negative_in([aggregate]):
            for place in self.places:
                own = aggregate[place]
                own.clamp_(
                    min=torch.zeros_like(own) if self.base is None else -self.base[place].detach().to(own)
                )

    def _joined(self, clients: Sequence[Sequence[Tensor]]) -> Tensor:
        values = torch.cat([tensors[place].flatten() for tensors in clients for place in self.places])
        return values.view(len(clients), len(values) // len(clients))
