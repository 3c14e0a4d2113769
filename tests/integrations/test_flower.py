import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.serverapp.strategy import FedAvg

import dimkrum
from dimkrum.integrations.flower import LegacyRobustStrategy, RobustStrategy
from dimkrum.storage import load_state
from tests.integrations import flower_simulation
from tests.integrations.flower_grid import (
    LocalGrid,
    as_server_app,
    content_of,
    reply_from,
    to_record,
    to_weights,
)
from tests.integrations.models import assert_same, initial_weights, trained
from tests.offline import run_offline

NODES = [2**64 - 1 - 7 * client for client in range(5)]
BAD = 2**63


@pytest.fixture(autouse=True)
def server_app():
    with as_server_app():
        yield


def honest(node, round_, weights):
    return content_of(trained(weights, NODES.index(node), round_))


def run(strategy, nodes=NODES, answer=honest, rounds=3):
    return strategy.start(LocalGrid(nodes, answer), to_record(initial_weights()), rounds)


def run_directly(rule, rounds=3, **options):
    weights = initial_weights()
    for round_ in range(1, rounds + 1):
        updates = [trained(weights, client, round_) for client in range(len(NODES))]
        result = rule(updates, NODES, weights, "weights", round_ == rounds, **options)
        weights = result.update
    return result


@pytest.mark.parametrize("name", sorted(set(dimkrum.rules.RULES) - {"aaa", "fltrust", "spotlight"}))
def test_every_rule_equals_the_direct_api(name):
    options = {"seed": 0} if hasattr(dimkrum.make_rule(name), "seed") else {}
    strategy = RobustStrategy(dimkrum.make_rule(name, **options))
    result, expected = run(strategy), run_directly(dimkrum.make_rule(name, **options))
    assert_same(to_weights(result.arrays), expected.update)
    assert list(result.arrays) == list(initial_weights())
    assert (strategy.reports[3].selected, strategy.reports[3].scores) == (expected.selected, expected.scores)


@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_options_reach_the_rule(device):
    options = {"buffers": ["2.bias"], "ties": [["0.bias", "1.bias"]], "device": device}
    result = run(RobustStrategy(dimkrum.DimKrum(seed=0), **options))
    assert_same(to_weights(result.arrays), run_directly(dimkrum.DimKrum(seed=0), **options).update)
    with pytest.raises(ValueError, match="device=meta"):
        run(RobustStrategy(dimkrum.Median(), device="meta"))
    with pytest.raises(TypeError, match="rule must be a rule"):
        RobustStrategy(dimkrum.DimKrum)


def with_bytes(data):
    def change(content):
        content["arrays"]["0.bias"] = Array(
            "float32", (8,), "numpy.ndarray", data(content["arrays"]["0.bias"].data)
        )
        return content

    return change


def crash(content):
    raise RuntimeError("out of\nbattery %s" * 1000)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (crash, "failed with error 2"),
        (lambda content: None, "sent no result in time"),
        (lambda content: RecordDict(), "sent 0 ArrayRecords"),
        (lambda content: RecordDict({**content, "more": ArrayRecord()}), "sent 2 ArrayRecords"),
        (lambda content: content_of({}), "holds no tensors"),
        (with_bytes(lambda data: data[:-1]), "array '0.bias' is truncated"),
        (with_bytes(lambda data: b""), "not in the .npy format"),
        (with_bytes(lambda data: data.replace(b"'<f4'", b"'|O' ")), "never unpickled"),
        (
            with_bytes(lambda data: data.replace(b"(8,), }" + b" " * 11, b"(800000000000,), }")),
            "is truncated",
        ),
        (with_bytes(lambda data: Array(np.ones(9, "f4")).data), "has shape (9,)"),
        (with_bytes(lambda data: Array(np.full(8, np.inf, "f4")).data), "not finite"),
    ],
)
def test_a_faulty_client_changes_nothing(spoil, reason):
    def answer(node, round_, weights):
        return spoil(content_of(weights)) if node == BAD else honest(node, round_, weights)

    strategy = RobustStrategy(dimkrum.DimKrum(seed=0))
    result = run(strategy, [BAD, *NODES], answer)
    assert_same(to_weights(result.arrays), run_directly(dimkrum.DimKrum(seed=0)).update)
    assert list(strategy.reports[2].rejected) == [BAD]
    text = strategy.reports[2].rejected[BAD]
    assert reason in text and text.isprintable() and len(text) < 200
    assert dict(result.train_metrics_clientapp[2]) == {
        "loss": 1,
        "num-selected": 3,
        "num-rejected": 1,
        "num-suspects": 0,
    }


def test_a_node_that_replies_twice_has_no_vote():
    strategy = RobustStrategy(dimkrum.Median())
    replies = [reply_from(node, honest(node, 1, initial_weights())) for node in [*NODES, NODES[0], NODES[0]]]
    strategy.aggregate_train(1, replies)
    assert strategy.reports[1].rejected == {NODES[0]: "replied more than once"}


