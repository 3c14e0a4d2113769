"""Rounds in which a published formula divides by zero, keeps nobody, or lets one client through."""

import numpy as np
import pytest
import torch

import dimkrum
from dimkrum import ops
from tests.rules import definitions as plain
from tests.rules.cases import N, as_dicts, every_rule, make, random_rows

pytestmark = pytest.mark.filterwarnings("error")


@every_rule()
@pytest.mark.parametrize("idle", [1, N // 2 + 1, N])
@pytest.mark.parametrize("kind", ["delta", "weights"])
def test_clients_that_change_nothing_and_columns_that_nobody_changes(name, idle, kind):
    *x, w = random_rows(N + 1)
    x, origin = torch.stack(x), w * (kind == "weights")
    x[:idle] = x[:, :50] = 0
    result = make(name)(x + origin, None, w, kind, final=True)
    assert result.update.isfinite().all() and np.isfinite(list(result.scores.values())).all()
    torch.testing.assert_close(result.update[:50], origin[:50], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "rule",
    [
        dimkrum.AlignIns(sign_cutoff=1e-6, cosine_cutoff=1e-6),
        dimkrum.FLTrust(lambda w: -torch.ones_like(w)),
        dimkrum.FLTrust(torch.zeros_like),
        dimkrum.DnC(f=3, columns=1, iterations=40, seed=0),
    ],
    ids=repr,
)
def test_keeping_nobody_leaves_the_model_unchanged(rule):
    x, w = random_rows(8) + 1, random_rows(1, seed=1)[0]
    result = rule(x, global_weights=w)
    assert (result.selected, result.update.any()) == ([], False)
    assert torch.equal(rule(w + x, None, w, "weights").update, w)


def test_a_row_that_few_clients_touch_is_frozen_or_reversed():
    x = torch.zeros(10, 2)
    x[:2, 0], x[:, 1] = 5, 1
    assert dimkrum.InvariantAggregator(trim=0)(x).update.tolist() == [0, 1]
    assert dimkrum.RLR()(x).update.tolist() == [-1, 1]


@pytest.mark.parametrize("n", [1, 2, 3, 5, 7, 9, 10])
def test_the_invariant_trim_always_leaves_the_middle(n):
    x = random_rows(n).abs()
    for rule in (dimkrum.InvariantAggregator(), dimkrum.InvariantAggregator(trim=0.5)):
        assert torch.equal(rule(x).update, dimkrum.Median()(x).update)


def test_a_share_of_the_clients_is_not_rounded_the_wrong_way():
    x = (torch.arange(100) < 7).float()[:, None]  # and 0.07 * 100 is above 7
    assert dimkrum.InvariantAggregator(0.07, 0)(x).update.item() == pytest.approx(0.07)
    assert len(dimkrum.MultiMetrics(0.29)(random_rows(100), None, random_rows(1, seed=1)[0]).selected) == 29


def test_alignins_bounds_a_huge_client_that_is_kept_alone():
    angles = torch.tensor([0.1, 0.8, 1.5])
    x = torch.stack((angles.cos(), angles.sin()), 1)
    x[1] *= 1e30
    result = dimkrum.AlignIns(cosine_cutoff=0.5)(x, None, torch.tensor([1.0, 0]))
    assert result.selected == [1]
    assert result.update.norm() == pytest.approx(10)


def test_multi_metrics_with_a_singular_covariance():
    scales = torch.tensor([0.0, 1, 2, 3, 4, 5, 20], dtype=torch.float64)
    w = torch.ones(8, dtype=torch.float64)  # all on one line: no angles, and L1 follows L2
    gaps = (scales - scales[:, None]).abs().sum(1)
    result = dimkrum.MultiMetrics()(scales[:, None] * w, None, w)
    assert list(result.scores.values()) == pytest.approx((gaps**2 / gaps.var()).tolist())


def test_a_huge_client_changes_no_multi_metrics_score():
    *x, w = random_rows(N + 1)
    result = dimkrum.MultiMetrics(1)([*x, 1e4 * w], None, w)
    assert result.selected == list(range(N))
    expected = plain.multi_metrics_scores((torch.stack(x) + w).double().numpy())
    assert list(result.scores.values()) == pytest.approx([*expected, expected.max()], rel=1e-4)


def test_caf_removes_huge_clients_of_any_sizes():
    x = random_rows()
    x[0], x[1] = 1e37, x[1] * 1e15
    result = dimkrum.CAF(f=2)(x)
    assert {0, 1}.isdisjoint(result.selected)
    assert result.update.abs().max() < 3
    torch.testing.assert_close(dimkrum.CAF(f=0)(x[2:]).update, x[2:].mean(0))


@pytest.mark.parametrize("row", [0, 1], ids=["left out", "kept"])
def test_dnc_finds_nan_outside_its_sample(row, monkeypatch):
    x, take = random_rows(d=5000), ops.take_columns
    x[0] *= 9
    x[row, 7] = torch.nan
    monkeypatch.setattr(ops, "take_columns", lambda *arguments: np.nan_to_num(take(*arguments)))
    assert list(dimkrum.DnC(columns=50, seed=0)(x).rejected) == [row]


def test_a_tiny_update_cannot_spoil_fltrust_by_rounding():
    *x, w = random_rows(N + 1)
    w[0] = 0
    server, tiny = x[0].abs(), w.clone()
    tiny[0] = 1e-40
    rule, honest = dimkrum.FLTrust(lambda _: server), [w + own for own in x]
    assert torch.equal(
        rule([*honest, tiny], None, w, "weights").update, rule(honest, None, w, "weights").update
    )


def test_the_server_trains_once_a_round_on_what_the_caller_passed():
    *updates, server, w = as_dicts(random_rows(N + 2))
    updates[3]["c.bias"][0] = torch.nan
    seen = []
    rule = dimkrum.FLTrust(lambda weights: seen.append(weights) or server)
    for rounds, own in enumerate((rule, dimkrum.Compose(dimkrum.ARC(), rule)), 1):
        assert list(own(updates, None, w).rejected) == [3]
        assert len(seen) == rounds and seen[-1] is w


@pytest.mark.parametrize("kind", ["delta", "weights"])
@pytest.mark.parametrize(
    ("train", "message"),
    [
        (None, "FLTrust needs train_on_server"),
        (lambda w: None, "update from train_on_server is of type 'NoneType'"),
        (lambda w: w[1:], r"update from train_on_server has shape \(59,\), expected \(60,\)"),
        (lambda w: w / 0, "update from train_on_server has values that are not finite"),
    ],
)
def test_a_bad_server_update_is_named_and_no_client_is_blamed(train, message, kind):
    rule, (*x, w) = dimkrum.FLTrust(train), random_rows(N + 1)
    with pytest.raises((TypeError, ValueError), match=message):
        rule(x, None, w, kind)
