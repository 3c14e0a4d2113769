"""Any rule as an NVFlare aggregator."""

import base64
import errno
import inspect
import json
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dimkrum import rules
from dimkrum.extras import require
from dimkrum.integrations.base_model import equip
from dimkrum.integrations.metrics import Claim, consistent_claims, is_number, limited_claims, weighted_means
from dimkrum.integrations.round_state import counted_once
from dimkrum.integrations.rounds import MAX_REPORTS, Inbox, Rounds
from dimkrum.options import check_flag
from dimkrum.rules import Compose, Rule, Spotlight
from dimkrum.rules.steps import innermost
from dimkrum.updates import ClientId
from dimkrum.updates.arrays import Malformed, as_tensor, brief, describe_array, type_name

require("nvflare", "nvflare")

# ruff: noqa: E402
from nvflare.apis.analytix import AnalyticsDataType
from nvflare.apis.dxo import DataKind, from_shareable
from nvflare.apis.fl_constant import FLMetaKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.utils.analytix_utils import create_analytic_dxo, send_analytic_dxo
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from dimkrum.integrations.nvflare_selector import SelectorGuard

_SHORTAGES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_KINDS = {ParamsType.FULL: "weights", ParamsType.DIFF: "delta"}
_PARAMS_TYPES = {DataKind.WEIGHTS: ParamsType.FULL, DataKind.WEIGHT_DIFF: ParamsType.DIFF}


