"""Each rule against an independent implementation of its definition, and against other libraries."""

import numpy as np
import pytest
import torch

import dimkrum
from dimkrum import AAA, ARC, Bucketing, Compose, NearestNeighborMixing, NormClipping
from tests.rules import definitions as plain
from tests.rules import peers
from tests.rules.cases import DEVICES, SHAPES, as_dicts, flat, network, random_rows

POINTS = np.array([(1, 1), (7, 6), (9, 6), (8, 1), (4, 7), (3, 1), (4, 2)], float)

STATELESS = [
    (dimkrum.FedAvg(), lambda x: x.mean(0)),
    (dimkrum.Median(), lambda x: np.median(x, 0)),
    (dimkrum.Median(lower=True), lambda x: np.sort(x, 0)[(len(x) - 1) // 2]),
    (dimkrum.TrimmedMean(f=2), lambda x: plain.trimmed_mean(x, 2)),
    (dimkrum.Krum(), plain.krum),
    (dimkrum.Krum(f=2), lambda x: plain.krum(x, 2)),
    (dimkrum.MultiKrum(), plain.multi_krum),
    (dimkrum.MultiKrum(f=2), lambda x: plain.multi_krum(x, 2)),
    (dimkrum.MultiKrum(f=1, m=3), lambda x: plain.multi_krum(x, 1, 3)),
    (dimkrum.Bulyan(), plain.bulyan),
    (dimkrum.Bulyan(f=1), lambda x: plain.bulyan(x, 1)),
    (dimkrum.RFA(), lambda x: plain.weiszfeld(x, 500)),
    (dimkrum.RFA(iterations=2), lambda x: plain.weiszfeld(x, 2, 1e-6)),
    (dimkrum.FoolsGold(), lambda x: plain.foolsgold(x, x)),
    (dimkrum.ResidualBase(), plain.residual_base),
    (dimkrum.InvariantAggregator(), plain.invariant),
    (dimkrum.InvariantAggregator(0.3, 0.2), lambda x: plain.invariant(x, 0.3, 0.2)),
    (dimkrum.RLR(), lambda x: plain.rlr(x, 4)),
    (dimkrum.DnC(f=2), lambda x: plain.dnc(x, 2, [slice(None)])),
    (dimkrum.CAF(), lambda x: plain.caf(x, 1)),
    (dimkrum.CAF(f=3), lambda x: plain.caf(x, 3)),
    (Compose(ARC(2), dimkrum.FedAvg()), lambda x: plain.arc(x, 2).mean(0)),
    (Compose(NormClipping(6), dimkrum.FedAvg()), lambda x: plain.clip(x, 6).mean(0)),
    (
        Compose(NormClipping(), dimkrum.Median()),
        lambda x: np.median(plain.clip(x, np.median(np.linalg.norm(x, axis=1))), 0),
    ),
    (
        Compose(NormClipping(9), NearestNeighborMixing(2), dimkrum.TrimmedMean(1)),
        lambda x: plain.trimmed_mean(plain.nearest_neighbour_mixing(plain.clip(x, 9), 2), 1),
    ),
]


@pytest.fixture(params=[(7, torch.float32), (12, torch.float32), (10, torch.float64)], ids=str)
def rounds(request, device):
    """Three rounds of updates of uneven sizes, with two colluders, as tensors and in float64 NumPy."""
    n, dtype = request.param
    tensors = [random_rows(n, seed=seed, dtype=dtype, device=device) for seed in range(3)]
    for x in tensors:
        x *= torch.linspace(0.5, 2, n).to(x)[:, None]
        x[1] += 2 * x[4]
    return [(x, x.cpu().double().numpy()) for x in tensors]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def assert_matches(update, expected):
    np.testing.assert_allclose(flat(update).cpu().numpy(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("rule", "definition"), STATELESS, ids=[repr(rule) for rule, _ in STATELESS])
def test_stateless_rules(rounds, rule, definition):
    for x, exact in rounds:
        assert_matches(rule(x).update, definition(exact))


@pytest.mark.parametrize("alpha", [0, 0.9, 1])
def test_dim_krum_is_algorithm_1(rounds, alpha):
    rule, memory = dimkrum.DimKrum(rho=0.1, memory=alpha, noise=0), 0
    for x, exact in rounds * 2:
        mean, chosen, memory = plain.dim_krum(exact, 6, memory, alpha)
        result = rule(x)
        assert result.selected == chosen
        assert list(result.scores.values()) == pytest.approx(memory, rel=1e-6)
        assert_matches(result.update, mean)


def test_top_k_rules_refuse_a_large_norm_made_of_small_changes():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(10, 20_000, generator=generator)
    x *= torch.rand(x.shape, generator=generator) < 0.002
    x[0] = x[1:].mean(0) + 0.3 * torch.randn(20_000, generator=generator).sign()
    assert 0 in dimkrum.DimKrum(norm_guard=False)(x).selected
    assert 0 not in dimkrum.DimKrum()(x).selected
    result = dimkrum.QuorumKrum(rho=1e-3)(x)
    assert result.scores[0] <= sorted(result.scores.values())[5]  # its score alone would admit it
    assert 0 not in result.selected


def test_quorum_krum(rounds):
    rule, memory = dimkrum.QuorumKrum(rho=0.1), 0
    for x, exact in rounds * 2:
        mean, chosen, memory = plain.quorum_krum(exact, 6, memory)
        result = rule(x)
        assert result.selected == chosen
        assert list(result.scores.values()) == pytest.approx(memory, rel=1e-5, abs=1e-3)
        assert_matches(result.update, mean)


@pytest.mark.parametrize("kind", ["delta", "weights"])
@pytest.mark.parametrize("name", ["crfl", "foolsgold", "centered-clipping", "flame"])
def test_rules_with_state_or_a_global_model(rounds, name, kind):
    if name == "flame":
        pytest.importorskip("sklearn")
    options = {
        "crfl": {"radius": 9, "noise": 0},
        "foolsgold": {"history": True},
        "centered-clipping": {"radius": 5},
        "flame": {"noise": 0},
    }
    rule, history, step = dimkrum.make_rule(name, **options[name]), 0, 0
    for t, (x, exact) in enumerate(rounds, 1):
        start = 3 * random_rows(1, seed=9 + t)[0].to(x)
        w, history = start.cpu().double().numpy(), history + exact
        if name == "crfl":
            step = plain.crfl(exact, w, t, 9)
        elif name == "foolsgold":
            step = plain.foolsgold(exact, history)
        else:
            step = plain.flame(exact, w) if name == "flame" else plain.centered_clipping(exact, step, 5)
        origin = start * (kind == "weights")
        assert_matches(rule(x + origin, global_weights=start, kind=kind).update - origin, step)


@pytest.mark.parametrize("kind", ["delta", "weights"])
@pytest.mark.parametrize(
    ("rule", "definition"),
    [
        (dimkrum.AlignIns(), plain.alignins),
        (dimkrum.AlignIns(0.1, 0.8, 1.5), lambda x, w: plain.alignins(x, w, 0.1, (0.8, 1.5))),
        (dimkrum.MultiMetrics(), plain.multi_metrics),
        (dimkrum.FLTrust(torch.sin), lambda x, w: plain.fltrust(x, np.sin(w))),
    ],
    ids=["alignins", "alignins-options", "multi-metrics", "fltrust"],
)
def test_rules_that_compare_with_the_global_model(rounds, rule, definition, kind):
    for t, (x, exact) in enumerate(rounds):
        start = 3 * random_rows(1, seed=9 + t)[0].to(x)
        origin, expected = start * (kind == "weights"), definition(exact, start.cpu().double().numpy())
        assert expected.any()
        assert_matches(rule(x + origin, global_weights=start, kind=kind).update - origin, expected)


def test_multi_metrics_scores_models_that_differ_by_1e_3():
    w, *deltas = random_rows(11, 50_000)
    models = w + 1e-3 * torch.stack(deltas) * torch.linspace(1, 2, 10)[:, None]
    scores = dimkrum.MultiMetrics()(models, None, w, "weights").scores
    assert list(scores.values()) == pytest.approx(
        plain.multi_metrics_scores(models.double().numpy()), rel=1e-3
    )


def test_dnc_intersects_samples_that_are_drawn_anew(rounds, monkeypatch):
    samples, take = [], dimkrum.ops.take_columns
    monkeypatch.setattr(dimkrum.ops, "take_columns", lambda rows, own: samples.append(own) or take(rows, own))
    rule = dimkrum.DnC(columns=9, iterations=3, seed=0)
    for x, exact in rounds:
        assert_matches(rule(x).update, plain.dnc(exact, 1, samples[-3:]))
    assert [len(set(own)) for own in samples] == [9] * 9 and len(set(map(tuple, samples))) == 9


def test_aaa(rounds):
    layers = [network(30)[key].double().numpy() for key in ("first", "second")]
    x, exact = rounds[0]
    features = plain.aaa_features(
        np.split(exact, np.cumsum([np.prod(shape) for shape in SHAPES.values()])[:-1], 1)
    )
    np.testing.assert_allclose(AAA.features(as_dicts(x)), features, atol=1e-3)
    update = flat(AAA(network(30))(as_dicts(x)).update).cpu()
    np.testing.assert_allclose(update, plain.aaa(exact, features, *layers), atol=1e-3)


def test_aaa_learns_to_shut_out_an_attacker(tmp_path):
    def attacked(seed):
        x = random_rows(8, seed=seed) + 1
        x[seed % 8] *= -1
        return x

    features = torch.stack([AAA.features(attacked(seed)) for seed in range(32)])
    benign = torch.arange(8) != torch.arange(32)[:, None] % 8
    errors = []
    for epochs in (0, 60):
        AAA(AAA.train(features, benign, epochs, seed=0, learning_rate=3e-3)).save_network(
            tmp_path / "network"
        )
        rule, error = AAA(tmp_path / "network"), 0
        for seed in range(100, 116):
            result = rule(x := attacked(seed))
            error += (result.update - x[torch.arange(8) != seed % 8].mean(0)).norm()
        errors.append(error)
    assert errors[1] < 0.7 * errors[0]
    assert seed % 8 not in result.selected


def test_bucketing_averages_disjoint_groups_drawn_anew_each_round():
    rule, clients = Compose(Bucketing(2), dimkrum.Krum(), seed=0), torch.eye(6)
    results = [rule(clients) for _ in range(6)]
    for result in results:
        assert len(result.selected) == 2
        assert torch.equal(result.update, clients[result.selected].mean(0))
    assert len({tuple(result.selected) for result in results}) > 1
    shares = Compose(Bucketing(2), dimkrum.FedAvg())(torch.eye(5)).update
    assert sorted(shares.tolist()) == pytest.approx([1 / 6] * 4 + [1 / 3])


def test_points_that_tell_the_krum_conventions_apart():
    paper = dimkrum.MultiKrum()(POINTS)
    sums = [11.8705, 10.1623, 12.1980, 14.2221, 13.2613, 8.4142, 8.6996]
    assert list(paper.scores.values()) == pytest.approx(sums, abs=1e-4)
    assert (paper.selected, paper.update.tolist()) == ([0, 3, 5, 6], [4, 1.25])
    assert dimkrum.Krum(f=2)(POINTS).update.tolist() == [4, 2]
    assert dimkrum.MultiKrum(f=2, m=4)(POINTS).update.tolist() == [5.75, 3.75]


def test_worked_examples():
    assert dimkrum.Median()(np.array([[1.0], [2], [3], [4]])).update == [2.5]
    assert dimkrum.ResidualBase()(np.array([[0], [1], [2.5], [3], [100]])).update == pytest.approx(
        [1.6252], abs=1e-4
    )
    assert dimkrum.FedAvg()(np.array([[0.0], [4]]), num_examples=[3, 1]).update == [1]


def test_a_rule_that_trusts_nobody_leaves_the_model_unchanged():
    w, copies = random_rows(1)[0], torch.ones(4, 60)
    result = dimkrum.FoolsGold()(copies)
    assert (result.selected, result.update.abs().sum()) == ([], 0)
    assert torch.equal(dimkrum.FoolsGold()(w + copies, global_weights=w, kind="weights").update, w)


def test_rfa_finds_a_median_that_lies_on_a_client():
    x = np.array([[0.0], [1], [2], [10], [1e30]])
    assert dimkrum.RFA()(x).update == pytest.approx([2], abs=1e-3)


@pytest.mark.parametrize("n", [7, 12])
def test_original_forms_match_flower(n):
    flower, x = peers.flower(), random_rows(n, dtype=torch.float64).numpy()
    results = [([row], 1) for row in x]
    for rule, theirs in [
        (dimkrum.FedAvg(), flower.aggregate(results)),
        (dimkrum.Median(), flower.aggregate_median(results)),
        (dimkrum.TrimmedMean(n // 4), flower.aggregate_trimmed_avg(results, 0.25)),
        (dimkrum.Krum(f=2), flower.aggregate_krum(results, 2, 0)),
        (dimkrum.MultiKrum(f=2, m=4), flower.aggregate_krum(results, 2, 4)),
        (dimkrum.Bulyan(f=1), flower.aggregate_bulyan(list(results), 1, flower.aggregate_krum, to_keep=0)),
    ]:
        np.testing.assert_allclose(rule(x).update, theirs[0], atol=1e-12, err_msg=repr(rule))


@pytest.mark.parametrize("n", [9, 12])
def test_original_forms_match_byzfl(n):
    byzfl, x = peers.byzfl(), random_rows(n, dtype=torch.float64).numpy()
    for rule, theirs in [
        (dimkrum.Median(), byzfl.Median()(x)),
        (dimkrum.TrimmedMean(2), byzfl.TrMean(2)(x)),
        (dimkrum.RFA(), byzfl.GeometricMedian(nu=1e-5, T=100)(x)),
        (dimkrum.Krum(f=2), byzfl.Krum(3)(x)),  # it counts one more neighbour
        (dimkrum.MultiKrum(f=2, m=n - 3), byzfl.MultiKrum(3)(x)),
        (dimkrum.CenteredClipping(5, 3), byzfl.CenteredClipping(L=3, tau=5.0)(x)),
        (Compose(NearestNeighborMixing(2), dimkrum.Median()), np.median(byzfl.NNM(2)(x), 0)),
        (Compose(ARC(2), dimkrum.FedAvg()), np.mean(byzfl.ARC(2)(x.copy()), 0)),
        (Compose(NormClipping(7.5), dimkrum.Median()), np.median(byzfl.Clipping(7.5)(x.copy()), 0)),
    ]:
        np.testing.assert_allclose(rule(x).update, theirs, atol=1e-6, err_msg=repr(rule))
