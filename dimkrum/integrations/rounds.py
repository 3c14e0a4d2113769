"""One round on a server: some clients fail before the rule sees them, and the round may fail as a whole."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from logging import INFO, WARNING
from typing import Any

import torch

from dimkrum.rules import Result, Rule
from dimkrum.updates import ClientId, TooFewClientsError
from dimkrum.updates.arguments import tensor_names
from dimkrum.updates.structure import Name


@dataclass
class Inbox:
    """What has arrived in a round, by client id."""

    updates: dict[ClientId, Any] = field(default_factory=dict)
    rejected: dict[ClientId, str] = field(default_factory=dict)
    num_examples: dict[ClientId, object] = field(default_factory=dict)

    def add(self, id_: ClientId, update: Any, num_examples: object) -> None:
        if id_ in self.updates or id_ in self.rejected:  # keeping either would depend on the order of arrival
            self.reject(id_, "replied more than once")
        else:
            self.updates[id_], self.num_examples[id_] = update, num_examples

    def reject(self, id_: ClientId, reason: str) -> None:
        self.updates.pop(id_, None)
        self.rejected[id_] = reason

    def aggregate(self, rule: Rule, **options: Any) -> Result:
        """Call the rule. Its result, or its `TooFewClientsError`, also lists the clients rejected here."""
        ids = list(self.updates)
        if not ids:
            raise TooFewClientsError("no client sent a usable update", self._rejected_with({}))
        counts = [self.num_examples[id_] for id_ in ids] if self.num_examples else None
        try:
            result = rule(self.updates.values(), ids, num_examples=counts, **options)
        except TooFewClientsError as error:
            raise TooFewClientsError(error.args[0], self._rejected_with(error.rejected)) from None
        return replace(result, rejected=self._rejected_with(result.rejected))

    def _rejected_with(self, others: Mapping[ClientId, str]) -> dict[ClientId, str]:
        return dict(sorted({**self.rejected, **others}.items()))


@dataclass(frozen=True, slots=True)
class Report:
    """A rule's `Result` without the update.

    Attributes:
        failure: Why the round left the model as it was, or None.
    """

    selected: list[ClientId]
    scores: dict[ClientId, float]
    rejected: dict[ClientId, str]
    failure: str | None = None


class Rounds:
    """A rule over the rounds of a run. Each is logged and reported, and none ends the run."""

    def __init__(
        self,
        rule: Rule,
        log: Callable[[int, str], object],
        device: torch.device | str | None,
        buffers: Iterable[Name],
        ties: Iterable[Iterable[Name]],
        max_memory: int | None,
    ):
        if not isinstance(rule, Rule):
            raise TypeError(f"rule must be a rule, such as dimkrum.DimKrum(); got {rule!r}")
        self.rule, self._log = rule, log
        self.buffers = tensor_names(buffers, "buffers")
        self.ties = [tensor_names(group, "each group of ties") for group in ties]
        self.device, self.max_memory = device, max_memory
        self.reports: dict[int, Report] = {}

    def play(
        self,
        number: int,
        inbox: Inbox,
        global_weights: Any,
        kind: str,
        final: bool,
        more_buffers: Iterable[Name] = (),
    ) -> Result | None:
        """The round's result, or None if too few clients were valid."""
        result = None
        try:
            result = inbox.aggregate(
                self.rule,
                global_weights=global_weights,
                kind=kind,
                final=final,
                buffers=(*self.buffers, *more_buffers),
                ties=self.ties,
                device=self.device,
                max_memory=self.max_memory,
            )
            report = Report(result.selected, result.scores, result.rejected)
        except TooFewClientsError as error:
            report = Report([], {}, error.rejected, failure=error.args[0])
        self.reports[number] = report
        prefix = f"{self.rule.name}, round {number}:"
        for id_, reason in report.rejected.items():
            self._log(WARNING, f"{prefix} rejected {id_!r}: {reason}")
        if result is None:
            self._log(WARNING, f"{prefix} the model stays as it was: {report.failure}")
        else:
            self._log(INFO, f"{prefix} selected {report.selected}")
        return result
