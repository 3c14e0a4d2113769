"""Any rule as an NVFlare aggregator."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import torch

from dimkrum import rules
from dimkrum.extras import require
from dimkrum.integrations.metrics import Claim, consistent_claims, weighted_means
from dimkrum.integrations.rounds import Inbox, Rounds
from dimkrum.rules import Compose, Rule
from dimkrum.updates import ClientId
from dimkrum.updates.arrays import type_name

require("nvflare", "nvflare")

# ruff: noqa: E402
from nvflare.apis.fl_constant import FLMetaKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

_KINDS = {ParamsType.FULL: "weights", ParamsType.DIFF: "delta"}


class RobustAggregator(ModelAggregator):
    """A rule for `FedAvg(aggregator=...)`, its recipes, or `ScatterAndGather`.

    Clients may send FULL or DIFF parameters, of the whole model or of a part; those that differ from most
    others in this are rejected. The rule knows them by site name. A round with too few valid clients leaves
    the model as it was.

    Args:
        rule: NVFlare writes a job's components out as their constructors' arguments, so the server gets a
            new rule with these options, and without any state that this one has.
        device, buffers, ties, max_memory: As in a call of a rule.

    Attributes:
        reports: Round -> the `Report` of who was selected and rejected. The server's log has the same.
    """

    def __init__(
        self,
        rule: Rule | dict[str, Any],
        device: torch.device | str | None = None,
        buffers: Iterable[str] = (),
        ties: Iterable[Iterable[str]] = (),
        max_memory: int | None = None,
    ):
        super().__init__()
        super(ModelAggregator, self).__init__()  # ModelAggregator skips this, and so has no logger
        rule = _composition(**rule) if isinstance(rule, dict) else rule
        self._rounds = Rounds(rule, self.logger.log, device, buffers, ties, max_memory)
        self.reports = self._rounds.reports
        # What NVFlare writes into the job: it looks for each argument's name, with or without an underscore.
        self._rule = _arguments_of(rule) if isinstance(rule, Compose) else rule
        self._device, self._max_memory = device and str(device), max_memory
        self._buffers, self._ties = self._rounds.buffers, self._rounds.ties
        self._task: Shareable | None = None
        self.reset_stats()

    @property
    def rule(self) -> Rule:
        return self._rounds.rule

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        super().handle_event(event_type, fl_ctx)
        if event_type == AppEventType.BEFORE_TRAIN_TASK:
            self._task = fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE)

    def reset_stats(self) -> None:
        """Forget the round's replies. The rule's memory stays."""
        self._inbox = Inbox()
        self._models: dict[ClientId, FLModel] = {}

    def accept(self, shareable: Shareable, fl_ctx: FLContext) -> bool:
        """For `ScatterAndGather`, which passes on late replies, and leaves the client to name itself."""
        self.fl_ctx = fl_ctx
        site = shareable.get_peer_prop(ReservedKey.IDENTITY_NAME, "")
        try:
            if shareable.get_cookie(AppConstants.CONTRIBUTION_ROUND) not in (None, self._round_number()):
                return False
            model = FLModelUtils.from_shareable(shareable, fl_ctx)
        except Exception as error:
            self._inbox.reject(site, f"sent no readable model ({type_name(error)})")
            return False
        model.meta["client_name"] = site
        self.accept_model(model)
        return site in self._inbox.updates

    def accept_model(self, model: FLModel) -> None:
        site = model.meta["client_name"]
        if not isinstance(model.params, Mapping):
            self._inbox.reject(site, f"sent params of type {type_name(model.params)}, not a dict")
            return
        try:
            params = {name: _materialized(value) for name, value in model.params.items()}
        except Exception as error:
            self._inbox.reject(site, f"sent tensors that cannot be read ({type_name(error)})")
            return
        self._inbox.add(site, params, model.meta.get(FLMetaKey.NUM_STEPS_CURRENT_ROUND, 1))
        self._models[site] = model

    def aggregate_model(self) -> FLModel:
        params_type = self._agree_on_type()
        inbox, models, number = self._inbox, self._models, self._round_number()
        self.reset_stats()
        result = self._rounds.play(
            number, inbox, self._template(inbox), _KINDS[params_type], final=self._is_last(number)
        )
        if result is None:
            return FLModel(params_type=ParamsType.DIFF, params={})
        claims = consistent_claims(
            Claim(site, inbox.num_examples[site], models[site].metrics or {}) for site in result.selected
        )
        # The scores stay out of `meta`, which NVFlare sends to the clients.
        return FLModel(params_type=params_type, params=result.update, metrics=weighted_means(claims) or None)

    def _agree_on_type(self) -> ParamsType:
        types = {site: self._models[site].params_type for site in self._inbox.updates}
        votes = Counter(types.values())
        usual = max(_KINDS, key=votes.__getitem__)
        for site, own in types.items():
            if votes[ParamsType.FULL] == votes[ParamsType.DIFF]:
                self._inbox.reject(site, "as many clients sent FULL params as sent DIFF")
            elif own != usual:
                self._inbox.reject(site, f"did not send {usual.value} params, as most clients did")
        return usual

    def _template(self, inbox: Inbox) -> dict[str, Any] | None:
        """The global weights, or the part of them that half of the clients, and more than one, train."""
        if learnable := self._from_context(AppConstants.GLOBAL_MODEL):
            weights = learnable.get(ModelLearnableKey.WEIGHTS)
        else:  # FedAvg(model=...) publishes no global model before its first round ends
            weights = FLModelUtils.from_shareable(self._task).params if self._task else None
        if not weights:
            return None
        votes = Counter(name for params in inbox.updates.values() for name in params)
        quorum = max(len(inbox.updates) / 2, 2)
        return {name: value for name, value in weights.items() if votes[name] >= quorum} or dict(weights)

    def _round_number(self) -> int:
        return self._from_server(AppConstants.CURRENT_ROUND, len(self.reports))

    def _is_last(self, number: int) -> bool:
        first = self._from_server(AppConstants.START_ROUND, min(self.reports, default=number))
        return number - first + 1 == self._from_server(AppConstants.NUM_ROUNDS, 0)

    def _from_server(self, key: str, default: int) -> int:
        """Replies carry these numbers too, but a client could switch the noise off with them."""
        found = (self._task and self._task.get_header(key), self._from_context(key), default)
        return next(number for number in found if number is not None)

    def _from_context(self, key: str) -> Any:
        return None if self.fl_ctx is None else self.fl_ctx.get_prop(key)


def _materialized(value: Any) -> Any:
    """With `enable_tensor_disk_offload`, a value stands for a tensor in a file, which this maps."""
    return value.materialize() if hasattr(value, "materialize") else value


def _arguments_of(rule: Compose) -> dict[str, Any]:
    """NVFlare cannot write out positional arguments, so a composition travels as plain data."""
    parts: list[Any] = [*rule.steps, rule.rule]
    return {"parts": [[type(part).__name__, asdict(part)] for part in parts], "seed": rule.seed}


def _composition(parts: list[tuple[str, dict[str, Any]]], seed: int | None) -> Compose:
    return Compose(*(getattr(rules, name)(**options) for name, options in parts), seed=seed)
