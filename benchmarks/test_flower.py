"""`aggregate_train`, from the replies' bytes to the new record's, beside Flower's own strategies."""

import logging
from functools import lru_cache
from unittest.mock import patch

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import strategy as flower

import dimkrum
from benchmarks.conftest import ROWS
from benchmarks.harness import DEVICES, PAPER_D, PAPER_N, Row, Target, in_turns, peak_memory
from dimkrum.integrations.flower import RobustStrategy
from tests.integrations.flower_grid import (
    LocalGrid,
    as_server_app,
    content_of,
    reply_from,
    to_record,
    to_weights,
)

MODELS = {
    "10 x 8.5M": (PAPER_N, [7_500_000, 270_000, 300, 360_000, 300, PAPER_D - 8_130_600]),
    "10 x 8.5M in 200 tensors": (PAPER_N, [84_700, 300] * 100),
    "50 x 100k in 48 tensors": (50, [2_083] * 48),
}
RULES = {  # ours, and Flower's
    "Multi-Krum": (
        lambda: dimkrum.MultiKrum(f=1, m=6),
        lambda: flower.MultiKrum(num_malicious_nodes=1, num_nodes_to_select=6),
    ),
    "FedAvg": (dimkrum.FedAvg, flower.FedAvg),
}
STRATEGIES = {
    "FedAvgM": {"server_momentum": 0.9},
    "FedAdam": {},
    "FedYogi": {},
    "FedAdagrad": {},
    "FedProx": {"proximal_mu": 0.1},
}


@pytest.fixture(autouse=True)
def quiet_server_app(caplog):
    with as_server_app(), caplog.at_level(logging.ERROR, "flwr"):
        yield


@lru_cache(maxsize=1)
def make_round(model):
    n, sizes = MODELS[model]
    random = np.random.default_rng(0)

    def weights(scale):
        return {f"layer{i}": scale * random.standard_normal(size, np.float32) for i, size in enumerate(sizes)}

    return to_record(weights(1)), [reply_from(node, content_of(weights(1 + node / n))) for node in range(n)]


def aggregation(strategy, model, arrays=None):
    first, replies = make_round(model)
    strategy.configure_train(1, arrays or first, ConfigRecord(), LocalGrid(range(len(replies)), None))
    return lambda: strategy.aggregate_train(1, replies)[0]


@pytest.mark.parametrize("who", ["Flower", *DEVICES])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("model", MODELS)
def test_aggregate_train(bench, model, rule, who):
    make_rule, make_rival = RULES[rule]
    case, rival = f"Flower, {rule}, {model}", aggregation(make_rival(), model)
    if who == "Flower":
        bench(case, "Flower's strategy", rival, "cpu", role="rival")
        return
    ours = aggregation(RobustStrategy(make_rule(), device=who), model)
    expected = to_weights(rival())
    for name, array in to_weights(ours()).items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5)
    target = Target(rival=2)
    if rule == "Multi-Krum" and "8.5M" in model:
        rival_bytes, _ = peak_memory(rival, "cpu")
        target = Target(rival=5, memory=rival_bytes and rival_bytes / 3)
    # Replies and results are on the host, so every row is listed there.
    bench(case, f"RobustStrategy on the {who}", ours, "cpu", target=target)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", MODELS)
def test_dim_krum(bench, model, device):
    ours = aggregation(RobustStrategy(dimkrum.DimKrum(), num_rounds=2, device=device), model)
    assert list(ours()) == list(make_round(model)[0])
    bench(f"Flower, Dim-Krum, {model}", f"RobustStrategy on the {device}", ours, "cpu")


def own_step(strategy, model, arrays, mean):
    """The stock strategy's `aggregate_train`, with the mean of the replies given to it for free."""
    call = aggregation(strategy, model, arrays)

    def step():
        with patch.object(flower.FedAvg, "aggregate_train", lambda *task: (ArrayRecord(dict(mean)), None)):
            return call()

    return step


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("model", list(MODELS)[:2])
def test_wrapping(model, name, pytestconfig):
    """From round 2 on, when an optimiser may have made the model float64. The three calls take turns."""
    make_rule = RULES["Multi-Krum"][0]
    stock, inner = (getattr(flower, name)(**STRATEGIES[name]) for _ in range(2))
    alone, wrapped = (
        aggregation(RobustStrategy(make_rule()), model),
        RobustStrategy(make_rule(), strategy=inner),
    )
    arrays = aggregation(wrapped, model)()
    own_step(stock, model, None, mean := alone())()
    calls = alone, own_step(stock, model, arrays, mean), aggregation(wrapped, model, arrays)
    expected = to_weights(calls[1]())
    for key, array in to_weights(calls[2]()).items():
        np.testing.assert_allclose(array, expected[key], atol=1e-5)

    rule, step, both = in_turns(calls, pytestconfig.getoption("seconds"))
    ROWS.extend(
        Row(f"Multi-Krum with {name}, {model}", "cpu", title, role, seconds, None, target)
        for title, role, seconds, target in [
            ("the rule alone", "other", rule, None),
            ("the strategy's step", "other", step, None),
            ("their sum", "floor", rule + step, None),
            ("wrapped", "ours", both, Target(floor=1.2)),
        ]
    )
