"""What the strategies for Flower's two APIs share."""

from collections.abc import Callable, Iterable
from logging import ERROR
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.common import log

from dimkrum.files.npy import view_npy
from dimkrum.integrations.rounds import Inbox, Rounds
from dimkrum.rules import Result, Rule
from dimkrum.rules.options import check_whole
from dimkrum.updates import ClientId
from dimkrum.updates.arrays import Malformed, brief
from dimkrum.updates.structure import Name

_Metrics = TypeVar("_Metrics")


class RuleStrategy:
    """Goes before one of Flower's two `FedAvg` classes, which takes the other options."""

    def __init__(
        self,
        rule: Rule,
        *,
        num_rounds: int | None = None,
        device: torch.device | str | None = None,
        buffers: Iterable[Name] = (),
        ties: Iterable[Iterable[Name]] = (),
        max_memory: int | None = None,
        **fedavg_options: Any,
    ):
        check_whole("num_rounds", num_rounds, optional=True)
        self._rounds = Rounds(rule, _log_text, device, buffers, ties, max_memory)
        super().__init__(**fedavg_options)
        self.rule, self.reports, self.num_rounds = rule, self._rounds.reports, num_rounds
        self._global_weights: Any = None
        self._asked: list[ClientId] = []

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.rule!r})"

    def _play(self, server_round: int, inbox: Inbox, more_buffers: Iterable[Name] = ()) -> Result | None:
        for id_ in self._asked:
            if id_ not in inbox.updates and id_ not in inbox.rejected:
                inbox.reject(id_, "sent no result in time")
        final = server_round == self.num_rounds
        return self._rounds.play(
            server_round, inbox, self._global_weights or None, "weights", final, more_buffers
        )


def decode(name: Name, data: bytes) -> np.ndarray:
    """A view of an array's bytes. The dtype and shape that travel beside them are not believed."""
    try:
        return view_npy(data)
    except Malformed as fault:
        raise Malformed(f"array {brief(name)} {fault}") from None


def counts_of(result: Result) -> dict[str, int]:
    return {"num-selected": len(result.selected), "num-rejected": len(result.rejected)}


def try_averaging(average: Callable[..., _Metrics], reports: list[Any], *arguments: Any) -> _Metrics | None:
    """Call the user's function on the clients' metrics. Values that it cannot take do not end the run."""
    try:
        return average(reports, *arguments) if reports else None
    except Exception:
        log(ERROR, "The clients' metrics could not be aggregated in this round", exc_info=True)
        return None


def _log_text(level: int, text: str) -> None:
    log(level, "%s", text)