class RobustAggregator(ModelAggregator):
    """A rule for `FedAvg(aggregator=...)`, its recipes, or `ScatterAndGather`.

    Clients may send FULL or DIFF parameters, of the whole model or of a part; those that differ from most
    others in this are rejected. The rule knows them by site name. A round with too few valid clients leaves
    the model as it was. If every round fails, the last raises `TooFewClientsError`, which ends the job.

    Args:
        rule: NVFlare writes a job's components out as their constructors' arguments, so the server gets a
            new rule with these options, and without any state that this one has.
        checkpoint: An absolute path on the server, outside the job's workspace. The rule's state is saved
            there after each round, and a later job with that path starts from it.
        base_model: For Spotlight on adapters: the base model's folder on the server, which gives the table
            and the words.
        device, buffers, ties, max_memory: As in a call of a rule.
        max_reports: How many of the latest rounds `reports` holds, or None for all.
        trust_metrics: Average the sites' counts and metrics as they are, even those far from the others'.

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
        max_reports: int | None = MAX_REPORTS,
        trust_metrics: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        base_model: str | os.PathLike[str] | None = None,
    ):
        super().__init__()
        super(ModelAggregator, self).__init__()  # ModelAggregator skips this, and so has no logger
        rule = _rule_from(**rule) if isinstance(rule, dict) else rule
        check_flag("trust_metrics", trust_metrics)
        for option, path in (("checkpoint", checkpoint), ("base_model", base_model)):
            if path is not None and not os.path.isabs(path):
                raise ValueError(
                    f"{option} must be an absolute path, as each job has its own folder; got {path!r}"
                )
        if isinstance(getattr(innermost(rule), "table", None), torch.Tensor):
            raise ValueError("a job cannot hold a table: pass base_model, the model's folder on the server")
        train = getattr(innermost(rule), "train_on_server", None)
        if train is not None and (inspect.isroutine(train) or isinstance(rule, Compose)):
            raise ValueError(
                "a job can hold train_on_server only as a callable object of an importable class, and with "
                "no step before the rule"
            )
        if base_model is not None and not isinstance(innermost(rule), Spotlight):
            raise ValueError(f"base_model is for Spotlight; got {rule!r}")
        self._rounds = Rounds(
            rule, self.logger.log, device, buffers, ties, max_memory, max_reports, keeps_replies=False
        )
        self.reports = self._rounds.reports
        # What NVFlare writes into the job: it looks for each argument's name, with or without an underscore.
        self._rule = _arguments_of(rule) if isinstance(rule, Compose) or type(rule) is Spotlight else rule
        self._device, self._max_memory = device and str(device), max_memory
        self._buffers, self._ties = self._rounds.buffers, self._rounds.ties
        self._max_reports, self._trust_metrics = max_reports, trust_metrics
        self._checkpoint = checkpoint and os.fspath(checkpoint)
        self._base_model = base_model and os.fspath(base_model)
        self._selector_guard = SelectorGuard(self.logger.warning)
        self._task: Shareable | None = None
        self._first_round: int | None = None
        self._rounds_played = 0
        self._hears_of_rounds = self._is_scattering = False
        self._put_aside: tuple[dict[str, Any], dict[str, Any]] = {}, {}  # a model, and its noisy tensors
        self._saved_checksum: str | None = None
        self.reset_stats()

    @property
    def rule(self) -> Rule:
        return self._rounds.rule

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        super().handle_event(event_type, fl_ctx)
        if event_type == AppEventType.BEFORE_TRAIN_TASK:
            self._task = fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE)
        elif event_type == AppEventType.ROUND_STARTED:
            self._hears_of_rounds = True
            (weights, noisy), self._put_aside = self._put_aside, ({}, {})
            weights.update(noisy)
        elif event_type == AppEventType.AFTER_SHAREABLE_TO_LEARNABLE:
            self._take_noise_out(fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)[ModelLearnableKey.WEIGHTS])
        if not self._trust_metrics:
            self._selector_guard.handle_event(event_type, fl_ctx)

    def reset_stats(self) -> None:
        """Forget the round's replies. The rule's memory stays."""
        self._inbox = Inbox()
        self._models: dict[ClientId, FLModel] = {}
        self._own_error: Exception | None = None

    def accept(self, shareable: Shareable, fl_ctx: FLContext) -> bool:
        """For `ScatterAndGather`, which passes on late replies, and leaves the client to name itself."""
        self.fl_ctx, self._is_scattering = fl_ctx, True
        site = shareable.get_peer_prop(ReservedKey.IDENTITY_NAME, "")
        with self._reading(site, "sent no readable model"):
            if shareable.get_cookie(AppConstants.CONTRIBUTION_ROUND) not in (None, self._round_number()):
                return False
            self.accept_model(_model_in(shareable, site))
        return site in self._inbox.updates

    def accept_model(self, model: FLModel) -> None:
        site = model.meta["client_name"]
        with self._reading(site, "sent tensors that cannot be read"):
            if not isinstance(model.params, Mapping):
                raise Malformed(f"sent params of type {type_name(model.params)}, not a dict")
            params = {name: _as_array(value) for name, value in model.params.items()}
            self._inbox.add(site, params, _steps_of(model))
            self._models[site] = model

    def aggregate_model(self) -> FLModel:
        if self._own_error is not None:
            raise self._own_error
        params_type = self._agree_on_type()
        inbox, models, number = self._inbox, self._models, self._round_number()
        self.reset_stats()
        if self._first_round is None:
            self._first_round = number
            if self._base_model and isinstance(spotlight := innermost(self.rule), Spotlight):
                equip(spotlight, None, Path(self._base_model))
        self._rounds_played += 1
        weights, final = self._global_weights(), self._is_last(number)
        with self._remembering(number, weights):
            result = self._rounds.play(number, inbox, weights, _KINDS[params_type], final)
        self._track(number)
        if result is None:
            noise = self._rounds.finish() if final else {}
            return FLModel(params_type=ParamsType.DIFF, params=_negated(noise, weights))
        claims = consistent_claims(
            Claim(site, inbox.num_examples[site], _metrics_of(models[site]))
            for site in sorted(inbox.updates.keys() - result.rejected.keys())
        )
        if not self._trust_metrics:
            claims = limited_claims(claims, self.logger.warning)
        metrics = weighted_means([claim for claim in claims if claim.client in result.selected])
        # The scores stay out of `meta`, which NVFlare sends to the clients.
        return FLModel(params_type=params_type, params=result.update, metrics=metrics or None)

    def _take_noise_out(self, weights: dict[str, Any]) -> None:
        """Until the next round starts: `FedAvg` saves the model now, and its `stop_cond` may end the job.

        `ScatterAndGather` never stops early, and may have put the noise through an optimiser.
        """
        self._saved_checksum = None
        if self._is_scattering or not self._hears_of_rounds:
            return
        changes = _negated(self._rounds.noise(), weights)
        noisy = {name: weights[name] for name in changes}
        weights.update({name: noisy[name] + change for name, change in changes.items()})
        self._put_aside = weights, noisy
        if self._checkpoint and changes:
            self._saved_checksum = _checksum(weights)

    def _remembering(self, number: int, weights: Mapping[str, Any]) -> AbstractContextManager[object]:
        """NVFlare saves the model after the rule's state. A job that was killed in between plays that round
        again, which is known by its global model, since the new job may count rounds from 0.
        """
        if not self._checkpoint:
            return nullcontext()
        next_round = self.rule.rounds + 1 if self._rounds_played > 1 else None
        fingerprint = self._saved_checksum or (_checksum(weights) if weights else f"round {number}")
        return counted_once(Path(self._checkpoint), self.rule, [], fingerprint, next_round)

    def _track(self, number: int) -> None:
        """To the server's experiment tracking. A model's metrics would tell an attacker that it was seen."""
        if not (engine := self.fl_ctx and self.fl_ctx.get_engine()):
            return
        report = self.reports[number]
        scalars = report.counts | {f"score/{site}": score for site, score in report.scores.items()}
        for name, value in scalars.items():
            dxo = create_analytic_dxo(f"dimkrum/{name}", value, AnalyticsDataType.SCALAR, global_step=number)
            with engine.new_context() as context:
                send_analytic_dxo(self, dxo, context)

    @contextmanager
    def _reading(self, site: str, reason: str) -> Iterator[None]:
        """Rejects the site for an error, unless it is the server's own.

        That one is raised when the round ends: NVFlare would only log it now, and go on without the site.
        """
        try:
            yield
        except Malformed as fault:
            self._inbox.reject(site, str(fault))
        except Exception as error:
            if _is_servers_own(error):
                self._own_error = error
            else:
                self._inbox.reject(site, f"{reason} ({type_name(error)})")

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

    def _global_weights(self) -> dict[str, Any]:
        if learnable := self._from_context(AppConstants.GLOBAL_MODEL):
            weights = learnable.get(ModelLearnableKey.WEIGHTS)
        else:  # FedAvg(model=...) publishes no global model before its first round ends
            weights = from_shareable(self._task).data if self._task else None
        return {name: _as_array(value) for name, value in (weights or {}).items()}

    def _round_number(self) -> int:
        return self._from_server(AppConstants.CURRENT_ROUND, self._rounds_played)

    def _is_last(self, number: int) -> bool:
        first = self._from_server(AppConstants.START_ROUND, self._first_round)
        return number - first + 1 == self._from_server(AppConstants.NUM_ROUNDS, 0)

    def _from_server(self, key: str, default: int | None) -> int:
        """Replies carry these numbers too, but a client could switch the noise off with them."""
        found = (self._task and self._task.get_header(key), self._from_context(key), default)
        return next(number for number in found if number is not None)

    def _from_context(self, key: str) -> Any:
        return None if self.fl_ctx is None else self.fl_ctx.get_prop(key)


def _model_in(shareable: Shareable, site: str) -> FLModel:
    """NVFlare's own conversion refuses the bare number that `LearnerExecutor` sends as its metric."""
    dxo = from_shareable(shareable)
    if dxo.data_kind not in _PARAMS_TYPES:
        raise Malformed(f"sent a DXO of the kind {brief(dxo.data_kind)}, not WEIGHTS or WEIGHT_DIFF")
    metrics = dxo.get_meta_prop(FLMetaKey.INITIAL_METRICS)
    if not isinstance(metrics, dict):
        metrics = {FLMetaKey.INITIAL_METRICS: metrics}
    meta = {**dxo.meta, "client_name": site}
    return FLModel(_PARAMS_TYPES[dxo.data_kind], dxo.data, metrics=metrics, meta=meta)


