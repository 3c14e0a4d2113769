"""Apps whose clients send something other than the global model's exact layout."""

import numpy as np
import pytest
import torch

import dimkrum
from dimkrum.integrations.layout import agree
from tests.integrations.models import assert_same, initial_weights, trained
from tests.integrations.servers import under

MODEL = initial_weights()
SHARED = {name: array for name, array in MODEL.items() if not name.startswith("2.")}
COUNTER = "1.num_batches_tracked"


def cast(weights, dtype):
    return {name: array if name == COUNTER else array.astype(dtype) for name, array in weights.items()}


def holding(own_model):
    """Clients that load what fits into their own model, train it, and send all of it."""

    def train(client, round_, received):
        own = own_model(client) if callable(own_model) else own_model
        for name in own.keys() & received.keys():
            if received[name].shape == own[name].shape:
                own = own | {name: np.asarray(received[name] + 1e-9).astype(own[name].dtype)}
        new = trained(own, client, round_)
        return {name: new[name] for name in own}

    return train


STARTS = {
    "float64": (cast(MODEL, "f8"), MODEL),
    "float16": (cast(MODEL, "f2"), MODEL),
    "resumed BatchNorm": (MODEL | {COUNTER: np.asarray(7.0)}, MODEL),
    "shared layers only": (MODEL, SHARED),
    "shared layers from float64": (cast(MODEL, "f8"), SHARED),
    "clients of several dtypes": (MODEL, lambda client: cast(MODEL, ["f4", "f8"][client % 3 == 2])),
}
REPLACED = {  # which only whole weights can do
    "nothing": ({}, MODEL),
    "fewer layers": (SHARED, MODEL),
    "a placeholder": ({"0": np.zeros(1)}, MODEL),
    "another head": (MODEL | {"2.bias": np.zeros(5, "f4")}, MODEL),
}


def assert_trains_like_stock(serve, initial, own_model, clients=5):
    ours, stock = (serve(rule, initial, holding(own_model), clients) for rule in (dimkrum.FedAvg(), None))
    assert list(ours.weights) == list(stock.weights)
    for name, array in stock.weights.items():
        np.testing.assert_allclose(ours.weights[name], array, atol=1e-5)
    assert [len(report.selected) for report in ours.reports.values()] == [clients, clients]


@under()
@pytest.mark.parametrize("start", STARTS)
def test_honest_clients_train_as_under_the_stock_aggregator(serve, start):
    assert_trains_like_stock(serve, *STARTS[start])


@under("flower", "legacy", "nvflare")
@pytest.mark.parametrize("start", REPLACED)
def test_honest_clients_replace_a_model_that_is_not_theirs(serve, start):
    assert_trains_like_stock(serve, *REPLACED[start])


@under("flower", "legacy", "nvflare")
@pytest.mark.parametrize("start", [{}, cast(MODEL, "f8")], ids=["nothing", "float64"])
def test_a_federation_of_one_trains(serve, start):
    assert_trains_like_stock(serve, start, MODEL, clients=1)


@under("flower")
@pytest.mark.parametrize("start", ["shared layers from float64", "nothing", "fewer layers"])
@pytest.mark.parametrize("name", sorted(set(dimkrum.rules.RULES) - {"aaa", "fltrust", "spotlight"}))
def test_every_rule_takes_such_a_start_and_still_drops_a_bad_client(serve, name, start):
    initial, own_model = (STARTS | REPLACED)[start]

    def train(client, round_, received):
        weights = holding(own_model)(client, round_, received)
        return weights | {"0.bias": weights["0.bias"] * np.nan} if client == 7 else weights

    run = serve(dimkrum.make_rule(name), initial, train, clients=8, rounds=1)
    assert list(run.reports[1].rejected) == [7] and run.reports[1].selected
    assert {name: (array.shape, array.dtype) for name, array in run.weights.items()} == {
        name: (array.shape, array.dtype) for name, array in own_model.items()
    }


ODD_ONES = {
    "fewer": SHARED,
    "more": MODEL | {"extra": np.ones(3, "f4")},
    "reshaped": MODEL | {"2.bias": np.ones((2, 2), "f4")},
    "float16": cast(MODEL, "f2"),
    "integers": cast(MODEL, "i8"),
}


