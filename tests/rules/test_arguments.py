"""A caller's mistake gets an error that names its cause."""

import numpy as np
import pytest
import torch

import dimkrum
from dimkrum import AAA, Bucketing, Compose, make_rule
from dimkrum.rules import RULES
from tests.rules.cases import NEED_GLOBAL, NEED_ORIGIN, N, as_dicts, every_rule, make, network, random_rows

X = random_rows()
DICTS = as_dicts(X)


@pytest.mark.parametrize(
    "call",
    [dimkrum.topk_distances, dimkrum.DimKrum(), dimkrum.Median()],
    ids=["distances", "dim-krum", "median"],
)
@pytest.mark.parametrize(
    ("updates", "message"),
    [
        ([], "from 1 to 8192 clients; got 0"),
        (X[:0], "got 0"),
        ([X[0]] * 10_000, "got 10000"),
        (X[0], r"shape \(60,\)"),
        (X[:, :0], "no floating-point values"),
        (X.long(), "got int64"),
        (list(X.long()), "no floating-point values"),
        (X * 1j, "complex64"),
        (list(X.numpy() * 1j), "complex64"),
        (X.to_sparse(), "sparse"),
        (X.to("meta"), "meta"),
        (X.tolist(), "'float'"),
        (DICTS[0], "got 'dict'"),
        (None, "got 'NoneType'"),
    ],
)
def test_unusable_updates(call, updates, message):
    with pytest.raises((TypeError, ValueError), match=f"updates.*{message}"):
        call(updates)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rho": 0}, "rho"),
        ({"rho": 1.5}, "rho"),
        ({"rho": np.nan}, "rho"),
        ({"rho": "0.1"}, "rho"),
        ({"k": 0}, "k must"),
        ({"k": 61}, "k must be from 1 to d = 60"),
        ({"backend": "gpu"}, "backend"),
    ],
)
def test_bad_options_of_the_distances(options, message):
    for call in (lambda: dimkrum.topk_distances(X, **options), lambda: dimkrum.DimKrum(**options)(X)):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_distances_refuse_a_malformed_client_but_not_a_non_finite_one():
    with pytest.raises(ValueError, match=r"updates\[0\].*shape \(59,\), expected \(60,\)"):
        dimkrum.topk_distances([X[0, 1:], *X[1:]])
    assert dimkrum.topk_distances([X[0] * torch.nan, *X[1:]])[0, 1:].isposinf().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"client_ids": range(3)}, "client_ids must have one entry for each of the 9"),
        ({"client_ids": [7] * N}, "7 is repeated"),
        ({"client_ids": np.arange(N) / 2}, "ints or strings; got 0.0"),
        ({"client_ids": "abcdefghi"}, "client_ids must be a sequence"),
        ({"client_ids": set(range(N))}, "client_ids must be a sequence"),
        ({"num_examples": [1]}, "num_examples must have"),
        ({"kind": "gradient"}, "kind must be"),
        ({"global_weights": torch.nn.Linear(1, 1)}, "global_weights is of type 'Linear'"),
        ({"global_weights": X[0]}, "no valid client.*is a state dict, expected a single array"),
        ({"updates": X, "global_weights": X[0].double()}, "global_weights must match.*float64"),
        ({"buffers": ["b.wieght"]}, "buffers names 'b.wieght'"),
        ({"buffers": "b.weight"}, "buffers must be a list"),
        ({"ties": ["a.weight", "b.weight"]}, "each group of ties"),
        ({"ties": [("a.weight", "b.weight")]}, "one shape and dtype"),
        ({"buffers": [["b.weight"]]}, "buffers must be a list"),
        ({"max_memory": 10}, "max_memory"),
        ({"progress": True}, "progress must be a function"),
        ({"device": "gpu"}, "device must name"),
        ({"device": "cuda:99"}, "device=cuda:99 was asked for"),
    ],
)
def test_bad_arguments_of_a_call(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dimkrum.Median()(**{"updates": DICTS, **arguments})


def test_a_narrow_rho_does_not_round_k_past_d():
    assert dimkrum.ops.topk.top_count(2**24 + 3, np.float32(1), None) == 2**24 + 3


def test_ids_may_be_numpy_values():
    for ids in (np.arange(N, dtype=np.uint64), list(np.arange(N)), torch.arange(N)):
        assert [type(id_) for id_ in dimkrum.Median()(X, ids).selected] == [int] * N


@every_rule(only=NEED_GLOBAL | NEED_ORIGIN)
def test_rules_that_depend_on_the_origin_need_finite_global_weights(name):
    rule = make(name)
    for kind in ["weights", "delta"] if name in NEED_GLOBAL else ["weights"]:
        with pytest.raises(ValueError, match="needs global_weights"):
            rule(X, kind=kind)
        rule(X, None, X[0], kind)
        if (name, kind) == ("crfl", "weights"):
            continue  # whole models are projected as they are
        with pytest.raises(ValueError, match="global_weights has values that are not finite"):
            rule(X, None, X[0] * torch.nan, kind)


@pytest.mark.parametrize(
    ("rule", "bound"),
    [
        (dimkrum.TrimmedMean(f=5), 11),
        (dimkrum.Krum(f=4), 11),
        (dimkrum.MultiKrum(f=1, m=12), 12),
        (dimkrum.Bulyan(f=2), 11),
        (dimkrum.CAF(f=5), 11),
        (Compose(dimkrum.ARC(f=5), dimkrum.FedAvg()), 11),
        (Compose(Bucketing(5), dimkrum.TrimmedMean()), 11),
    ],
    ids=str,
)
def test_too_few_clients_for_f_states_the_bound(rule, bound):
    with pytest.raises(ValueError, match=f"f=.*at least {bound} valid clients; got 10"):
        rule(random_rows(10))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_rule("dimkrum"), "Did you mean 'dim-krum'"),
        (lambda: make_rule("dim-krum", nois=1), "Unknown dim-krum option 'nois'.*Did you mean 'noise'"),
        (lambda: make_rule("aaa"), "needs the option 'network'"),
        (lambda: dimkrum.DimKrum(memory=1.1), r"memory must be in \[0, 1\]"),
        (lambda: dimkrum.DimKrum(backend="gpu"), "backend must be one of"),
        (lambda: dimkrum.QuorumKrum(backend=["cpu"]), "backend must be one of"),
        (lambda: dimkrum.DimKrum(noise=-1), "noise must"),
        (lambda: dimkrum.DimKrum(seed=1.5), "seed must"),
        (lambda: dimkrum.TrimmedMean(f=0.1), "f must be a whole number"),
        (lambda: dimkrum.Median(lower="no"), "lower must"),
        (lambda: dimkrum.MultiKrum(m=3), "pass f"),
        (lambda: Compose(dimkrum.Median(), Bucketing()), "steps and then a rule"),
        (lambda: Compose(Bucketing(), dimkrum.DimKrum()), "bucketing loses who is who"),
        (lambda: dimkrum.AlignIns(rho=0), "rho must"),
        (lambda: dimkrum.InvariantAggregator(trim=0.6), r"trim must be in \[0, 0.5\]"),
        (lambda: dimkrum.RLR(0.4), "margin must be a whole number"),
        (lambda: dimkrum.MultiMetrics(3), "keep must"),
        (lambda: dimkrum.DnC(columns=0), "columns must"),
        (lambda: dimkrum.FLTrust(X), "train_on_server must be a function"),
        (lambda: AAA({}), "network must be"),
        (lambda: AAA(network(30))(X), "trained on another model"),
        (lambda: AAA.train(torch.ones(2, 3, 4), torch.zeros(2, 3)), "a benign client in each round"),
        (lambda: AAA.train(np.ones((0, 3, 4)), np.ones((0, 3))), r"got shapes \(0, 3, 4\)"),
        (lambda: AAA.train(torch.ones(2, 3, 4), torch.ones(2, 3), batch_size=0), "batch_size must"),
    ],
)
def test_bad_options_of_a_rule(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_every_rule_is_exported_and_made_by_its_name():
    for name, rule in RULES.items():
        assert getattr(dimkrum, rule.__name__) is rule
        assert type(make_rule(name, **({"network": network(10)} if name == "aaa" else {}))) is rule