def test_a_round_with_no_reply_returns_nothing():
    assert RobustStrategy(dimkrum.Median()).aggregate_train(1, []) == (None, None)


def test_a_run_that_only_evaluates_succeeds():
    result = run(RobustStrategy(dimkrum.DimKrum(), fraction_train=0))
    assert_same(to_weights(result.arrays), initial_weights())
    assert result.evaluate_metrics_clientapp[3]["loss"] == pytest.approx(1)


def test_an_own_loop_must_name_the_last_round_of_a_rule_with_noise():
    task = 1, to_record(initial_weights()), ConfigRecord(), LocalGrid(NODES, honest)
    for rule in (dimkrum.DimKrum(), dimkrum.Compose(dimkrum.NormClipping(), dimkrum.CRFL())):
        with pytest.raises(ValueError, match="pass num_rounds"):
            RobustStrategy(rule).configure_train(*task)
        assert RobustStrategy(rule, num_rounds=9).configure_train(*task)
    assert RobustStrategy(dimkrum.DimKrum(noise=0)).configure_train(*task)


def test_each_start_needs_a_good_round_of_its_own():
    strategy = RobustStrategy(dimkrum.Median())
    run(strategy)
    with pytest.raises(dimkrum.TooFewClientsError, match="no round succeeded"):
        run(strategy, answer=lambda *task: None)


def test_the_servers_lack_of_memory_is_no_clients_fault(monkeypatch):
    def starved(data):
        raise MemoryError

    strategy = RobustStrategy(dimkrum.Median())
    monkeypatch.setattr("dimkrum.integrations.flower.common.view_npy", starved)
    with pytest.raises(MemoryError):
        strategy.aggregate_train(1, [reply_from(node, content_of(initial_weights())) for node in NODES])
    legacy = LegacyRobustStrategy(dimkrum.Median(), num_rounds=2)
    for aggregate in (legacy.aggregate_fit, legacy.aggregate_evaluate):
        with pytest.raises(MemoryError):
            aggregate(1, [], [RuntimeError("a client's"), MemoryError()])
    assert not strategy.reports and not legacy.reports


def test_fedavg_matches_flowers_own():
    def answer(node, round_, weights):
        client = NODES.index(node)
        metrics = {"num-examples": 1 + client, "loss": client / 2, "curve": [1.0 * client, 2.0]}
        return content_of(trained(weights, client, round_), metrics)

    ours, theirs = (
        run(each, answer=answer, rounds=1) for each in (RobustStrategy(dimkrum.FedAvg()), FedAvg())
    )
    for name, array in theirs.arrays.items():
        np.testing.assert_allclose(ours.arrays[name].numpy(), array.numpy(), atol=1e-6)
    for name, value in theirs.train_metrics_clientapp[1].items():
        assert ours.train_metrics_clientapp[1][name] == pytest.approx(value)
        assert ours.evaluate_metrics_clientapp[1][name] == pytest.approx(value)


@pytest.mark.parametrize(
    "metrics",
    [
        {},
        {"loss": 9.0},
        {"num-examples": 10},
        {"num-examples": 10, "loss": 1.0, "extra": 3},
        *({"num-examples": count, "loss": 9.0} for count in (-50, 0, np.nan, np.inf, [1], 10**400)),
        *({"num-examples": 10, "loss": loss} for loss in (np.nan, -np.inf, 1e308, [9.0], [], 10**400)),
    ],
    ids=lambda metrics: str(metrics)[:40],
)
def test_hostile_metrics_are_left_out(metrics):
    def answer(node, round_, weights):
        return content_of(weights, metrics if node == BAD else None)

    result = run(RobustStrategy(dimkrum.Median()), [BAD, *NODES], answer, rounds=1)
    assert dict(result.train_metrics_clientapp[1]) == pytest.approx(
        {"loss": 1, "num-selected": 6, "num-rejected": 0, "num-suspects": 0}
    )
    assert dict(result.evaluate_metrics_clientapp[1]) == pytest.approx({"loss": 1})


def test_a_users_metrics_function_sees_the_selected_and_may_fail():
    strategy = RobustStrategy(
        dimkrum.MultiKrum(),
        train_metrics_aggr_fn=lambda replies, key: MetricRecord(
            {key: sum(r["metrics"][key] for r in replies)}
        ),
        evaluate_metrics_aggr_fn=lambda replies, key: 1 / 0,
    )
    result = run(strategy)
    assert result.train_metrics_clientapp[3]["num-examples"] == 30 and not result.evaluate_metrics_clientapp


class Proxy(SimpleNamespace):
    """A legacy client in this process. Number 5 crashes, 6 sends rubbish and 7 sends NaN."""

    def fit(self, ins, timeout, group_id):
        weights = dict(zip(initial_weights(), parameters_to_ndarrays(ins.parameters), strict=True))
        layers = list(map(trained(weights, int(self.cid), group_id).get, weights))
        if self.cid == "5":
            raise RuntimeError("out of battery")
        parameters = ndarrays_to_parameters([layers[0] * np.nan, *layers[1:]] if self.cid == "7" else layers)
        if self.cid == "6":
            parameters.tensors[1] = b"rubbish"
        return FitRes(Status(Code.OK, ""), parameters, 10, {"loss": 2.0})

    def evaluate(self, ins, timeout, group_id):
        loss, metrics = (
            (np.nan if self.cid == "7" else 0.5),
            {"accuracy": "high" if self.cid == "6" else 0.75},
        )
        return EvaluateRes(Status(Code.OK, ""), loss, -60 if self.cid == "5" else 10, metrics)


