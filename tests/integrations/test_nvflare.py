import sys

import numpy as np
import pytest
import torch

pytest.importorskip("nvflare")

from nvflare.apis.fl_constant import ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

import dimkrum
from dimkrum.integrations.nvflare import RobustAggregator
from tests.integrations import nvflare_simulation
from tests.integrations.models import assert_same, initial_weights, trained
from tests.offline import run_offline

SITES = {f"site-{client}": client for client in (1, 2, 3)}


def updates_for(weights, round_, kind):
    models = {site: trained(weights, client, round_) for site, client in SITES.items()}
    if kind == "weights":
        return models
    return {site: {name: model[name] - weights[name] for name in model} for site, model in models.items()}


def run_directly(rule, kind, rounds, **options):
    weights = initial_weights()
    for round_ in rounds:
        updates = updates_for(weights, round_, kind).values()
        update = rule(updates, list(SITES), weights, kind, round_ == rounds[-1], **options).update
        weights = update if kind == "weights" else {name: weights[name] + update[name] for name in weights}
    return weights


def context_with(**properties):
    context = FLContext()
    for name, value in properties.items():
        context.set_prop(getattr(AppConstants, name), value, private=True, sticky=False)
    return context


def run(aggregator, kind="weights", rounds=range(5, 8), intruder=None):
    """The calls and the event that NVFlare's FedAvg makes when it is given a model and no persistor."""
    model = FLModel(params=initial_weights(), start_round=rounds[0], total_rounds=len(rounds))
    for model.current_round in rounds:
        aggregator.reset_stats()
        task = context_with(TRAIN_SHAREABLE=FLModelUtils.to_shareable(model))
        aggregator.handle_event(AppEventType.BEFORE_TRAIN_TASK, task)
        if intruder is not None:
            aggregator.accept_model(FLModel(**intruder, meta={"client_name": "bad"}))
        for site, params in updates_for(model.params, model.current_round, kind).items():
            meta = {"client_name": site, "NUM_STEPS_CURRENT_ROUND": SITES[site]}
            params_type, metrics = (
                "FULL" if kind == "weights" else "DIFF",
                {"loss": SITES[site], "note": "ok"},
            )
            aggregator.accept_model(FLModel(params_type, params, metrics=metrics, total_rounds=1, meta=meta))
        model = FLModelUtils.update_model(model, aggregator.aggregate_model())
    return model


@pytest.mark.parametrize("kind", ["weights", "delta"])
@pytest.mark.parametrize("rule", [dimkrum.DimKrum, dimkrum.CRFL])
def test_rounds_equal_the_direct_api(kind, rule):
    model = run(RobustAggregator(rule(seed=0)), kind)
    assert_same(model.params, run_directly(rule(seed=0), kind, range(5, 8)))
    assert not model.meta


def test_steps_weigh_fedavg_and_the_metrics():
    model = run(RobustAggregator(dimkrum.FedAvg()))
    assert_same(model.params, run_directly(dimkrum.FedAvg(), "weights", range(5, 8), num_examples=[1, 2, 3]))
    assert model.metrics == {"loss": pytest.approx(14 / 6)}


class LostFile:
    def materialize(self):
        raise OSError


@pytest.mark.parametrize(
    ("intruder", "reason"),
    [
        ({"params": initial_weights(), "params_type": "DIFF"}, "did not send FULL"),
        ({"params": [1, 2]}, "not a dict"),
        ({"metrics": {"loss": 1}}, "not a dict"),
        ({"params": {"0.bias": np.ones(8, "f4")}}, "lacks the key"),
        ({"params": {**initial_weights(), 5: np.ones(1)}}, "not a string"),
        ({"params": {**initial_weights(), "0.bias": "text"}}, "not a plain tensor"),
        ({"params": {**initial_weights(), "0.bias": np.full(8, np.nan, "f4")}}, "not finite"),
        ({"params": {**initial_weights(), "0.bias": LostFile()}}, "cannot be read"),
    ],
)
def test_a_faulty_site_changes_nothing(intruder, reason, caplog):
    aggregator = RobustAggregator(dimkrum.DimKrum(seed=0))
    model = run(aggregator, intruder=intruder)
    assert_same(model.params, run_directly(dimkrum.DimKrum(seed=0), "weights", range(5, 8)))
    assert list(aggregator.reports[6].rejected) == ["bad"] and reason in caplog.text


def test_too_few_sites_leave_the_model_as_it_was():
    aggregator = RobustAggregator(dimkrum.Krum(f=1))
    assert_same(run(aggregator).params, initial_weights())
    assert "needs at least 5" in aggregator.reports[7].failure


def test_sites_may_train_a_part_of_the_model():
    aggregator = RobustAggregator(dimkrum.Median())
    aggregator.fl_ctx = context_with(GLOBAL_MODEL=make_model_learnable(initial_weights(), {}))
    for site, size in {"a": 2, "b": 3, "c": 3}.items():
        aggregator.accept_model(FLModel("DIFF", {"2.bias": np.ones(size, "f4")}, meta={"client_name": site}))
    assert_same(aggregator.aggregate_model().params, {"2.bias": np.ones(2, "f4")})
    assert list(aggregator.reports[0].rejected) == ["b", "c"]


def test_an_even_split_between_full_and_diff_decides_nothing():
    aggregator = RobustAggregator(dimkrum.Median())
    for params_type in ("FULL", "DIFF"):
        aggregator.accept_model(FLModel(params_type, initial_weights(), meta={"client_name": params_type}))
    assert aggregator.aggregate_model().params == {} and len(aggregator.reports[0].rejected) == 2


def test_a_shareable_cannot_borrow_a_name_or_come_from_an_earlier_round():
    def accepted(site, shareable, round_=3):
        shareable.set_peer_props({ReservedKey.IDENTITY_NAME: site})
        shareable.add_cookie(AppConstants.CONTRIBUTION_ROUND, round_)
        return aggregator.accept(shareable, context)

    def posing():
        return FLModelUtils.to_shareable(FLModel(params=initial_weights(), meta={"client_name": "a"}))

    aggregator, context = RobustAggregator(dimkrum.Median()), context_with(CURRENT_ROUND=3)
    assert accepted("a", posing()) and accepted("b", posing())
    assert not accepted("late", posing(), round_=2) and not accepted("empty", Shareable())
    aggregator.aggregate(context)
    assert (aggregator.reports[3].selected, list(aggregator.reports[3].rejected)) == (["a", "b"], ["empty"])


@pytest.mark.slow
@pytest.mark.parametrize(("job", "kind"), nvflare_simulation.JOBS.items())
def test_the_simulator_with_a_faulty_site_equals_the_direct_api(tmp_path, job, kind):
    finished = run_offline([sys.executable, nvflare_simulation.__file__, job, tmp_path], tmp_path, 600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    server = tmp_path / "job" / "server"
    saved = torch.load(next(server.rglob("FL_global_model.pt")), weights_only=True)
    rule, rounds = nvflare_simulation.make_rule(job), range(nvflare_simulation.ROUNDS)
    assert_same(saved["model"], run_directly(rule, kind, rounds, buffers=nvflare_simulation.BUFFERS))
    assert (server / "log.txt").read_text().count("rejected 'site-4'") == len(rounds)