def _as_array(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return np.asarray(value)
    # With `enable_tensor_disk_offload`, a value stands for a tensor in a file, which this maps.
    return value.materialize() if hasattr(value, "materialize") else value


def _negated(noise: Mapping[Any, torch.Tensor], weights: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: -tensor if isinstance(weights[name], torch.Tensor) else (-tensor).numpy(force=True)
        for name, tensor in noise.items()
        if name in weights
    }


def _checksum(weights: Mapping[str, Any]) -> str:
    checksum = 0
    for name in sorted(weights):
        with suppress(Malformed):
            describe_array(weights[name])
            values = as_tensor(weights[name]).detach().cpu().flatten().contiguous()
            checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
    return f"model {checksum}"


def _as_number(value: Any) -> Any:
    """Sites often report a tensor or an array of one value."""
    with suppress(Malformed):
        describe_array(value)
        if math.prod(value.shape) == 1:
            return value.item()
    return value


def _steps_of(model: FLModel) -> object:
    """As NVFlare reads the count: text may spell it, and none or 0 stands for 1."""
    steps = _as_number(model.meta.get(FLMetaKey.NUM_STEPS_CURRENT_ROUND))
    if isinstance(steps, str):
        with suppress(ValueError):
            steps = float(steps)
    return 1 if steps is None or (is_number(steps) and not steps) else steps


def _metrics_of(model: FLModel) -> dict[Any, Any]:
    return {key: _as_number(value) for key, value in (model.metrics or {}).items()}


def _is_servers_own(error: Exception) -> bool:
    """Short of memory, or unable to read a file that it wrote. Torch says the former in a RuntimeError."""
    return isinstance(error, (MemoryError, OSError, torch.OutOfMemoryError)) or (
        isinstance(error, RuntimeError) and any(os.strerror(code) in str(error) for code in _SHORTAGES)
    )


def _arguments_of(rule: Rule) -> dict[str, Any]:
    """NVFlare cannot write out positional arguments, and takes a word in braces for a variable."""
    parts: list[Any] = [*rule.steps, rule.rule] if isinstance(rule, Compose) else [rule]
    described = [(type(part).__name__, asdict(part)) for part in parts]
    if words := (options := described[-1][1]).get("words"):
        options["words"] = base64.b64encode(json.dumps(words).encode()).decode()
    return {"parts": list(map(list, described)), "seed": getattr(rule, "seed", None)}


def _rule_from(parts: list[tuple[str, dict[str, Any]]], seed: int | None) -> Rule:
    *steps, (name, options) = parts
    if words := options.get("words"):
        options = options | {"words": json.loads(base64.b64decode(words))}
    rule: Rule = getattr(rules, name)(**options)
    return Compose(*(getattr(rules, step)(**own) for step, own in steps), rule, seed=seed) if steps else rule
