"""Dim-Krum against updates that are large in L2 and small in top-K distance."""

import pytest
import torch

import dimkrum
from dimkrum import ops
from dimkrum.ops.shards import Shards
from tests.rules.cases import DEVICES, assert_same_round, random_rows

N = 10


def dense(count, d):
    """Honest updates touch few weights. The first `count` move every weight a little."""
    x = random_rows(N, d)
    x *= random_rows(N, d, 1) > 2.3
    x[:count] = 0.5 * random_rows(1, d, 2).sign()
    return x, {"k": max(d // 1000, 1)}


def spike(count, d):
    """One huge value, which the sample will miss and the top K dilute, in the most central update."""
    x = random_rows(N, d)
    x[:count] = x[count:].mean(0)
    x[:count, d // 3] = 4 * d**0.5
    return x, {"rho": 0.02}


@pytest.mark.parametrize(("attack", "d"), [(dense, 250), (dense, 50_000), (spike, 300_000)])
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_large_norm_is_left_out(attack, d, count, backend, device):
    x, options = attack(count, d)
    x, options = x.to(device), options | {"noise": 0, "backend": backend}
    assert 0 in dimkrum.DimKrum(norm_guard=False, **options)(x).selected
    result = dimkrum.DimKrum(**options)(x)
    assert len(result.selected) == 6 and min(result.selected) >= count
    torch.testing.assert_close(result.update, x[result.selected].mean(0))
    assert set(range(count)) <= set(result.suspects)


@pytest.fixture
def passes(monkeypatch):
    taken, exact = [], ops.squared_distances
    monkeypatch.setattr(Shards, "secret_seed", lambda _: 0)  # a rare sample fails, and leaves no estimate
    monkeypatch.setattr(ops, "squared_distances", lambda matrix: taken.append(1) or exact(matrix))
    return taken


@pytest.mark.parametrize("ids", [range(N), range(N, 2 * N)])
def test_an_ordinary_round_is_algorithm_1_and_takes_no_further_pass(ids, passes):
    guarded, plain = dimkrum.DimKrum(seed=0), dimkrum.DimKrum(seed=0, norm_guard=False)
    for seed in range(3):
        x = random_rows(N, 50_000, seed)
        x[seed] *= 100  # the top K sees this one
        own_ids = ids if seed else range(N)
        assert_same_round(guarded(x, own_ids), plain(x, own_ids))
    assert not passes
    guarded(dense(1, 50_000)[0], ids)
    assert passes


def test_an_identical_majority_takes_no_further_pass(passes):
    x = random_rows(N, 50_000)
    x[4:] = x[4]
    assert dimkrum.DimKrum()(x).selected == list(range(4, N))
    assert not passes
    dimkrum.DimKrum(rho=0.5)(x)  # which gives no estimate
    assert not passes
    x[-1, 123] += 1
    dimkrum.DimKrum(rho=0.5)(x)
    assert passes
