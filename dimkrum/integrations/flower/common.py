"""What the strategies for Flower's two APIs share."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from logging import ERROR, WARNING
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.common import log

from dimkrum.files.npy import view_npy
from dimkrum.integrations.layout import by_name
from dimkrum.integrations.metrics import Claim, limited_claims
from dimkrum.integrations.rounds import MAX_REPORTS, Combine, Inbox, Rounds
from dimkrum.options import check_flag, check_whole
from dimkrum.rules import Result, Rule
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
        max_reports: int | None = MAX_REPORTS,
        trust_metrics: bool = False,
        **fedavg_options: Any,
    ):
        check_whole("num_rounds", num_rounds, optional=True)
        check_flag("trust_metrics", trust_metrics)
        # Flower's loops hold a round's replies until the next have come, so keeping them costs little.
        self._rounds = Rounds(
            rule, _log_text, device, buffers, ties, max_memory, max_reports, keeps_replies=True
        )
        super().__init__(**fedavg_options)
        self.rule, self.reports, self.num_rounds = rule, self._rounds.reports, num_rounds
        self.trust_metrics = trust_metrics
        self._global_weights: Any = None
        self._asked: list[ClientId] = []
        self._open_round: int | None = None  # in which clients were asked, and nothing is aggregated yet

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__[cls.__mro__.index(RuleStrategy) :]:
            if base.__name__ not in ("FedAvg", "Strategy") and {"aggregate_train", "aggregate_fit"} & {
                *vars(base)
            }:
                raise TypeError(
                    f"{cls.__name__} would skip the step of {base.__name__}: do not inherit from both, "
                    f"but use RobustStrategy(rule, strategy={base.__name__}(...))"
                )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.rule!r})"

    def _open(self, server_round: int, asked: list[ClientId]) -> None:
        _refuse_noise_from_outside()
        self._close_skipped_round()
        if server_round == 1:
            self._rounds.begin()
        self._asked, self._open_round = asked, server_round if asked else None

    def _close_skipped_round(self) -> None:
        if self._open_round is not None:
            why = "the replies never reached the rule: Flower's wrappers skip a round in which a client fails"
            self._fail(self._open_round, why)

    def _fail(self, server_round: int, why: str) -> None:
        self._open_round = None
        self._rounds.fail(server_round, why, {})

    def _play(self, server_round: int, inbox: Inbox, combine: Combine | None = None) -> Result | None:
        self._open_round = None
        final = server_round == self.num_rounds
        return self._rounds.play(server_round, inbox, self._global_weights, "weights", final, combine)

    def _finish(self, server_round: int) -> Mapping[Name, np.ndarray]:
        """If this was the last round and it failed, the global weights without the noise of an earlier one.

        Raises:
            TooFewClientsError: This was the last round, and every round failed.
        """
        if server_round != self.num_rounds:
            return {}
        self._close_skipped_round()
        noise = self._rounds.finish()
        return self._without(noise) if noise else {}

    def _without(self, noise: Mapping[Name, torch.Tensor]) -> Mapping[Name, np.ndarray]:
        return less(by_name(self._global_weights or {}), noise)

    def _limited(self, claims: list[Claim]) -> list[Claim]:
        return claims if self.trust_metrics else limited_claims(claims, partial(_log_text, WARNING))


def less(weights: Mapping[Name, np.ndarray], noise: Mapping[Name, torch.Tensor]) -> dict[Name, np.ndarray]:
    return {
        name: np.asarray(array - noise[name].numpy(), array.dtype, order="C") if name in noise else array
        for name, array in weights.items()
    }


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_privacy_wrapper(strategy: object) -> bool:
    """Of either API. They have no public base class in common."""
    prefixes = ("DifferentialPrivacy", "DPFedAvg")
    return any(base.__name__.startswith(prefixes) for base in type(strategy).__mro__)


def _refuse_noise_from_outside() -> None:
    """A wrapper shows itself to the strategy inside only by calling it."""
    for frame in callers():
        if frame.f_code.co_name in ("configure_train", "configure_fit"):
            outer = frame.f_locals.get("self")
            if is_privacy_wrapper(outer) and getattr(outer, "noise_multiplier", 0) > 0:
                name = type(outer).__name__
                raise ValueError(
                    f"{name} would scale its noise for all sampled clients, though the rule uses fewer. "
                    f"Put it inside, on the Message API: RobustStrategy(rule, strategy={name}(FedAvg(), ...))"
                )


def decode(name: Name, data: bytes) -> np.ndarray:
    """A view of an array's bytes. The dtype and shape that travel beside them are not believed."""
    try:
        return view_npy(data)
    except Malformed as fault:
        raise Malformed(f"array {brief(name)} {fault}") from None


def try_averaging(average: Callable[..., _Metrics], reports: list[Any], *arguments: Any) -> _Metrics | None:
    """Call the user's function on the clients' metrics. Values that it cannot take do not end the run."""
    try:
        return average(reports, *arguments) if reports else None
    except Exception:
        log(ERROR, "The clients' metrics could not be aggregated in this round", exc_info=True)
        return None


def _log_text(level: int, text: str) -> None:
    log(level, "%s", text)