def test_the_legacy_server_equals_the_direct_api():
    def totals(reports):
        return {key: sum(metrics[key] for _, metrics in reports) for key in reports[0][1]}

    manager, weights = SimpleClientManager(), initial_weights()
    for cid in "01234567":
        manager.register(Proxy(cid=cid))
    strategy = LegacyRobustStrategy(
        dimkrum.DimKrum(seed=0),
        num_rounds=3,
        initial_parameters=ndarrays_to_parameters(list(weights.values())),
        fit_metrics_aggregation_fn=totals,
        evaluate_metrics_aggregation_fn=totals,
    )
    server = Server(client_manager=manager, strategy=strategy)
    history, _ = server.fit(3, timeout=None)

    rule, running = (
        dimkrum.DimKrum(seed=0),
        [place for place, name in enumerate(weights) if "running" in name],
    )
    for round_ in (1, 2, 3):
        updates = [list(map(trained(weights, client, round_).get, weights)) for client in range(5)]
        result = rule(updates, list("01234"), kind="weights", final=round_ == 3, buffers=running)
        weights = dict(zip(weights, result.update, strict=True))
    assert_same(parameters_to_ndarrays(server.parameters), result.update)
    assert list(strategy.reports[3].rejected) == ["5", "6", "7"]
    assert history.losses_distributed[-1] == (3, pytest.approx(0.5))
    assert history.metrics_distributed["accuracy"][-1] == (3, 5 * 0.75)
    assert history.metrics_distributed_fit["loss"][-1] == (3, 3 * 2.0)


def test_a_legacy_run_that_accepts_no_failures_and_always_has_one_fails():
    manager = SimpleClientManager()
    for cid in "0125":
        manager.register(Proxy(cid=cid))
    parameters = ndarrays_to_parameters(list(initial_weights().values()))
    strategy = LegacyRobustStrategy(
        dimkrum.Median(), num_rounds=2, initial_parameters=parameters, accept_failures=False
    )
    with pytest.raises(dimkrum.TooFewClientsError, match="accept_failures is off"):
        Server(client_manager=manager, strategy=strategy).fit(2, timeout=None)


def test_the_legacy_server_takes_no_first_model_from_a_client():
    with pytest.raises(ValueError, match="pass initial_parameters"):
        LegacyRobustStrategy(dimkrum.Median(), num_rounds=1).initialize_parameters(SimpleClientManager())


@pytest.mark.slow
def test_a_real_simulation_with_faulty_clients_equals_the_direct_api(tmp_path):
    pytest.importorskip("ray")
    finished = run_offline([sys.executable, flower_simulation.__file__, tmp_path / "outcome"], tmp_path, 600)
    assert finished.returncode == 0, finished.stderr
    outcome = load_state(tmp_path / "outcome")
    clients, rule, weights = (
        outcome["clients"],
        dimkrum.DimKrum(rho=0.1, noise=0.5, seed=0),
        initial_weights(),
    )
    reasons = {}
    for round_, report in outcome["reports"].items():
        nodes = list(report["scores"])
        assert len(nodes) + len(report["rejected"]) == flower_simulation.SAMPLED < len(clients)
        updates = [trained(weights, clients[node], round_) for node in nodes]
        result = rule(updates, nodes, weights, "weights", final=round_ == flower_simulation.ROUNDS)
        assert (result.selected, result.scores) == (report["selected"], report["scores"])
        reasons |= {clients[node]: reason for node, reason in report["rejected"].items()}
        weights = result.update
    assert_same(outcome["weights"], weights)
    assert outcome["losses"] == pytest.approx([0.5] * flower_simulation.ROUNDS)
    assert len(reasons) == 3 and "not finite" in reasons[flower_simulation.NAN]
    assert "has shape" in reasons[flower_simulation.WRONG_SHAPE]
    assert "failed with error" in reasons[flower_simulation.CRASHING]


@pytest.mark.slow
def test_the_examples_backdoor_works_under_fedavg_only(tmp_path):
    pytest.importorskip("ray")
    app = Path(__file__).parents[2] / "examples" / "flower_backdoor.py"
    finished = run_offline([sys.executable, app], tmp_path, 600)
    assert finished.returncode == 0, finished.stderr
    lines = re.findall(r"(\S+): accuracy ([\d.]+)%.* ([\d.]+)%", finished.stdout)
    success = {name: float(rate) for name, accuracy, rate in lines if float(accuracy) > 90}
    assert success["FedAvg"] > 75 and success["Dim-Krum"] < 15
