"""One round on a server: some clients fail before the rule sees them, and the round may fail as a whole."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from logging import INFO, WARNING
from typing import Any

import torch

from dimkrum.integrations.layout import agree, by_name
from dimkrum.options import check_whole
from dimkrum.rules import Result, Rule, Suspect
from dimkrum.rules.steps import innermost
from dimkrum.updates import ClientId, TooFewClientsError
from dimkrum.updates.arguments import tensor_names
from dimkrum.updates.arrays import as_tensor, brief
from dimkrum.updates.structure import Name

MAX_REPORTS = 1000

Combine = Callable[[list[Any], Any, Any, list[list[Name]]], Any]
"""An aggregate in place of the rule's. It is given the selected updates, the global model in their layout
and as it came, and the ties."""


@dataclass
class Inbox:
    """What has arrived in a round, by client id."""

    updates: dict[ClientId, Any] = field(default_factory=dict)
    rejected: dict[ClientId, str] = field(default_factory=dict)
    num_examples: dict[ClientId, object] = field(default_factory=dict)

    def add(self, id_: ClientId, update: Any, num_examples: object) -> None:
        if self.has_heard_of(id_):  # keeping either would depend on the order of arrival
            self.reject(id_, "replied more than once")
        else:
            self.updates[id_], self.num_examples[id_] = update, num_examples

    def has_heard_of(self, id_: ClientId) -> bool:
        return id_ in self.updates or id_ in self.rejected

    def reject(self, id_: ClientId, reason: str) -> None:
        self.updates.pop(id_, None)
        self.rejected[id_] = reason

    def aggregate(self, rule: Rule, **options: Any) -> Result:
        """Call the rule. Its result, or its `TooFewClientsError`, also lists the clients rejected here."""
        ids = list(self.updates)
        if not ids:
            raise TooFewClientsError("no client sent a usable update", self.rejected_with({}))
        counts = [self.num_examples[id_] for id_ in ids] if self.num_examples else None
        try:
            result = rule(self.updates.values(), ids, num_examples=counts, **options)
        except TooFewClientsError as error:
            raise TooFewClientsError(error.args[0], self.rejected_with(error.rejected)) from None
        return replace(result, rejected=self.rejected_with(result.rejected))

    def rejected_with(self, others: Mapping[ClientId, str]) -> dict[ClientId, str]:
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
    suspects: dict[ClientId, Suspect] = field(default_factory=dict)

    @property
    def counts(self) -> dict[str, int]:
        """The metrics that a server adds to its clients'."""
        groups = {"selected": self.selected, "rejected": self.rejected, "suspects": self.suspects}
        return {f"num-{name}": len(clients) for name, clients in groups.items()}