@under()
@pytest.mark.parametrize("honest", [0, 1, 2])
@pytest.mark.parametrize("odd", ODD_ONES)
def test_one_client_never_decides_the_layout(serve, odd, honest):
    def train(client, round_, weights):
        if round_ == 1:
            return weights
        return ODD_ONES[odd] if client == 0 else weights if client <= honest else None

    run = serve(dimkrum.Median(), MODEL, train, clients=3)
    assert [(name, array.shape, array.dtype) for name, array in run.weights.items()] == [
        (name, array.shape, array.dtype) for name, array in MODEL.items()
    ]
    assert set(range(1, honest + 1)) <= set(map(int, run.reports[2].selected))


@under("flower", "legacy")
def test_the_one_client_that_answers_does_not_supply_a_missing_model(serve):
    with pytest.raises(dimkrum.TooFewClientsError, match="agree on no tensor"):
        serve(dimkrum.Median(), {}, lambda client, *task: None if client else MODEL)


@under("nvflare", "nvflare-diff")
@pytest.mark.parametrize("clients", [2, 3])
def test_sites_that_each_have_a_head_of_their_own_train_the_rest(serve, clients):
    heads = [{f"head{client}": np.zeros(2, "f4")} for client in range(clients)]
    initial = SHARED | {name: array for head in heads for name, array in head.items()}
    train = holding(lambda client: SHARED | heads[client])
    ours, stock = (serve(rule, initial, train, clients) for rule in (dimkrum.FedAvg(), None))
    for name in SHARED:
        np.testing.assert_allclose(ours.weights[name], stock.weights[name], atol=1e-5)


@under("flower", "nvflare", "nvflare-diff")
def test_buffers_and_ties_may_name_layers_that_are_not_trained(serve):
    options = {"buffers": ["2.bias"], "ties": [["2.weight"], ["0.bias", "1.bias", "2.bias"]]}
    run = serve(dimkrum.Median(), MODEL, holding(SHARED), **options)
    assert not run.reports[2].failure and not np.array_equal(run.weights["0.bias"], MODEL["0.bias"])
    with pytest.raises(ValueError, match=r"buffers names '2\.bais'"):
        serve(dimkrum.Median(), MODEL, holding(SHARED), buffers=["2.bais"])


@under()
def test_a_resumed_batch_norm_gets_no_noise(serve):
    seen = []

    def train(client, round_, weights):
        seen.append(weights)
        return holding(MODEL)(client, round_, weights) | {COUNTER: np.asarray(10 + client // 2)}

    serve(dimkrum.DimKrum(noise=1000, seed=0), MODEL | {COUNTER: np.asarray(7.0)}, train)
    assert seen[-1]["0.weight"].std() > 1
    assert 10 <= seen[-1][COUNTER] <= 12 and abs(seen[-1]["1.running_var"] - 1).max() < 0.2


def test_tied_weights_stay_tied_in_another_dtype():
    table = torch.ones(4, dtype=torch.float64)
    updates = {site: {"embed": torch.ones(4), "head": torch.ones(4)} for site in "ab"}
    template = agree(updates, {"embed": table, "head": table.detach()}, "weights", False).template
    assert template["embed"].dtype == torch.float32 and template["embed"] is template["head"]


def test_one_site_cannot_turn_arrays_into_tensors():
    updates = {"a": {"w": torch.ones(4, dtype=torch.bfloat16)}, "b": {"w": np.ones(4, "f4")}}
    fitted = agree(updates, {"w": np.zeros(4, "f4")}, "weights", False).updates
    assert type(fitted["a"]["w"]) is np.ndarray
    assert_same(fitted["a"], updates["b"])


@under()
def test_a_model_of_integers_alone_is_averaged(serve):
    run = serve(
        dimkrum.FedAvg(), {"w": np.zeros(2, "i8")}, lambda client, *task: {"w": np.full(2, client)}, 4
    )
    assert run.weights["w"].tolist() == [1.5, 1.5]
