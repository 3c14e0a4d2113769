"""What each client has asked of the readers over its recent rounds.

An attacker that is quiet in every round asks for the same thing in each, so its trigger stands out in the
sum. By then the model has some of the backdoor, which the same sum can take back.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from dimkrum.options import check_whole
from dimkrum.rules.spotlight.evidence import Evidence, lasting_evidence
from dimkrum.rules.spotlight.layers import Layers
from dimkrum.updates import ClientId

# A short history is hardly steadier than one round, so one of r rounds loses DOUBT^r of its evidence.
DOUBT = 0.7
MOST_ROUNDS = 100  # that are counted, long after the doubt is gone

# Earlier rounds have faded in each sum. It is absent until it has a term, and is never changed in place.
Sums = dict[str, Tensor]
STAKE = "stake"  # what the client's updates have added to the global readers
WITHHELD = "withheld"  # what they would have added, but was refused or taken back
MOVEMENT = "movement"  # the norms of its changes to each row of the table


class History(TypedDict):
    rounds: int
    sums: Sums


class Histories:
    """One round's view of them. `kept` is the share of a history that a client's next round keeps.

    Attributes:
        known: The rows of the clients that have one.
    """

    def __init__(
        self, past: Mapping[ClientId, History], ids: list[ClientId], layers: Layers, kept: float
    ) -> None:
        self._past, self._ids, self._layers, self._kept = past, ids, layers, kept
        self._own = [self._checked(past[id_]["sums"]) if id_ in past else {} for id_ in ids]
        self._rounds = [min(past[id_]["rounds"] + 1, MOST_ROUNDS) if id_ in past else 1 for id_ in ids]
        self.known = [row for row, own in enumerate(self._own) if own]

    def evidence(self, table: Tensor, log_powers: Tensor) -> Evidence | None:
        """With this round added. Its `log_powers` stand for newcomers, against whom there is none."""
        layers, n, known = self._layers, len(self._ids), self.known
        if not known:
            return None

        def readers(place: int) -> Tensor:
            own = self._own[known[place]]
            total = self._added(layers.bounded_readers(known[place], 1 / n), own, STAKE, WITHHELD)
            return total.div_(torch.stack(total.aminmax()).abs().max()).nan_to_num_()

        powers, movements = log_powers.clone(), None
        powers[known] = layers.powers_of(readers, len(known), table)
        if layers.rows is not None:
            movements = torch.stack([self._movement(row) for row in range(n)])
        evidence = lasting_evidence(powers, movements)
        weights = [1 - DOUBT**rounds if rounds > 1 else 0 for rounds in self._rounds]
        evidence.values.mul_(evidence.values.new_tensor(weights)[:, None])
        return evidence

    def stake_of(self, rows: set[int]) -> Tensor | None:
        """This round's updates are no part of it."""
        stakes = [self._own[row][STAKE] for row in sorted(rows) if STAKE in self._own[row]]
        return sum(stakes[1:], stakes[0]).nan_to_num() if stakes else None

    def after(self, selected: list[int], taken_back: set[int], most: int) -> dict[ClientId, History]:
        """Those of the clients last seen: `most`, or this round's if they are more."""
        admitted, histories = set(selected), dict(self._past)
        for row, (id_, own) in enumerate(zip(self._ids, self._own, strict=True)):
            update = self._layers.bounded_readers(row, 1 / len(selected))
            if row in taken_back:
                sums = {WITHHELD: self._added(update, own, STAKE, WITHHELD)}
            else:
                grown, faded = (STAKE, WITHHELD) if row in admitted else (WITHHELD, STAKE)
                sums = {grown: self._added(update, own, grown)}
                if faded in own:
                    sums[faded] = self._kept * own[faded]
            if self._layers.rows is not None:
                sums[MOVEMENT] = self._movement(row)
            histories.pop(id_, None)
            histories[id_] = History(rounds=self._rounds[row], sums=sums)  # now last, as the latest seen
        return dict(list(histories.items())[-max(most, len(self._ids)) :])

    def _movement(self, row: int) -> Tensor:
        return self._added(self._layers.bounded_movement(row), self._own[row], MOVEMENT)

    def _added(self, fresh: Tensor, sums: Sums, *parts: str) -> Tensor:
        for part in parts:
            if part in sums:
                fresh.add_(sums[part], alpha=self._kept)
        return fresh.nan_to_num_()  # an overflow becomes the largest number

    def _checked(self, sums: Sums) -> Sums:
        layers = self._layers
        for part, tensor in sums.items():
            words = tensor.shape if layers.rows is None else layers.rows.shape[1:]
            if tensor.shape != (words if part == MOVEMENT else layers.readers_shape):
                raise ValueError(
                    "the table or its readers differ from those the rule remembers; use a new rule"
                )
        return {part: layers.at_home(tensor) for part, tensor in sums.items()}


def parse_histories(saved: Any) -> dict[ClientId, History]:
    for history in saved.values():
        check_whole("a history's rounds", history["rounds"], 1, MOST_ROUNDS)
        sums = history["sums"]
        if not (sums.keys() <= {STAKE, WITHHELD, MOVEMENT} and sums.keys() - {MOVEMENT}):
            raise ValueError(f"a history has the sums {list(sums)}")
        for tensor in sums.values():
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.isfinite().all()):
                raise ValueError("histories must hold finite tensors")
    return saved  # type: ignore[no-any-return]