class Rounds:
    """A rule over the rounds of a run. Each is logged and reported, and one that fails does not end the run.

    If the last round fails, the noise of the last good one must come out again. That takes the same round
    without noise: with `keeps_replies` its replies are held in case, and otherwise it is computed at once.
    """

    def __init__(
        self,
        rule: Rule,
        log: Callable[[int, str], object],
        device: torch.device | str | None,
        buffers: Iterable[Name],
        ties: Iterable[Iterable[Name]],
        max_memory: int | None,
        max_reports: int | None,
        keeps_replies: bool,
    ):
        if not isinstance(rule, Rule):
            raise TypeError(f"rule must be a rule, such as dimkrum.DimKrum(); got {rule!r}")
        check_whole("max_reports", max_reports, 1, optional=True)
        self.rule, self._log = rule, log
        self.buffers = tensor_names(buffers, "buffers")
        self.ties = [tensor_names(group, "each group of ties") for group in ties]
        self.device, self.max_memory = device, max_memory
        self.reports: dict[int, Report] = {}
        self._max_reports, self._keeps_replies = max_reports, keeps_replies
        self._named = {*self.buffers, *(name for group in self.ties for name in group)}
        self._known: set[Name] = set()  # those of the named that the model has had
        self.begin()

    @property
    def adds_noise(self) -> bool:
        return getattr(innermost(self.rule), "noise", 0) != 0  # CRFL's None is a scale of its own

    def begin(self) -> None:
        """Start a run. The rule keeps its memory."""
        self._has_succeeded = False
        self._last_failure: Report | None = None
        self._noise: Callable[[], dict[Name, torch.Tensor]] | None = None

    def play(
        self, number: int, inbox: Inbox, model: Any, kind: str, final: bool, combine: Combine | None = None
    ) -> Result | None:
        """The round's result, or None if too few clients were valid. `model` is the global one, if known."""
        try:
            result = self._aggregate(number, inbox, model, kind, final, combine)
        except TooFewClientsError as error:
            self.fail(number, error.args[0], inbox.rejected_with(error.rejected))
            return None
        self._has_succeeded = True
        self._record(number, Report(result.selected, result.scores, result.rejected, None, result.suspects))
        return result

    def fail(self, number: int, why: str, rejected: dict[ClientId, str]) -> None:
        self._last_failure = Report([], {}, rejected, why)
        self._record(number, self._last_failure)

    def noise(self) -> dict[Name, torch.Tensor]:
        """What the last good round added to the model."""
        return self._noise() if self._noise else {}

    def finish(self) -> dict[Name, torch.Tensor]:
        """After the last round: the noise that is still in the model, for the caller to subtract.

        Raises:
            TooFewClientsError: Every round failed.
        """
        if not self._has_succeeded and (last := self._last_failure):
            raise TooFewClientsError(f"no round succeeded. In the last, {last.failure}", last.rejected)
        noise, self._noise = self.noise(), None
        return noise

    def _aggregate(
        self, number: int, inbox: Inbox, model: Any, kind: str, final: bool, combine: Combine | None
    ) -> Result:
        is_alone = len(inbox.updates) + len(inbox.rejected) == 1
        updates, template, ignored = agree(inbox.updates, model, kind, is_alone)
        if ignored:
            self._tell(WARNING, number, f"too few clients sent {brief(ignored)} for them to be aggregated")
        untrained: set[Name] = set()
        if isinstance(model, Mapping) and template is not None:
            self._known |= self._named.intersection(model)
            untrained = self._known.difference(template)
        ties = [[name for name in group if name not in untrained] for group in self.ties]
        aggregate = partial(
            replace(inbox, updates=updates).aggregate,
            global_weights=template,
            kind=kind,
            buffers=[name for name in self.buffers if name not in untrained],
            ties=[group for group in ties if group],
            device=self.device,
            max_memory=self.max_memory,
        )
        before = copy(self.rule)  # a call replaces a rule's state, and never changes it
        result = aggregate(self.rule, final=final)
        self._noise = None
        if self.adds_noise and not final:
            self._noise = lambda: _noise_in(result.update, aggregate(before, final=True).update)
            if not self._keeps_replies:
                noise = self._noise()
                self._noise = lambda: noise
        if combine is not None:
            return replace(
                result, update=combine([updates[id_] for id_ in result.selected], template, model, ties)
            )
        return result

    def _record(self, number: int, report: Report) -> None:
        self.reports.pop(number, None)
        self.reports[number] = report
        if self._max_reports is not None and len(self.reports) > self._max_reports:
            del self.reports[next(iter(self.reports))]
        for id_, reason in report.rejected.items():
            self._tell(WARNING, number, f"rejected {id_!r}: {reason}")
        for id_, suspect in report.suspects.items():
            fate = "used all the same" if id_ in report.selected else "left out"
            self._tell(WARNING, number, f"suspect {id_!r}, {fate}: {suspect}")
        if report.failure is None:
            self._tell(INFO, number, f"selected {report.selected}")
        else:
            self._tell(WARNING, number, f"the model is not trained: {report.failure}")

    def _tell(self, level: int, number: int, text: str) -> None:
        self._log(level, f"{self.rule.name}, round {number}: {text}")


def _noise_in(noisy: Any, clean: Any) -> dict[Name, torch.Tensor]:
    tensors = {name: as_tensor(array) for name, array in by_name(noisy).items()}
    return {
        name: tensor - as_tensor(clean[name])
        for name, tensor in tensors.items()
        if tensor.is_floating_point()
    }
